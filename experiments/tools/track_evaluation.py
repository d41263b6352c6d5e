"""`rlkit.score`: scores ship tracks, and compares controllers with a recorded ship."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rlkit.envs.ship.ais.layouts import is_ais_file
from rlkit.envs.ship.files.scenarios import read_scenarios, reject_ais_options
from rlkit.envs.ship.files.tracks import build_tracks, read_tracks
from rlkit.envs.ship.scenario import MAX_CASES_PER_FIGURE, AisSelection, Scenario, Tracks
from rlkit.envs.ship.scoring import Case, evaluate_tracks, summarize_cases
from rlkit.envs.ship.settings import SeaSettings
from rlkit.errors import InputError, format_suggestion
from rlkit.files.atomic import prepare_output
from rlkit.runner.evaluate import evaluate_scenarios
from rlkit.runner.policy_loading import ActorSpec, load_evaluation_recipe, open_actor
from rlkit.runner.recipe.trust import Trust

File = str | PathLike[str]
Encounter = tuple[Scenario, Tracks]
_CONTROLLER_ENVS = {"hold-course": "ship", "vo": "ship", "sbmpc": "helm"}


@dataclass(frozen=True)
class TrackScores:
    """The result of `rlkit.score`.

    Attributes:
        cases: The result of each encounter, as in `rlkit.evaluate`.
        task_scores: Means over the cases, such as `pass_rate`, excluding those from `beside`.
        encounters: For an AIS file without `own`, its closest encounters. `cases` is then empty.
    """

    cases: list[dict[str, Any]] = field(default_factory=list)
    task_scores: dict[str, float] = field(default_factory=dict)
    encounters: list[dict[str, Any]] = field(default_factory=list)


def score(
    files: File | Sequence[File],
    *,
    scenarios: File | Sequence[File] = (),
    own: int | None = None,
    start: str | None = None,
    end: str | None = None,
    beside: Sequence[File] = (),
    trust: Trust = False,
    picture: File | None = None,
    overrides: Mapping[str, object] | None = None,
) -> TrackScores:
    """Score ship tracks under the COLREGs, with the same code as `rlkit.evaluate`.

    Args:
        files: CSV files in the format of `--tracks`, directories of them, or AIS files.
        scenarios: "imazu" or scenario files, with one case per track, in order. They provide the
            route and the ships' sizes. By default, the initial course and speed define the route.
        own: The MMSI of the ship to score in an AIS file. If None, list the closest encounters.
        start: The start of the time range to read from an AIS file, in ISO format or seconds.
        end: The end of that time range.
        beside: Run directories and controller names. Each is evaluated in place of the recorded
            ship, and adds a case.
        trust: Whether to import the modules that those runs name.
        picture: A .png, .pdf or .svg file in which to plot the cases.
        overrides: Values of `env.*` settings, by dotted key.
    """
    prepare_output(picture)
    overrides, paths = dict(overrides or {}), _expand_directories(files)
    config = load_evaluation_recipe({"env": {"id": "ship"}}, overrides).to_dict()["env"]
    config = {name: config[name] for name in SeaSettings.model_fields if name in config}
    settings, selection = SeaSettings.validate_config(config), AisSelection(own, start, end)
    is_single_ais_file = len(paths) == 1 and is_ais_file(paths[0])
    if own is None and is_single_ais_file and not (beside or picture):
        from rlkit.envs.ship.ais.listing import list_closest_encounters

        return TrackScores(encounters=list_closest_encounters(paths[0], selection))
    if beside and not is_single_ais_file:
        raise InputError("--beside requires exactly one AIS file, and --own.")

    recorded = [each for path in paths for each in _read_file(path, selection, settings)]
    if scenarios:
        recorded = _replace_scenarios(recorded, read_scenarios(_to_strings(scenarios), settings))
    cases = [(evaluate_tracks(scenario, tracks, settings), tracks) for scenario, tracks in recorded]
    means = summarize_cases([case for case, _ in cases], settings)
    cases += [_run_actor(name, recorded[0][0], overrides, trust) for name in _to_strings(beside)]
    if picture is not None:
        from rlkit.envs.ship.graphics.plots import plot_case_grid
        from rlkit.rendering.figures import save_figure

        figure = plot_case_grid(cases[:MAX_CASES_PER_FIGURE], settings, same_view=bool(beside))
        save_figure(figure, Path(picture))
    return TrackScores([case.to_row() for case, _ in cases], means)


def _to_strings(files: File | Sequence[File]) -> list[str]:
    return [fspath(file) for file in ([files] if isinstance(files, str | PathLike) else files)]


def _expand_directories(files: File | Sequence[File]) -> list[Path]:
    paths: list[Path] = []
    for path in map(Path, _to_strings(files)):
        if not path.is_dir():
            paths.append(path)
        elif children := sorted(p for p in path.iterdir() if p.suffix.lower() == ".csv"):
            paths += children
        else:
            raise InputError(f"Directory {path} contains no CSV files.")
    if not paths:
        raise InputError("files is empty; expected at least one track file.")
    return paths


def _read_file(path: Path, selection: AisSelection, settings: SeaSettings) -> list[Encounter]:
    if not is_ais_file(path):
        reject_ais_options(selection, str(path))
        return read_tracks(path, settings)
    from rlkit.envs.ship.ais.encounters import load_recorded_encounter

    return [load_recorded_encounter(path, selection, settings)]


def _replace_scenarios(recorded: list[Encounter], scenarios: list[Scenario]) -> list[Encounter]:
    if len(scenarios) != len(recorded):
        raise InputError(f"--scenario has {len(scenarios)} case(s), for {len(recorded)} track(s).")
    for scenario, (inferred, _) in zip(scenarios, recorded, strict=True):
        if scenario.ship_count != inferred.ship_count:
            raise InputError(
                f"{inferred.name} has {inferred.ship_count} ships; expected "
                f"{scenario.ship_count}, as in scenario {scenario.name}."
            )
    return [(scenario, tracks) for scenario, (_, tracks) in zip(scenarios, recorded, strict=True)]


def _run_actor(
    name: str, scenario: Scenario, overrides: Mapping[str, object], trust: Trust
) -> tuple[Case, Tracks]:
    if name in _CONTROLLER_ENVS:
        spec = ActorSpec(controller=name, env=_CONTROLLER_ENVS[name])
    elif Path(name).is_dir():
        spec = ActorSpec(name, trust=trust)
    else:
        suggestion = format_suggestion(name, _CONTROLLER_ENVS)
        raise InputError(f"--beside {name}: no such run or controller. {suggestion}")
    with open_actor(spec, overrides, 1, 0) as rollout:
        [episode] = evaluate_scenarios(rollout, [scenario], None, False)[1]
        tracks = build_tracks(
            (episode.unwrapped or episode).info, scenario, rollout.env.step_seconds
        )
    return replace(episode.verdict, name=Path(name).resolve().name), tracks
