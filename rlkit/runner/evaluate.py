"""`rlkit.evaluate`: evaluate a run, a policy or a controller."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rlkit.batched import BatchedEnv
from rlkit.batched.evaluation import ScenarioSource
from rlkit.episodes import Actor, Episode
from rlkit.errors import InputError
from rlkit.files.atomic import prepare_output
from rlkit.rendering.video import VIDEO_SUFFIXES
from rlkit.runner.metrics import (
    Evaluation,
    evaluate_actor,
    get_evaluation_seeds,
    record_first_episode,
)
from rlkit.runner.policy_loading import ActorSpec, RolloutContext, RunPath, open_actor
from rlkit.runner.recipe.trust import Trust
from rlkit.runner.rendering import write_video
from rlkit.settings import apply_overrides


def evaluate(
    run: RunPath | None = None,
    *,
    best: bool = False,
    controller: str | type | None = None,
    policy: Actor | None = None,
    env: str | Callable[..., object] | None = None,
    trust: Trust = False,
    episodes: int = 100,
    seed: int = 0,
    scenarios: Sequence[str | PathLike[str]] = (),
    own: int | None = None,
    start: str | None = None,
    end: str | None = None,
    tracks: str | PathLike[str] | None = None,
    picture: str | PathLike[str] | None = None,
    animation: str | PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Evaluate a policy or a controller deterministically, on seeds that training never uses.

    Args:
        run: A run directory. Its policy is evaluated on the environment that it was trained on.
        best: Whether to load the run's best policy instead of its last.
        controller: A controller to evaluate instead: a name from `rlkit list`, a class, or
            "module:Class".
        policy: Any object with SB3's `predict` to evaluate instead. If it is an SB3 model with a
            `VecNormalize`, observations are normalized with those statistics.
        env: The environment, if `run` is None: a short name, an id, a class, or "module:Class".
        trust: Whether to import the modules that the run names.
        episodes: The number of episodes.
        seed: Episode `k` starts from `env.reset(seed=seed + k)`.
        scenarios: Ship encounters to run once each instead: "imazu", or file paths.
        own: The MMSI of the own ship in an AIS file. The other ships are replayed.
        start: The start time of the own ship's track, in ISO format or seconds.
        end: The end time of that track.
        tracks: An output directory for one CSV file per episode.
        picture: A .png, .pdf or .svg path for a plot of the first episode, or of every scenario.
        animation: A .gif or .mp4 path for a video of the first episode.
        overrides: Values of `env.*` keys or `threads`, by dotted key.
        progress: Whether to show a progress bar on standard error.
    """
    seeds = get_evaluation_seeds(episodes, seed)
    prepare_output(picture)
    prepare_output(animation, VIDEO_SUFFIXES)
    if isinstance(scenarios, str | PathLike):
        scenarios = [scenarios]
    options = {"own": own, "start": start, "end": end}
    if not scenarios and any(value is not None for value in options.values()):
        raise InputError(
            "--own, --start and --end select from an AIS file, and require --scenario."
        )
    actor_spec = ActorSpec(run, best, controller, policy, env, trust).validate()
    with open_actor(actor_spec, overrides or {}, episodes, seed) as context:
        tracks_directory = None if tracks is None else Path(tracks)
        if scenarios:
            sources = [fspath(source) for source in scenarios]
            cases = get_scenario_source(context.env).read_scenarios(sources, options)
            evaluation, plotted = evaluate_scenarios(context, cases, tracks_directory, progress)
        else:
            evaluation = evaluate_actor(
                context.env, context.actor, seeds, tracks_directory, progress
            )
            if picture or animation:
                plotted = [record_first_episode(context.env, context.actor, seeds)]
        if picture:
            from rlkit.rendering.figures import save_figure

            save_figure(context.env.renderer.plot_episode_grid(plotted), Path(picture))
        if animation:
            write_video(context, plotted[0], seed, Path(animation))
    return evaluation


def get_scenario_source(env: BatchedEnv) -> ScenarioSource[object]:
    if (source := env.scenario_source) is None:
        raise InputError(f"--scenario is not supported: {env.name} reads no scenarios.")
    return source


def evaluate_scenarios(
    context: RolloutContext, scenarios: Sequence[object], tracks: Path | None, progress: bool
) -> tuple[Evaluation, list[Episode]]:
    """Return the evaluation with its `cases`, and the first `renderer.grid_size` episodes."""
    env = context.env
    source = get_scenario_source(env)
    source.queue_scenarios(scenarios)
    seeds = get_evaluation_seeds(len(scenarios), 0)
    cases: list[dict[str, object]] = []
    plotted: list[Episode] = []

    def collect_episode(episode: Episode) -> None:
        cases.append(source.describe_result(episode))
        if len(plotted) < env.renderer.grid_size:
            plotted.append(episode)

    evaluation = evaluate_actor(env, context.actor, seeds, tracks, progress, collect_episode)
    return replace(evaluation, cases=cases), plotted


def evaluate_controller(
    controller: str,
    env: Mapping[str, Any],
    episodes: int,
    scorings: Mapping[str, Mapping[str, object]],
) -> dict[str, Any]:
    """Evaluate a controller like a finished run, and under each of a study's `scorings`."""

    def compute_metrics(**kwargs: Any) -> dict[str, object]:
        kwargs["overrides"] = apply_overrides({"env": env}, kwargs.get("overrides", {}))
        evaluation = evaluate(controller=controller, env=env["id"], progress=False, **kwargs)
        return {**evaluation.metrics(), "cases": evaluation.cases}

    results = {name: compute_metrics(**kwargs) for name, kwargs in scorings.items()}
    return {"evaluation": compute_metrics(episodes=episodes), "scorings": results}
