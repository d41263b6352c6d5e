"""`rlkit.record_demos`: demonstrations from a scripted controller or a trained run."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from rlkit.demos import MAX_DEMO_BYTES, MAX_DEMO_EPISODES, Demonstrations, Provenance
from rlkit.errors import InputError, check_size
from rlkit.files.atomic import check_path_unused
from rlkit.progress import show_progress
from rlkit.runner.policy_loading import ActorSpec, RunPath, open_actor
from rlkit.runner.recipe.trust import Trust
from rlkit.runner.rollout import run_episodes
from rlkit.seeds import check_seed, get_training_seeds

DEFAULT_ENV = "crane"


def record_demos(
    env: str | None = None,
    *,
    controller: str | None = None,
    run: RunPath | None = None,
    policy: Any = None,
    trust: Trust = False,
    human: bool = False,
    episodes: int = 90,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Demonstrations:
    """Record demonstrations, with stochastic actions. Failed episodes are included.

    Args:
        env: The task: a short name or an id. By default, the crane.
        controller: The controller that acts. By default, the task's scripted demonstrator.
        run: A run directory, whose policy acts instead, on the task that it was trained on.
        policy: Any object with SB3's `predict`, which acts instead.
        trust: Whether to import the modules that the run names.
        human: Whether to teleoperate a crane in a window.
        episodes: How many episodes to record.
        seed: Seeds the initial states and the actor's noise.
        out: A new file to save them in.
        overrides: `env.*` keys or `threads` to change, by dotted key.
        progress: Whether to show messages and a progress bar on standard error.
    """
    check_seed(seed)
    if not 1 <= episodes <= MAX_DEMO_EPISODES:
        raise InputError(f"episodes = {episodes}: should be from 1 to {MAX_DEMO_EPISODES:,}.")
    if out is not None:
        check_path_unused(Path(out))
    if human:
        if run or controller or out is None:
            raise InputError("--human takes --out, and neither --run nor --controller.")
        from rlkit.runner.teleoperation import record_teleoperation

        first = get_training_seeds(seed, "demonstrations", 1, False)[0]
        return record_teleoperation(env or DEFAULT_ENV, episodes, first, Path(out), overrides or {})
    if run is not None and env is not None:
        raise InputError("--run determines the environment: omit --env.")
    task = (env or DEFAULT_ENV) if run is None else None
    actor_spec = ActorSpec(run, controller=controller, policy=policy, env=task, trust=trust)
    actor_context = open_actor(actor_spec, overrides or {}, episodes, seed)
    recorded = []
    steps = 0
    with (
        actor_context as context,
        show_progress("Recording", episodes, "episodes", progress) as advance,
    ):
        seeds = get_training_seeds(seed, "demonstrations", episodes, context.env.needs_32bit_seeds)
        for outcome in run_episodes(
            context.env, context.actor, seeds, deterministic=False, record=True
        ):
            assert outcome.episode is not None
            recorded.append(replace(outcome.episode, info={}, verdict=None, unwrapped=None))
            steps += outcome.length
            size = episodes * steps / len(recorded) * outcome.episode.observations[0].nbytes
            if len(recorded) >= min(episodes, context.env.num_envs):
                check_size("The demonstrations' bytes", size, MAX_DEMO_BYTES, "Lower episodes.")
            advance(len(recorded), steps, None)
    demos = Demonstrations(
        recorded,
        Provenance(context.env_config.model_dump(mode="json", exclude_none=True), context.source),
    )
    if out is not None:
        demos.save(out)
    return demos
