"""GAIL as an additional reward signal, built on the imitation package."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv
from torch.nn import functional

from rlkit.agents.compute import check_network_size, seed_weight_initialization
from rlkit.agents.encoding import Encoder
from rlkit.agents.imitation_library import (
    GAIL,
    BasicRewardNet,
    SilentLogger,
    Trajectory,
    TrajectoryWithRew,
)
from rlkit.agents.imitation_settings import GailSettings
from rlkit.agents.nn.array_ops import to_array
from rlkit.agents.tensor_state import describe_module_state, describe_optimizer_state
from rlkit.arrays import Array, Floats
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.state_dict import StateSpec
from rlkit.demos.imitation_datasets import convert_trajectory
from rlkit.episodes import Episode
from rlkit.errors import InputError
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces

# Evaluating a rollout in chunks keeps the activations in cache.
_CHUNK_ROWS = 2048
_METRIC_NAMES = {
    "disc_loss": "loss",
    "disc_acc": "accuracy",
    "disc_acc_expert": "accuracy_on_demos",
    "disc_acc_gen": "accuracy_on_agent",
}


class GailReward:
    """Trains imitation's discriminator on each rollout, and rewards similarity to `demos`."""

    def __init__(
        self,
        env: VecEnv,
        settings: GailSettings,
        demos: Sequence[Episode],
        seed: int,
        precision: str = "float32",
        device: str = "cpu",
        pixels: str = "scaled",
    ) -> None:
        self.settings = settings
        self.scale = compute_reward_scale(settings, getattr(env, "core", None), demos)
        check_network_size(env.observation_space, settings.net_arch, 2 * settings.batch_size)
        self._uses_bfloat16 = precision == "bfloat16"
        self._demo_observations = np.concatenate([demo.observations[:-1] for demo in demos])
        self._demo_actions = np.concatenate([demo.actions for demo in demos])
        self._rng = np.random.default_rng(derive_seed(seed, "discriminator batches"))
        # The discriminator uses the policy's encoding, so it supports the same spaces.
        self._encoders = Encoder(Spaces.from_env(env), pixels), Encoder.from_space(env.action_space)
        obs_box, action_box = (Box(-np.inf, np.inf, (encoder.size,)) for encoder in self._encoders)
        with seed_weight_initialization(derive_seed(seed, "discriminator weights")):
            self.discriminator = BasicRewardNet(
                obs_box, action_box, use_action=settings.use_actions, hid_sizes=settings.net_arch
            )
        # imitation would replace the algorithm's environment, reward and logger, and evaluate its
        # policy for log probabilities that GAIL ignores. So it gets a stub.
        stub_algorithm = SimpleNamespace(
            device=device, policy=object(), set_env=lambda env: None, set_logger=lambda logger: None
        )
        self.trainer = GAIL(
            demonstrations=None,  # type: ignore[arg-type]
            demo_batch_size=settings.batch_size,
            venv=env,
            gen_algo=stub_algorithm,  # type: ignore[arg-type]
            reward_net=self.discriminator,
            disc_opt_kwargs={"lr": settings.learning_rate, "fused": True},
            gen_train_timesteps=1,
            custom_logger=SilentLogger(),
            # Its reward wrapper would reset the environment.
            debug_use_ground_truth=True,
            allow_variable_horizon=True,
        )

    def describe_state(self) -> StateSpec:
        return {
            "discriminator": describe_module_state(self.discriminator),
            "adam": describe_optimizer_state(
                self.trainer._disc_opt, self.discriminator.named_parameters()
            ),
            "sampler": self._rng,
        }

    def learn_rewards(self, observations: Array, actions: Array, logger: Logger) -> Floats:
        with self._make_autocast(cache=False):
            statistics = [
                self.trainer.train_disc(
                    expert_samples=self._sample_batch(self._demo_observations, self._demo_actions),
                    gen_samples=self._sample_batch(observations, actions),
                )
                for _ in range(self.settings.n_updates)
            ]
        for key, name in _METRIC_NAMES.items():
            logger.record(f"discriminator/{name}", np.mean([entry[key] for entry in statistics]))
        rewards = self.compute_rewards(observations, actions)
        logger.record("reward_per_step/gail", float(rewards.mean()))
        return rewards

    @torch.no_grad()
    def compute_rewards(self, observations: Array, actions: Array) -> Floats:
        """Return `weight * scale * form(D)`, where D is the probability of a demonstration."""
        net = self.discriminator
        observations, actions = self._encode_steps(observations, actions)
        inputs = net.preprocess(observations, actions, observations, np.zeros(len(actions)))
        chunks = zip(*(torch.split(part, _CHUNK_ROWS) for part in inputs), strict=True)
        with self._make_autocast(cache=True):
            logits = torch.cat([net(*chunk) for chunk in chunks]).float()
        if self.settings.form == "log_d":
            unscaled = functional.logsigmoid(logits)
        else:
            unscaled = -functional.logsigmoid(-logits)
        return (self.settings.weight * self.scale * unscaled).numpy(force=True)

    def _sample_batch(self, observations: Array, actions: Array) -> dict[str, Array]:
        rows = self._rng.integers(len(observations), size=self.settings.batch_size)
        obs, acts = self._encode_steps(observations[rows], actions[rows])
        # imitation requires "next_obs" and "dones", which this discriminator ignores.
        return {"obs": obs, "acts": acts, "next_obs": obs, "dones": np.zeros(len(rows))}

    def _encode_steps(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        obs, acts = map(Encoder.encode_batch, self._encoders, (observations, actions))
        return to_array(obs), to_array(acts)

    def _make_autocast(self, cache: bool) -> torch.autocast:
        device_type, enabled = self.discriminator.device.type, self._uses_bfloat16
        return torch.autocast(device_type, torch.bfloat16, enabled, cache_enabled=cache)


def compute_reward_scale(
    settings: GailSettings, env: BatchedEnv | None, demos: Sequence[Episode]
) -> float:
    """Resolve `settings.scale`. "auto" gives 1 if neither `env` nor `demos` has a reward scale."""
    if not isinstance(settings.scale, str):
        return settings.scale
    if env and env.step_reward_scale:
        return env.step_reward_scale
    magnitudes = np.abs(np.concatenate([demo.rewards for demo in demos]))
    finite = magnitudes[np.isfinite(magnitudes)]
    return float(f"{finite.mean():.2g}") if finite.any() else 1.0


def to_trajectories(episodes: Sequence[Episode]) -> list[TrajectoryWithRew]:
    """Convert episodes to imitation's trajectories, with `is_success` in the last step's info."""
    trajectories = []
    for episode in episodes:
        infos = np.array([{} for _ in episode.actions])
        if episode.success is not None:
            infos[-1]["is_success"] = episode.success
        trajectories.append(
            TrajectoryWithRew(
                episode.observations, episode.actions, infos, episode.terminated, episode.rewards
            )
        )
    return trajectories


def from_trajectories(trajectories: Sequence[Trajectory]) -> list[Episode]:
    """Convert imitation's trajectories to episodes. Missing rewards become NaN."""
    episodes = []
    for trajectory in trajectories:
        if not isinstance(trajectory.obs, np.ndarray):
            raise InputError(
                f"trajectory.obs is a {type(trajectory.obs).__name__}; expected an array. "
                "Flatten Dict observations first."
            )
        rewards = getattr(trajectory, "rews", np.full(len(trajectory), np.nan))
        last_info = {} if trajectory.infos is None else trajectory.infos[-1]
        steps = trajectory.obs, trajectory.acts, rewards
        episodes.append(convert_trajectory(*steps, trajectory.terminal, last_info))
    return episodes
