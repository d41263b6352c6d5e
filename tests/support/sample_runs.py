"""Writes the small runs that every later release must open.

Run it once for each new format, with a relative path, since the runs record it:
python -m tests.support.sample_runs tests/data/format-N [NAME ...]
"""

import json
import sys
from pathlib import Path

import numpy as np

import rlkit

SMALL = {"eval_episodes": 2, "env.max_episode_steps": 30}
SMALL_NET = SMALL | {"agent.net_arch": [8], "agent.num_envs": 4, "agent.batch_size": 32}
OFF_POLICY = SMALL_NET | {"steps": 256, "agent.learning_starts": 128, "agent.buffer_size": 200}
RUNS = {
    "ppo": (
        "pendulum-ppo",
        SMALL_NET | {"steps": 256, "agent.n_steps": 16},
    ),
    "gail": (
        "crane-gail",
        SMALL_NET
        | {"steps": 256, "agent.n_steps": 16, "agent.lstm_size": 4, "precision": "float32"}
        | {"gail.net_arch": [4], "gail.demo_episodes": 2},
    ),
    "dqn": ("ship-dqn", SMALL_NET | {"steps": 256, "agent.learning_starts": 64}),
    "q": ("lake-q", SMALL | {"steps": 1000}),
    "sac": (
        "pendulum-sac",
        OFF_POLICY
        | {"agent.n_steps": 2, "agent.normalize_observations": True}
        | {"agent.normalize_rewards": True},
    ),
    "td3": (
        "pendulum-sac",
        OFF_POLICY | {"agent.algorithm": "td3", "agent.noise_type": "ornstein-uhlenbeck"},
    ),
    "sac-her": (
        "pendulum-sac",
        OFF_POLICY
        | {"env.id": "tests.support.goal_env:GoalPoint", "env.max_episode_steps": 10}
        | {"agent.replay_buffer_class": "stable_baselines3:HerReplayBuffer"},
    ),
    "vector": (
        "cartpole-ppo",
        SMALL_NET | {"steps": 384, "agent.num_envs": 8, "agent.n_steps": 16},
    ),
}


def predict_expected_observations(run):
    """Return the policy's actions for the observations in the run's expected.json."""
    observations = json.loads((run / "expected.json").read_text())["observations"]
    policy, state, chosen = rlkit.load(run), None, []
    for observation in observations:
        if not isinstance(observation, dict):
            observation = np.array(observation)
        action, state = policy.predict(observation, state, deterministic=True)
        chosen.append(action.tolist())
    return chosen


def round_observation(observation):
    if isinstance(observation, dict):
        return {key: round_observation(value) for key, value in observation.items()}
    return np.round(observation, 2).tolist()


def main(directory, names):
    for name in names or RUNS:
        recipe, overrides = RUNS[name]
        run = rlkit.train(recipe, out=directory / name, overrides=overrides, progress=False).run
        space = rlkit.load(run).observation_space
        space.seed(0)
        expected = {"observations": [round_observation(space.sample()) for _ in range(8)]}
        (run / "expected.json").write_text(json.dumps(expected))
        (run / "expected.json").write_text(
            json.dumps(expected | {"actions": predict_expected_observations(run)})
        )
        # Nothing reads the picture.
        (run / "episode.png").unlink()
    if not names:
        overrides = {"env.max_episode_steps": 10}
        rlkit.record_demos(episodes=2, out=directory / "demos", overrides=overrides)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
