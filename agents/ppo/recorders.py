"""Stepping the environments for one rollout, and recording their rewards and episode ends."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkit.adapters.tensor_env import TensorEnv, TensorStep, unpack_step
from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.nn.array_ops import (
    ArrayOrTensor,
    to_array,
    to_device,
    view_as_array,
)
from rlkit.agents.ppo.network import HiddenState
from rlkit.agents.ppo.policy import reset_hidden_state
from rlkit.arrays import Array, Bools, Ids
from rlkit.batched.env import Info
from rlkit.errors import InputError
from rlkit.runs.training_log import FinishedEpisodes
from rlkit.spaces import check_finite

_MAX_LOG_SERIES = 200


class Truncations(NamedTuple):
    """Truncated transitions, whose next value is the critic's estimate instead of 0."""

    # Indices among the rollout's `steps * num_envs` rows.
    rows: Ids
    # None if the simulator reports no final observations.
    final_observations: ArrayOrTensor | None = None
    hidden_state: HiddenState = ()


class ArrayRecorder:
    """For environments on the host. The fields are complete after `finish`."""

    def __init__(self, env: BatchedVecEnv, step_count: int, first_step: int) -> None:
        """`first_step` is the number of training steps before this rollout."""
        self._env, self._first_step, shape = env, first_step, (step_count, env.num_envs)
        self.rewards, self.dones = np.empty(shape, np.float32), np.empty(shape, bool)
        self.valid_mask = np.ones(shape, bool)
        self.truncations: list[Truncations] = []
        self.episodes: list[FinishedEpisodes] = []
        # Scalars to log, by tag.
        self.metrics: dict[str, float] = {}
        self._infos: list[Info] = []

    def step(self, index: int, actions: ArrayOrTensor, hidden_state: HiddenState) -> ArrayOrTensor:
        """Return the next observations, and reset `hidden_state` in place for new episodes."""
        env, actions = self._env, to_array(actions)
        observations: Array
        if env.gives_info:
            observations, self.rewards[index], self.dones[index], self._infos = env.step(actions)  # type: ignore[assignment]
        else:
            observations, self.rewards[index], self.dones[index] = env.advance(actions)
        if env.valid_mask is not None:
            self.valid_mask[index] = env.valid_mask
            if hidden_state:
                reset_hidden_state(hidden_state, np.flatnonzero(~env.valid_mask))
        if ended := env.ended:
            self._add_episodes(index, ended.episodes)
            if len(rows := (~ended.terminated).nonzero()[0]):
                env_ids = ended.ids[rows]
                state = tuple(part[:, env_ids.tolist()] for part in hidden_state)
                rollout_rows = index * env.num_envs + env_ids
                self.truncations.append(Truncations(rollout_rows, ended.observations[rows], state))
            reset_hidden_state(hidden_state, ended.ids)
        return observations

    def _add_episodes(self, index: int, episodes: FinishedEpisodes) -> None:
        end_step = self._first_step + (index + 1) * self._env.num_envs
        self.episodes.append(episodes.replace_end_step(end_step))

    def get_callback_locals(self, index: int, actions: ArrayOrTensor) -> dict[str, Any]:
        results = {"rewards": self.rewards[index], "dones": self.dones[index], "infos": self._infos}
        return {"actions": to_array(actions), **results}

    def finish(self) -> None:
        pass


