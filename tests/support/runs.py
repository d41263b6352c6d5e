"""Small runs, and helpers that pause and compare them."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlkit
from rlkit.interrupts import Paused

CRANE = "rlkit/GantryCrane-v0"


# The crane's recipes, small enough to train in a moment.
TINY = {
    "steps": 2048,
    "eval_episodes": 2,
    "env.max_episode_steps": 50,
    "agent.net_arch": [32, 32],
    "agent.lstm_size": 16,
    "agent.num_envs": 8,
    "agent.n_steps": 64,
    "agent.batch_size": 128,
}


TINY_FLAGS = [part for key, value in TINY.items() for part in ("--set", f"{key}={value}")]


def train_tiny(out, recipe="crane-gail", seed=0, overrides=None):
    return rlkit.train(
        recipe, out=out, seed=seed, overrides=TINY | (overrides or {}), progress=False
    )


SAME_FILES = "checkpoints/last.safetensors", "checkpoints/best.safetensors", "episodes.csv"


SMALL = {"eval_episodes": 2, "steps": 4096, "checkpoint_every": 300}


SMALL_PPO = SMALL | {"agent.num_envs": 4, "agent.n_steps": 32, "agent.batch_size": 64}


SMALL_PPO |= {"agent.n_epochs": 2, "env.max_episode_steps": 45}
RUNS = {
    "ppo": ("pendulum-ppo", SMALL_PPO),
    "gail": ("crane-gail", TINY | SMALL_PPO | {"gail.demo_episodes": 3, "gail.batch_size": 16}),
    # The buffer fills and wraps around.
    "dqn": (
        "ship-dqn",
        SMALL
        | {"agent.num_envs": 4, "agent.buffer_size": 1500, "agent.learning_starts": 200}
        | {"agent.n_steps": 3, "agent.target_update_interval": 90, "env.max_episode_steps": 70},
    ),
    "q": ("lake-q", SMALL | {"env.is_slippery": True, "steps": 20_000}),
    "gymnasium-q": ("lake-q", SMALL | {"env.id": "FrozenLake-v1"}),
    "gymnasium-dqn": ("cartpole-dqn", SMALL),
    "warehouse-dqn": ("warehouse-dqn", SMALL),
}


def read_logged_scalars(run):
    """Read the scalars with TensorBoard's reader, including any duplicate steps."""
    events = EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: [(point.step, tag != "time/fps" and point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def assert_same_run(first, second):
    for name in (*SAME_FILES, "evaluation.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name
    assert read_logged_scalars(first) == read_logged_scalars(second)


def train_until_paused(step, recipe, overrides, out):
    with pytest.raises(Paused):
        rlkit.train(recipe, out=out, overrides=overrides, progress=False, watcher=step.__le__)
    return out
