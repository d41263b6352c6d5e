"""Commands that train or compare multiple runs and write a report."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import rlkit
from rlkit.cli.options import Assignments, Json, TrustFlag
from rlkit.cli.output import exit_on_error, print_result, print_rows, redirect_stdout_to_stderr
from rlkit.files.toml import parse_assignments
from rlkit.workers.garbage_collection import reduce_gc_frequency

if TYPE_CHECKING:
    from rlkit.experiments.study import Study
    from rlkit.reports.report import WrittenReport

Workers = Annotated[int | None, Option(help="Parallel runs. Default: the number of cores.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Submit the runs to this Ray cluster.")]
OutputDirectory = Annotated[Path | None, Option(help="Output directory. Default: in runs/.")]


def make_study_command(study: "str | Study") -> Callable[..., None]:
    def run_study(
        seeds: Annotated[int | None, Option(help="Seeds per arm. Default: the study's.")] = None,
        workers: Workers = None,
        ray: Ray = None,
        out: OutputDirectory = None,
        quick: Annotated[bool, Option("--quick", help="Run a short version.")] = False,
        checks: Annotated[
            bool, Option("--checks", help="Add the study's robustness checks.")
        ] = False,
        overrides: Assignments = None,
        as_json: Json = False,
    ) -> None:
        with redirect_stdout_to_stderr():
            result = rlkit.reproduce(
                study,
                seeds=seeds,
                workers=workers,
                ray=ray,
                out=out,
                quick=quick,
                checks=checks,
                overrides=parse_assignments(overrides or []),
            )
        _print_report(result, as_json)

    return run_study


reproduce_app = typer.Typer(help="Run a published study and write a report.", no_args_is_help=True)
for name, summary in {
    "crane": "PPO alone and with GAIL at four weights.",
    "ship": "DQN under two rule sets, compared with controllers.",
    "lake": "Three Q-learning update rules.",
    "warehouse": "Routes across twelve zones.",
}.items():
    reproduce_app.command(name, help=summary)(make_study_command(name))


def study_command(study: "Study") -> None:
    """Run a study script as a command, with the flags of `rlkit reproduce`.

    Args:
        study: The script's function from `Lab` to `Report`.
    """
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(help=sys.modules[study.__module__].__doc__)(make_study_command(study))
    reduce_gc_frequency()
    with exit_on_error():
        app()


def compare(
    runs: Annotated[list[Path], Argument(help="Run directories, or their parent directories.")],
    out: Annotated[Path | None, Option(help="A new directory. Default: in runs/.")] = None,
    controller: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also evaluate this controller. Repeatable.")
    ] = None,
    trust: TrustFlag = False,
    overrides: Assignments = None,
    as_json: Json = False,
) -> None:
    """Write a report on finished runs. Runs that differ only in seed form an arm."""
    with redirect_stdout_to_stderr():
        result = rlkit.compare(
            runs,
            out=out,
            controllers=controller or (),
            trust=trust,
            overrides=parse_assignments(overrides or []),
        )
    _print_report(result, as_json)


def tune(
    recipe: Annotated[str, Argument(help="A name from `rlkit list`, or a TOML file.")],
    trials: Annotated[int, Option(help="Total number of trials, including existing ones.")],
    search: Annotated[
        list[str] | None,
        Option(metavar="KEY=RANGE", help="1..8, 1e-5..1e-2:log or [a, b]. Repeatable."),
    ] = None,
    sampler: Annotated[str, Option(help="tpe or random.")] = "tpe",
    prune: Annotated[bool, Option(help="Keep the top third at 1/9 and 1/3 of the steps.")] = True,
    metric: Annotated[str, Option(help="The `rlkit eval` metric to optimize.")] = "mean_return",
    minimize: Annotated[bool, Option("--minimize", help="Minimize the metric.")] = False,
    finalists: Annotated[int, Option(help="Number of top trials to retrain.")] = 3,
    seeds: Annotated[int, Option(help="Held-out seeds per finalist.")] = 3,
    workers: Workers = None,
    ray: Ray = None,
    out: OutputDirectory = None,
    trust: TrustFlag = False,
    overrides: Assignments = None,
    as_json: Json = False,
) -> None:
    """Search a recipe's hyperparameters, and select the best on held-out seeds."""
    with redirect_stdout_to_stderr():
        result = rlkit.tune(
            recipe,
            trials,
            search=parse_assignments(search or []),
            sampler=sampler,
            prune=prune,
            metric=metric,
            minimize=minimize,
            finalists=finalists,
            seeds=seeds,
            workers=workers,
            ray=ray,
            out=out,
            trust=trust,
            overrides=parse_assignments(overrides or []),
        )
    fields = vars(result).copy()
    if not as_json:
        fields |= fields.pop("settings")
    print_result(fields, as_json)


def _print_report(result: "WrittenReport", as_json: bool) -> None:
    if as_json:
        print_result(vars(result), as_json)
    else:
        columns = ["arm", "metric", "mean", "iqm", "low", "high"]
        columns += ["censored"] * any("censored" in row for row in result.table)
        print_rows([{name: row.get(name, "") for name in columns} for row in result.table])
        for claim in result.claims:
            print(f"\n{claim['claim']}\n  {claim['verdict']}: {claim['measured']}")
        print(f"\nReport: {result.report}")
    if result.quick:
        print("This was the quick version: these are not the study's results.", file=sys.stderr)
    for failure in result.failed:
        print(f"Error: {failure['run']} failed. {failure['reason']}", file=sys.stderr)
    if result.failed:
        sys.exit(1)