class TensorRecorder(ArrayRecorder):
    """Keeps each step's results on the device, until `finish` reads them in one transfer."""

    def __init__(self, env: BatchedVecEnv, step_count: int, first_step: int) -> None:
        super().__init__(env, step_count, first_step)
        assert isinstance(env.core, TensorEnv)
        self._core = core = env.core
        self._first_resets = torch.as_tensor(to_device(core.pending_resets, core.output_device))
        self._steps: list[TensorStep] = []
        self._hidden_states: list[HiddenState] = []
        # The `extras["log"]` values on the host, and the names and values of those on the device.
        self._log: dict[str, list[float]] = defaultdict(list)
        self._device_log_names: list[str] = []
        self._device_log_values: list[Tensor] = []

    def step(self, index: int, actions: ArrayOrTensor, hidden_state: HiddenState) -> ArrayOrTensor:
        step = self._core.step_on_device(torch.as_tensor(actions))
        self._steps.append(step)
        self._add_log(step.log)
        if hidden_state:
            has_final = step.final_observations is not None
            self._hidden_states.append(tuple(part.clone() for part in hidden_state if has_final))
            starts = _get_dones(step)
            if self._core.simulator.has_reset_steps:
                # The reset step's output state is the next episode's input.
                starts = _get_dones(self._steps[-2]) if index else self._first_resets
            for part in hidden_state:
                part.masked_fill_(starts[:, None], 0)
        return view_as_array(step.observations)

    def _add_log(self, log: Mapping[str, object]) -> None:
        values = []
        for name, value in log.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                self._device_log_names.append(name)
                values.append(value.float().mean() if value.ndim else value)
            elif isinstance(value, Tensor):
                self._log[name].append(value.double().mean().item())
            elif isinstance(value, Real):
                self._log[name].append(float(value))
        if values:
            self._device_log_values.append(torch.stack(values).to(self._core.output_device))

    def get_callback_locals(self, index: int, actions: ArrayOrTensor) -> dict[str, Any]:
        step, infos = self._steps[index], [dict[str, object]() for _ in self.dones[index]]
        rewards, dones = view_as_array(step.columns[0]), view_as_array(_get_dones(step))
        return {"actions": actions, "rewards": rewards, "dones": dones, "infos": infos}

    def finish(self) -> None:
        steps, core = self._steps, self._core
        # A sum is not finite if any of its terms is not.
        parts = [torch.stack([step.observations.sum() for step in steps])]
        parts += [*self._device_log_values, *(step.columns.flatten() for step in steps)]
        sums, log_values, columns = np.split(
            to_array(torch.cat([part.float() for part in parts])),
            [len(steps), len(steps) + len(self._device_log_names)],
        )
        columns = columns.reshape(len(steps), -1, core.num_envs)
        check_finite(sums, columns[:, 0], core.name)
        is_truncated = np.zeros_like(self.dones)
        for index, step_columns in enumerate(columns):
            is_truncated[index] = self._replay_step(index, step_columns)
        self._gather_truncations(is_truncated)
        for name, value in zip(self._device_log_names, log_values.tolist(), strict=True):
            self._log[name].append(value)
        for name, values in list(self._log.items())[:_MAX_LOG_SERIES]:
            if finite := [value for value in values if math.isfinite(value)]:
                self.metrics[f"info/{str(name).strip('/')}"] = fmean(finite)

    def _replay_step(self, index: int, columns: Array) -> Bools:
        """Update the episode statistics, and return where the step needs a bootstrapped value."""
        core, returns = self._core, self._env.term_sums
        if (resets := core.pending_resets).any():
            if core.simulator.is_mode_assumed and columns[0, resets].any():
                raise InputError(
                    f"{core.name} returned a nonzero reward in the step after an episode ended; "
                    "expected 0, as in Gymnasium's default next-step autoreset. Declare its mode "
                    "in metadata['autoreset_mode']."
                )
            columns[:, resets], self.valid_mask[index] = 0, ~resets
        step = unpack_step(np.zeros(0), columns)
        self.rewards[index], self.dones[index] = columns[0], step.terminated | step.truncated
        returns += step.reward_terms
        core.elapsed_steps += ~resets
        if len(ids := self.dones[index].nonzero()[0]):
            self._add_episodes(index, FinishedEpisodes.from_step(core, ids, step, returns))
            returns[ids], core.elapsed_steps[ids] = 0, 0
        core.pending_resets = self.dones[index] & core.simulator.has_reset_steps
        return step.truncated & ~step.terminated

    def _gather_truncations(self, is_truncated: Bools) -> None:
        """Group the truncations, so that the critic evaluates all final observations at once."""
        rows, observations, states = [], [], []
        for index, step in enumerate(self._steps):
            if step.final_observations is not None and is_truncated[index].any():
                env_ids = is_truncated[index].nonzero()[0]
                is_truncated[index] = False
                rows.append(index * self._core.num_envs + env_ids)
                indices = torch.as_tensor(to_device(env_ids, self._core.output_device))
                observations.append(step.final_observations.index_select(0, indices))
                if self._hidden_states:
                    states.append([x.index_select(1, indices) for x in self._hidden_states[index]])
        if rows:
            state = tuple(torch.cat(parts, 1) for parts in zip(*states, strict=True))
            final_observations = view_as_array(torch.cat(observations))
            self.truncations.append(Truncations(np.concatenate(rows), final_observations, state))
        if is_truncated.any():
            self.truncations.append(Truncations(np.flatnonzero(is_truncated)))


def _get_dones(step: TensorStep) -> Tensor:
    return step.columns[1:3].any(0)
