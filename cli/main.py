"""The CLI. Each command parses its options, calls one API function and prints the result."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import rlkit
from rlkit.cli import demos, grids, ships, studies
from rlkit.cli.options import (
    Assignments,
    Best,
    Controller,
    End,
    EnvName,
    Episodes,
    Json,
    Own,
    Run,
    Start,
    TrustFlag,
)
from rlkit.cli.output import exit_on_error, print_result, redirect_stdout_to_stderr
from rlkit.files.toml import parse_assignments
from rlkit.workers.garbage_collection import reduce_gc_frequency

if TYPE_CHECKING:
    from rlkit.runner.loop.trainer import TrainingResult

app = typer.Typer(
    help="Train, evaluate and reproduce reinforcement learning for control.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(
    recipe: Annotated[
        str, Argument(help="A name from `rlkit list`, a TOML file, or an environment id.")
    ],
    seed: Annotated[int | None, Option(help="The run's random seed.")] = None,
    steps: Annotated[int | None, Option(help="Total steps, rounded up to a full update.")] = None,
    out: Annotated[
        Path | None, Option(help="The run directory. Default: a new one in runs/.")
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu or cuda.")] = None,
    threads: Annotated[int | None, Option(help="Thread count. 0: one per core.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run in --out, if there is one.")
    ] = False,
    trust: TrustFlag = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Train one agent, then evaluate it and plot an episode."""
    with redirect_stdout_to_stderr():
        result = rlkit.train(
            recipe,
            seed=seed,
            steps=steps,
            out=out,
            device=device,
            threads=threads,
            resume=resume,
            trust=trust,
            overrides=parse_assignments(assignments or []),
        )
    _print_training_result(result, as_json)


@app.command()
def resume(
    run: Run,
    steps: Annotated[int | None, Option(help="A new total. Default: the recipe's.")] = None,
    trust: TrustFlag = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Continue a run from its last checkpoint, with the same result as an uninterrupted run."""
    with redirect_stdout_to_stderr():
        result = rlkit.resume(
            run, steps=steps, trust=trust, overrides=parse_assignments(assignments or [])
        )
    _print_training_result(result, as_json)


def _print_training_result(training: "TrainingResult", as_json: bool) -> None:
    result = {**vars(training), "evaluation": training.evaluation.metrics()}
    if not as_json:
        result |= result.pop("evaluation")
        result["picture"] = training.run / "episode.png"
        result["curves"] = f"tensorboard --logdir {shlex.quote(str(training.run))}"
    print_result(result, as_json)


@app.command("eval")
def evaluate(
    run: Annotated[Path | None, Argument(help="A run directory.")] = None,
    best: Best = False,
    controller: Controller = None,
    env: EnvName = None,
    episodes: Episodes = 100,
    seed: Annotated[int, Option(help="Episode k is reset with this seed + k.")] = 0,
    tracks: Annotated[Path | None, Option(help="A directory for one CSV per episode.")] = None,
    scenario: Annotated[
        list[str] | None,
        Option(metavar="imazu|FILE...", help="Ships: evaluate these encounters, once each."),
    ] = None,
    own: Own = None,
    start: Start = None,
    end: End = None,
    picture: Annotated[
        Path | None, Option(help="Plot the first episode, or each scenario.")
    ] = None,
    animation: Annotated[Path | None, Option(help="The first episode, as a GIF or MP4.")] = None,
    trust: TrustFlag = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Evaluate a run or a controller on seeded episodes."""
    with redirect_stdout_to_stderr():
        evaluation = rlkit.evaluate(
            run,
            best=best,
            controller=controller,
            env=env,
            episodes=episodes,
            seed=seed,
            tracks=tracks,
            scenarios=scenario or (),
            own=own,
            start=start,
            end=end,
            picture=picture,
            animation=animation,
            trust=trust,
            overrides=parse_assignments(assignments or []),
        )
    ships.print_cases(evaluation.metrics(), evaluation.cases, as_json)


@app.command()
def render(
    out: Annotated[Path, Option(help="A video (.mp4, .gif) or a figure (.png, .pdf, .svg).")],
    run: Annotated[Path | None, Argument(help="A run directory.")] = None,
    best: Best = False,
    controller: Controller = None,
    env: EnvName = None,
    seed: Annotated[int, Option(help="The seed of the evaluation episode.")] = 0,
    trust: TrustFlag = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Render one episode of a run or a controller. No display is needed."""
    with redirect_stdout_to_stderr():
        overrides = parse_assignments(assignments or [])
        episode = rlkit.render(
            run,
            out=out,
            best=best,
            controller=controller,
            env=env,
            seed=seed,
            trust=trust,
            overrides=overrides,
        )
    print_result({"file": out, "steps": len(episode.actions), "success": episode.success}, as_json)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, Option(help="FILE.onnx, or FILE.zip for Stable-Baselines3.")],
    best: Best = False,
    trust: TrustFlag = False,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Export a run's policy to a file that loads without rlkit."""
    with redirect_stdout_to_stderr():
        file = rlkit.export(
            run, out, best=best, trust=trust, overrides=parse_assignments(assignments or [])
        )
    print_result({"file": file}, as_json)


@app.command("list")
def list_registered(as_json: Json = False) -> None:
    """List the recipes, algorithms, environments and controllers."""
    from rlkit.cli.listing import list_builtins

    builtins = list_builtins()
    if as_json:
        print_result(builtins, as_json)
        return
    print("Recipes")
    for recipe in builtins["recipes"]:
        print(f"  {recipe['name']:<16}{recipe['description']}")
    print("\nAlgorithms\n  " + ", ".join(each["name"] for each in builtins["algorithms"]))
    print("\nEnvironments")
    for env in builtins["environments"]:
        names = ", ".join(env["controllers"])
        controllers = f"; controllers: {names}" if names else ""
        print(f"  {env['name']:<16}{env['id']}{controllers}")


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check versions, CPU, GPU, rendering and extras, and print a fix for each problem."""
    from rlkit.cli.doctor import run_diagnostics

    findings = run_diagnostics()
    if as_json:
        print_result({"findings": [finding._asdict() for finding in findings]}, as_json)
        return
    for name, value, fix in findings:
        print(f"{name:<19}{value}" + (f"\n{'':<19}Fix: {fix}" if fix else ""))


app.add_typer(demos.app, name="demos")
app.add_typer(studies.reproduce_app, name="reproduce")
app.command()(studies.compare)
app.command()(studies.tune)
app.command()(ships.score)
app.command()(grids.route)
app.command()(grids.lake)


def _expand_scenario_arguments(arguments: list[str]) -> list[str]:
    """Repeat `--scenario` for each value of `--scenario *.json`, as Click requires."""
    expanded: list[str] = []
    for argument in arguments:
        follows_scenario = expanded[-2:-1] == ["--scenario"]
        if follows_scenario and not (argument.startswith("-") or Path(argument).is_dir()):
            expanded.append("--scenario")
        expanded.append(argument)
    return expanded


def main() -> None:
    reduce_gc_frequency()
    with exit_on_error():
        app(_expand_scenario_arguments(sys.argv[1:]), prog_name="rlkit")
