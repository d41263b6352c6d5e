"""SB3's `VecNormalize`: construction, use without `step`, and checkpoint state."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, get_namespace
from rlkit.arrays import Array, Bools, Floats
from rlkit.checkpoint.state_dict import StateSpec, make_attribute_accessor


def wrap_in_normalizer(env: VecEnv, norm_obs: bool, norm_reward: bool) -> VecEnv:
    """Return `env` itself if both flags are False. Images and discrete parts are not normalized."""
    if not (norm_obs or norm_reward):
        return env
    space = env.observation_space
    parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    keys = [
        key
        for key, part in parts.items()
        if isinstance(part, spaces.Box) and not is_image_space(part)
    ]
    return VecNormalize(
        env,
        norm_obs=norm_obs and bool(keys),
        norm_reward=norm_reward,
        norm_obs_keys=keys if isinstance(space, spaces.Dict) else None,
    )


def normalize_observations(observations: Any, normalizer: VecNormalize | None) -> Any:
    """Compute `normalizer.normalize_obs` for arrays, tensors on any device, or a dict of either."""
    if not (normalizer and normalizer.norm_obs):
        return observations

    def normalize(values: ArrayOrTensor, moments: RunningMeanStd) -> ArrayOrTensor:
        mean, std = (
            get_namespace(values).asarray(statistic, device=values.device)
            for statistic in (moments.mean, np.sqrt(moments.var + normalizer.epsilon))
        )
        return cast(
            ((values - mean) / std).clip(-normalizer.clip_obs, normalizer.clip_obs), "float32"
        )

    if isinstance(moments := normalizer.obs_rms, dict):
        return observations | {key: normalize(observations[key], moments[key]) for key in moments}
    return normalize(observations, moments)


def update_normalizer(
    normalizer: VecNormalize,
    observations: Array,
    rewards: Floats,
    dones: Bools,
    valid_mask: Bools | None,
) -> None:
    """Update the statistics as `VecNormalize.step` does, without the rewards of reset steps."""
    normalizer.old_obs, normalizer.old_reward = observations, rewards
    if normalizer.training:
        if normalizer.norm_obs:
            normalizer.obs_rms.update(observations)
        normalizer.returns = returns = normalizer.returns * normalizer.gamma + rewards
        if len(returns := returns if valid_mask is None else returns[valid_mask]):
            normalizer.ret_rms.update(returns)
    normalizer.returns[dones] = 0


def describe_observation_statistics(normalizer: VecNormalize | None) -> StateSpec:
    if not (normalizer and normalizer.norm_obs):
        return {}
    moments = normalizer.obs_rms
    parts = moments if isinstance(moments, dict) else {"all": moments}
    return {"normalizer": {key: _describe_moments(part) for key, part in parts.items()}}


def describe_return_statistics(normalizer: VecNormalize | None) -> StateSpec:
    if not normalizer:
        return {}
    sums = make_attribute_accessor(normalizer, "returns")
    return {"returns": {**_describe_moments(normalizer.ret_rms), "sums": sums}}


def _describe_moments(moments: RunningMeanStd) -> StateSpec:
    return {name: make_attribute_accessor(moments, name) for name in ("mean", "var", "count")}
