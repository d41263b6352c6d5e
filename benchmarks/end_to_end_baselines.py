"""rejax and PufferLib, each with its own CartPole and loop, and a recipe's sizes.

Each has a separate venv, without rlkit.
"""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any


def train_rejax(recipe: Mapping[str, Any], report_steps: Callable[[int], None], steps: int) -> None:
    """Train with one compiled call per round of `steps`, as rejax does for a full run."""
    import jax
    from rejax import PPO

    agent = recipe["agent"]
    rollout = agent["num_envs"] * agent["n_steps"]
    algorithm = PPO.create(
        env=recipe["env"]["id"],
        num_envs=agent["num_envs"],
        num_steps=agent["n_steps"],
        num_minibatches=rollout // agent["batch_size"],
        num_epochs=agent["n_epochs"],
        learning_rate=agent["learning_rate"],
        agent_kwargs={"hidden_layer_sizes": agent["net_arch"], "activation": agent["activation"]},
    )

    @jax.jit
    def run_round(state: Any) -> Any:
        return jax.lax.fori_loop(
            0, steps // rollout, lambda _, s: algorithm.train_iteration(s), state
        )

    state = algorithm.init_state(jax.random.PRNGKey(0))
    # Its first result has other types than it was given, so it compiles twice.
    state, result = run_round(state), 0
    while True:
        state, result = jax.block_until_ready(run_round(state)), result + steps
        report_steps(result)


def train_pufferlib(
    recipe: Mapping[str, Any], report_steps: Callable[[int], None], steps: int
) -> None:
    """Train on PufferLib's C CartPole with its default network: one shared GELU layer."""
    # Importing it creates a symlink in the working directory.
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        import torch
        from pufferlib import models, pufferl
        from pufferlib.ocean.cartpole.cartpole import Cartpole

        agent, config = recipe["agent"], pufferl.load_config("default")["train"]
        config |= {
            "env": "cartpole",
            "device": "cpu",
            "optimizer": "adam",
            "total_timesteps": recipe["steps"],
            "bptt_horizon": agent["n_steps"],
            "minibatch_size": agent["batch_size"],
            "update_epochs": agent["n_epochs"],
            "learning_rate": agent["learning_rate"],
        }
        torch.set_num_threads(recipe["threads"])
        env = Cartpole(agent["num_envs"])
        trainer = pufferl.PuffeRL(config, env, models.Default(env, *agent["net_arch"]))
        try:
            while True:
                trainer.evaluate()
                trainer.train()
                report_steps(trainer.global_step)
        finally:
            trainer.utilization.stop()


LOOPS = {"rejax": train_rejax, "PufferLib": train_pufferlib}
