"""Adapt a simulator whose inputs and outputs are torch tensors to `BatchedEnv`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.adapters.tensor_observations import ObservationReader
from rlkit.adapters.tensor_simulators import Extras, wrap_simulator
from rlkit.arrays import Array, Bools, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.env import ResetOptions, Seeds
from rlkit.errors import InputError
from rlkit.rng import fork_global_rng, seed_global_rng
from rlkit.spaces import check_finite, get_discrete_ranges

# Gymnasium's name first, and then ManiSkill's.
_FINAL_OBSERVATION_KEYS, _SUCCESS_KEYS = (
    ("final_obs", "final_observation"),
    ("is_success", "success"),
)


class TensorStep(NamedTuple):
    """One step of all environments, on `TensorEnv.output_device`. The caller owns the tensors."""

    observations: Tensor
    # Shape (4, num_envs), in float32: rewards, and the terminated, truncated and success flags.
    columns: Tensor
    # Valid in the rows that are done. None if the simulator does not report them.
    final_observations: Tensor | None
    # The simulator's `extras["log"]`, which the caller does not own.
    log: Mapping[str, object]


class TensorEnv(BatchedEnv):
    """A learner calls `step_on_device`. Evaluation calls `step`, which copies to the host.

    The environments share one seed, and can only be reset together.
    """

    needs_32bit_seeds = True
    defines_success = False
    # Some simulators stagger their time-outs by shortening each first episode. This undoes that.
    starts_full_episodes = False

    def __init__(
        self,
        name: str,
        build_source: Callable[[int], object],
        num_envs: int,
        groups: object = None,
        takes_seed: bool = False,
    ) -> None:
        """
        Args:
            name: The name in messages.
            build_source: Constructs the user's environment from a seed.
            num_envs: The number of environments.
            groups: The value of `env.observation_groups`.
            takes_seed: Whether `build_source` passes its seed to the constructor.
        """
        super().__init__(None, num_envs)
        self.name, self._build_source, self._takes_seed = name, build_source, takes_seed
        with ExitStack() as stack:
            # Simulators sample from the global generators, which are restored by `close`.
            stack.enter_context(fork_global_rng(0))
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            self._simulator_stack = stack.enter_context(ExitStack())
            self._open_simulator(0)
            sample, _ = self.simulator.reset(0)
            self._reader = reader = ObservationReader(self.simulator, sample, groups)
            self._exit_stack = stack.pop_all()
        self.observation_space, self.structured_space = reader.space, reader.structured_space
        self.action_space = self.simulator.action_space
        # A learner on another device sets `output_device`.
        self.device = self.output_device = reader.device
        self.action_masks: Tensor | None = None
        # Where the next step is only a reset. A learner updates this, and `elapsed_steps`.
        self.pending_resets: Bools = np.zeros(num_envs, bool)

    def _open_simulator(self, seed: int) -> None:
        self._simulator_stack.close()
        _seed_all_devices(seed)
        self.simulator = wrap_simulator(self._build_source(seed), self.name, self.num_envs)
        self._simulator_stack.callback(self.simulator.close)

    @torch.no_grad()
    def _call_start(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> Array:
        """Reset every environment from `seeds[0]`, and return the observations of `ids`."""
        if seeds[0] is None:
            raise InputError(
                f"{self.name} is a tensor environment, which cannot reset one environment at a "
                "time. Train it with agent.algorithm = 'ppo'."
            )
        if self.simulator.can_reset(self._takes_seed):
            _seed_all_devices(seeds[0])
        else:
            self._open_simulator(seeds[0])
        outputs, extras = self.simulator.reset(seeds[0])
        lengths = self.simulator.get_member("episode_length_buf")
        if self.starts_full_episodes and isinstance(lengths, Tensor):
            lengths.zero_()
        self._store_action_masks(extras)
        self.pending_resets = np.zeros(self.num_envs, bool)
        self._observations = self._reader.copy_batch(outputs, self.device).numpy(force=True)
        check_finite(self._observations, np.zeros(0), self.name)
        # Finished environments still need a valid action while the others are evaluated.
        self._actions = np.zeros((self.num_envs, *self.action_space.shape), self.action_space.dtype)  # type: ignore[misc]
        return self._observations[ids]

    def _start(self, ids: Ids, options: ResetOptions) -> Array:
        return self._call_start(ids, [None], options)

    def step_on_device(self, actions: Tensor) -> TensorStep:
        """Step all environments, without waiting for the device."""
        simulator, device = self.simulator, self.output_device
        # The simulator may modify its actions in place.
        step = simulator.step(actions.to(self.device, copy=True))
        observations, extras = self._reader.copy_batch(step.observations, device), step.extras
        final_observations: Tensor | None = observations
        if not simulator.has_reset_steps:
            final = _get_first(extras, _FINAL_OBSERVATION_KEYS)
            final_observations = None if final is None else self._reader.copy_batch(final, device)
        success = _get_first(extras.get("final_info", extras), _SUCCESS_KEYS)
        has_success = isinstance(success, Tensor) and success.numel() == self.num_envs
        self.defines_success |= has_success
        success = success.reshape(-1) if has_success else torch.zeros_like(step.rewards)  # type: ignore[attr-defined]
        self._store_action_masks(extras)
        columns = torch.stack([step.rewards, step.terminated, step.truncated, success])
        log = extras.get("log")
        log = log if isinstance(log, Mapping) else {}
        return TensorStep(observations, columns.to(device, torch.float32), final_observations, log)

    def _store_action_masks(self, extras: Extras) -> None:
        masks, self.action_masks = extras.get("action_mask"), None
        if masks is None or isinstance(self.action_space, spaces.Box):
            return
        shape = self.num_envs, int(get_discrete_ranges(self.action_space)[1].sum())
        if not (isinstance(masks, Tensor) and masks.shape == shape):
            raise InputError(f"{self.name}'s info['action_mask'] is not a tensor of shape {shape}.")
        self.action_masks = masks.to(torch.bool, copy=True)

    @torch.no_grad()
    def _advance(self, actions: Array, ids: Ids) -> Step:
        self._actions[ids] = actions
        step = self.step_on_device(torch.from_numpy(self._actions))
        previous, self._observations = self._observations, step.observations.numpy(force=True)
        result = unpack_step(self._observations[ids], step.columns.numpy(force=True)[:, ids])
        if (dones := result.terminated | result.truncated).any():
            # The observation after a reset belongs to another episode.
            final = step.final_observations
            final_observations = previous if final is None else final.numpy(force=True)
            result.observations[dones] = final_observations[ids[dones]]
        return result

    def get_action_masks(self, ids: Ids) -> Bools | None:
        return None if self.action_masks is None else self.action_masks.numpy(force=True)[ids]

    def get_info_scalars(self, ids: Ids) -> list[dict[str, float]]:
        return [{}] * len(ids)

    def track_state(self) -> None:
        """Track nothing: a simulator's state is not saved."""

    def close(self) -> None:
        self._exit_stack.close()


def unpack_step(observations: Array, columns: Array) -> Step:
    """Build a `Step` from a host copy of `TensorStep.columns`."""
    terminated, truncated, success = columns[1:] != 0
    return Step(observations, columns[0, :, None].astype(float), terminated, truncated, success)


def _get_first(extras: Extras, keys: tuple[str, ...]) -> object:
    return next((extras[key] for key in keys if key in extras), None)


def _seed_all_devices(seed: int) -> None:
    seed_global_rng(seed)
    torch.cuda.manual_seed_all(seed)
