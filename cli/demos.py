"""The commands for demonstrations."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import rlkit
from rlkit.cli.options import Assignments, Controller, EnvName, Episodes, Json, TrustFlag
from rlkit.cli.output import print_result, redirect_stdout_to_stderr
from rlkit.files.toml import parse_assignments

app = typer.Typer(
    help="Record and inspect demonstrations for GAIL and cloning.", no_args_is_help=True
)


@app.command("record")
def record_demos(
    out: Annotated[Path, Option(help="The file to write, such as demos.safetensors.")],
    env: EnvName = None,
    controller: Controller = None,
    run: Annotated[Path | None, Option(help="Record this run's policy instead.")] = None,
    human: Annotated[bool, Option("--human", help="Teleoperate a crane in a window.")] = False,
    episodes: Episodes = 90,
    seed: Annotated[int, Option(help="Seeds the initial states and the actor's noise.")] = 0,
    trust: TrustFlag = False,
    overrides: Assignments = None,
    as_json: Json = False,
) -> None:
    """Record episodes: by default, the crane's scripted operator."""
    with redirect_stdout_to_stderr():
        demos = rlkit.record_demos(
            env,
            controller=controller,
            run=run,
            human=human,
            trust=trust,
            episodes=episodes,
            seed=seed,
            out=out,
            overrides=parse_assignments(overrides or []),
        )
    print_result({"file": out, **demos.summarize()}, as_json)


@app.command("info")
def describe_demos(
    file: Annotated[Path, Argument(help="An rlkit file, or an imitation dataset directory.")],
    as_json: Json = False,
) -> None:
    """Summarize a demonstration file."""
    from rlkit.demos import Demonstrations

    print_result({"file": file, **Demonstrations.load(file).summarize()}, as_json)
