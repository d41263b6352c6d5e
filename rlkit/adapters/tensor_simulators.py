"""The two interfaces of tensor environments, rsl_rl's and Gymnasium's, as one `Simulator`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rlkit.errors import InputError
from rlkit.spaces import Space, check_supported

type Extras = Mapping[str, Any]


class SimulatorStep(NamedTuple):
    """The simulator may overwrite these tensors in its next step."""

    # A tensor, or a mapping or TensorDict of observation groups.
    observations: Any
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    extras: Extras


class Simulator(ABC):
    """Wraps `source`, the user's object, which resets each environment when its episode ends."""

    action_space: Space
    # The declared space of one environment's observation, if there is one.
    observation_space: object = None
    # Whether the step after an episode's last one only resets that environment.
    has_reset_steps = False
    # Whether the autoreset mode is only assumed, and so must be verified.
    is_mode_assumed = False
    # Whether groups other than the actor's are privileged, instead of parts of one observation.
    has_privileged_groups = False
    episode_limit: int | None = None

    def __init__(self, source: Any, name: str, num_envs: int) -> None:
        self.source, self.name, self.num_envs = source, name, num_envs

    def get_member(self, member: str) -> Any:
        """Return the attribute or None. A Gymnasium wrapper does not forward attributes."""
        source = self.source
        if isinstance(source, gym.Wrapper) and source.has_wrapper_attr(member):
            return source.get_wrapper_attr(member)
        return getattr(source, member, None)

    def _require_members(self, members: Iterable[str], interface: str) -> None:
        if missing := [member for member in members if self.get_member(member) is None]:
            raise InputError(
                f"The tensor environment {self.name} lacks {', '.join(missing)}, which "
                f"{interface} requires."
            )
        if (actual := self.get_member("num_envs")) != self.num_envs:
            raise InputError(
                f"{self.name} has num_envs={actual}; expected the num_envs={self.num_envs} "
                "that its constructor received."
            )

    def to_column(self, values: object, label: str) -> Tensor:
        if not (isinstance(values, Tensor) and values.numel() == self.num_envs):
            actual = f"a {type(values).__name__}"
            actual = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else actual
            raise InputError(
                f"{self.name}.step returned {actual} as {label}; expected a tensor of shape "
                f"({self.num_envs},)."
            )
        return values if values.ndim == 1 else values.reshape(-1)

    def _call_step(self, actions: Tensor, lengths: tuple[int, ...], expected: str) -> Any:
        result = self.source.step(actions)
        is_sequence = isinstance(result, tuple | list)
        if not (is_sequence and len(result) in lengths and isinstance(result[-1], Mapping)):
            types = ", ".join(type(each).__name__ for each in (result if is_sequence else [result]))
            raise InputError(f"{self.name}.step returned ({types}); expected ({expected}).")
        return result

    def can_reset(self, constructor_takes_seed: bool) -> bool:
        """Return whether `reset` starts seeded episodes. Otherwise only a new instance does."""
        return True

    @abstractmethod
    def reset(self, seed: int) -> tuple[Any, Extras]:
        """Return the observations and extras at the start of every environment's episode."""

    @abstractmethod
    def step(self, actions: Tensor) -> SimulatorStep: ...

    def close(self) -> None:
        if close := self.get_member("close"):
            close()


class RslRlSimulator(Simulator):
    """rsl_rl's `VecEnv`, including the tuples that its versions 1 and 2 return."""

    has_privileged_groups = True

    def __init__(self, source: Any, name: str, num_envs: int) -> None:
        super().__init__(source, name, num_envs)
        members = "num_envs", "num_actions", "get_observations", "step"
        self._require_members(members, "rsl_rl's VecEnv")
        self.action_space = spaces.Box(-np.inf, np.inf, (int(source.num_actions),), np.float32)
        if (limit := self.get_member("max_episode_length")) is not None:
            self.episode_limit = int(torch.as_tensor(limit).max())
        # `reset` is not part of the interface, and some take a list of environments.
        reset = self.get_member("reset")
        self._has_reset = callable(reset) and all(
            each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in inspect.signature(reset).parameters.values()
        )

    def can_reset(self, constructor_takes_seed: bool) -> bool:
        return self._has_reset and (callable(self.get_member("seed")) or not constructor_takes_seed)

    def reset(self, seed: int) -> tuple[Any, Extras]:
        if callable(set_seed := self.get_member("seed")):
            set_seed(seed)
        if self._has_reset:
            self.source.reset()
        observations = self.source.get_observations()
        return observations[0] if isinstance(observations, tuple) else observations, {}

    def step(self, actions: Tensor) -> SimulatorStep:
        # Version 1 returns the critic's observations as the second item.
        observations, *_, rewards, dones, extras = self._call_step(
            actions, (4, 5), "observations, rewards, dones, extras"
        )
        dones = self.to_column(dones, "dones").bool()
        if (time_outs := extras.get("time_outs")) is None:
            truncated = torch.zeros_like(dones)
        else:
            truncated = dones & self.to_column(time_outs, "extras['time_outs']").bool()
        if "episode" in extras and "log" not in extras:
            extras = {**extras, "log": extras["episode"]}
        rewards = self.to_column(rewards, "rewards")
        return SimulatorStep(observations, rewards, dones ^ truncated, truncated, extras)


class GymnasiumSimulator(Simulator):
    """A `VectorEnv`, or an object with its members, as Isaac Lab's and mjlab's environments are."""

    def __init__(self, source: Any, name: str, num_envs: int) -> None:
        super().__init__(source, name, num_envs)
        members = "num_envs", "single_action_space", "reset", "step"
        self._require_members(members, "Gymnasium's VectorEnv")
        self.observation_space = self.get_member("single_observation_space")
        space = self.get_member("single_action_space")
        if not isinstance(space, spaces.Space) and hasattr(space, "low"):
            # mjlab has a Box class that does not derive from Gymnasium's.
            low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
            space = spaces.Box(low, high)
        check_supported(space, f"{name}'s actions")
        self.action_space = space
        mode = (self.get_member("metadata") or {}).get("autoreset_mode")
        # Isaac Lab's flag, which mjlab shares, implies a reset within the same step.
        if mode is None and self.get_member("is_vector_env"):
            mode = AutoresetMode.SAME_STEP
        self.is_mode_assumed, mode = mode is None, AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED:
            raise InputError(
                f"The tensor environment {name} has metadata['autoreset_mode'] = DISABLED; "
                "expected SAME_STEP or NEXT_STEP. A manual reset would read the device every step."
            )
        self.has_reset_steps = mode is AutoresetMode.NEXT_STEP

    def reset(self, seed: int) -> tuple[Any, Extras]:
        observations, info = self.source.reset(seed=seed)
        return observations, info

    def step(self, actions: Tensor) -> SimulatorStep:
        observations, rewards, terminated, truncated, info = self._call_step(
            actions, (5,), "observations, rewards, terminated, truncated, info"
        )
        return SimulatorStep(
            observations,
            self.to_column(rewards, "rewards"),
            self.to_column(terminated, "terminated").bool(),
            self.to_column(truncated, "truncated").bool(),
            info,
        )


def wrap_simulator(source: object, name: str, num_envs: int) -> Simulator:
    is_gymnasium = isinstance(source, gym.vector.VectorEnv | gym.Wrapper) or (
        hasattr(source, "single_action_space") and not hasattr(source, "num_actions")
    )
    return (GymnasiumSimulator if is_gymnasium else RslRlSimulator)(source, name, num_envs)
