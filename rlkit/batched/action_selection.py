"""One interface for the actions of rlkit policies, external policies and controllers."""

import copy
import inspect
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Discrete

from rlkit.arrays import Array, Bools, Ids
from rlkit.batched.env import BatchedEnv
from rlkit.episodes import Actor, Controller, RecurrentState
from rlkit.errors import InputError
from rlkit.policy import Policy
from rlkit.spaces import Spaces


class ActionSelector(Protocol):
    def __call__(
        self, ids: Ids, observations: Array, episode_starts: Bools | None = None, /
    ) -> Array:
        """Return actions for the active `ids`. `episode_starts` resets their hidden states."""
        ...


def make_action_selector(
    env: BatchedEnv, actor: Actor | Controller, deterministic: bool
) -> ActionSelector:
    """Return the selector for one batch of episodes that start together."""
    if isinstance(actor, Controller):
        return lambda ids, *_: actor.act(ids, deterministic)
    if isinstance(actor, Policy):
        return _PolicySelector(env, actor, deterministic)
    return _ExternalPolicySelector(env, actor, deterministic)


class _PolicySelector:
    """Passes only the rows of the active environments to the policy."""

    def __init__(self, env: BatchedEnv, policy: Policy, deterministic: bool) -> None:
        self._env, self._policy, self._deterministic = env, policy, deterministic
        self._hidden_state: RecurrentState | None = None

    def __call__(self, ids: Ids, observations: Array, episode_starts: Bools | None = None) -> Array:
        state = self._hidden_state and tuple(part[:, ids] for part in self._hidden_state)
        masks = self._env.get_action_masks(ids) if self._policy.uses_action_masks else None
        actions, next_state = self._policy.predict(
            observations, state, episode_starts, self._deterministic, masks
        )
        # A finished environment keeps its hidden state, because `measure` may continue it.
        self._hidden_state = self._hidden_state or next_state
        for stored, part in zip(self._hidden_state or (), next_state or (), strict=True):
            stored[:, ids] = part
        return np.asarray(actions)


class _ExternalPolicySelector:
    """Calls `predict` as SB3 does: with unflattened observations and a row per environment."""

    def __init__(self, env: BatchedEnv, policy: Actor, deterministic: bool) -> None:
        self._env, self._predict, self._spaces = env, policy.predict, Spaces.from_env(env)
        parameters = inspect.signature(policy.predict).parameters
        has_kwargs = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        defaults = {"state": None, "episode_start": None, "deterministic": deterministic}
        self._kwargs: dict[str, Any] = {
            name: value for name, value in defaults.items() if has_kwargs or name in parameters
        }
        self._accepts_masks = "action_masks" in parameters
        self._observations: Array | None = None

    def __call__(self, ids: Ids, observations: Array, episode_starts: Bools | None = None) -> Array:
        kwargs, is_first_step, num_envs = (
            self._kwargs,
            self._observations is None,
            self._env.num_envs,
        )
        if self._observations is None:
            # The row count is constant, although the last batch may have fewer episodes.
            self._observations = observations[:1].repeat(num_envs, 0)
        self._observations[ids] = observations
        if "episode_start" in kwargs:
            kwargs["episode_start"] = np.full(num_envs, is_first_step)
            if episode_starts is not None:
                kwargs["episode_start"][ids] |= episode_starts
        if self._accepts_masks and (masks := self._env.get_action_masks(ids)) is not None:
            kwargs["action_masks"] = np.ones((num_envs, masks.shape[1]), bool)
            kwargs["action_masks"][ids] = masks
        result = self._predict(self._spaces.unflatten(self._observations.copy()), **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("predict should return the actions and a state, as SB3's does.")
        actions, shape = np.asarray(result[0]), (num_envs, *(self._env.action_space.shape or ()))
        if actions.shape[:1] != shape[:1] or actions.size != np.prod(shape):
            raise InputError(
                f"predict was given {num_envs} observation(s), and should return actions of shape "
                f"{shape}. It returned shape {actions.shape}."
            )
        if "state" in kwargs:
            kwargs["state"] = result[1]
        return actions.reshape(shape)[ids]


class RandomController:
    """Samples uniformly from the valid actions."""

    def __init__(self, env: BatchedEnv, seed: int = 0) -> None:
        self._env, self._space = env, copy.deepcopy(env.action_space)
        self._space.seed(seed)

    def act(self, ids: Ids, deterministic: bool = True) -> Array:
        space, masks = self._space, self._env.get_action_masks(ids)
        if masks is not None and isinstance(space, Discrete):
            return np.array([space.sample(mask.astype(np.int8)) for mask in masks])
        return np.array([space.sample() for _ in ids])
