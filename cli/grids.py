"""The `route` and `lake` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rlkit.cli.options import Assignments, Json
from rlkit.cli.output import print_result, print_rows, redirect_stdout_to_stderr
from rlkit.errors import InputError
from rlkit.files.toml import parse_assignments


def route(
    layout: Annotated[str, Argument(help="zones12, a Moving AI .map, or a CSV edge list.")],
    start: Annotated[str | None, Option("--from", help="Start location, or X,Y.")] = None,
    goal: Annotated[str | None, Option("--to", help="Goal location.")] = None,
    via: Annotated[list[str] | None, Option(help="A waypoint. Repeatable, in order.")] = None,
    picks: Annotated[Path | None, Option(help="A CSV of location and priority.")] = None,
    scen: Annotated[Path | None, Option(help="Solve a Moving AI scenario file.")] = None,
    diagonal: Annotated[bool, Option("--diagonal", help="Allow diagonal moves on a map.")] = False,
    aisles: Annotated[Path | None, Option(help="A CSV of aisle closures and costs.")] = None,
    avoid: Annotated[list[str] | None, Option(help="Close this location. Repeatable.")] = None,
    picture: Annotated[Path | None, Option(help="Plot the route to this file.")] = None,
    as_json: Json = False,
) -> None:
    """Find a shortest route on a warehouse floor."""
    from rlkit.experiments.tools import routing

    if scen and not (start or goal or via or picks or picture):
        with redirect_stdout_to_stderr():
            costs = routing.compute_scenario_costs(
                layout, scen, diagonal=diagonal, aisles=aisles, avoid=avoid or ()
            )
        if as_json:
            print_result({"costs": costs}, as_json)
        else:
            print_rows([{"pair": pair, "cost": cost} for pair, cost in enumerate(costs, 1)])
    elif start and goal and not scen:
        with redirect_stdout_to_stderr():
            result = routing.route(
                layout,
                start,
                goal,
                via=via or (),
                picks=picks,
                diagonal=diagonal,
                aisles=aisles,
                avoid=avoid or (),
                picture=picture,
            )
        print_result(asdict(result), as_json)
    else:
        raise InputError("Expected --from and --to, or --scen without --via, --picks, --picture.")


def lake(
    maps: Annotated[
        list[str] | None,
        Option("--map", help="8x8, 4x4, a file, or size=12,hole_density=0.2. Repeatable."),
    ] = None,
    rules: Annotated[
        list[str] | None,
        Option("--rule", help="plain, hole-penalty or neighbour-punishment. Default: all."),
    ] = None,
    seeds: Annotated[int, Option(help="Seeds per map and rule.")] = 1000,
    episodes: Annotated[int, Option(help="Training episodes per seed.")] = 100,
    dqn_seeds: Annotated[int, Option(help="Also train lake-dqn on this many seeds.")] = 0,
    out: Annotated[Path | None, Option(help="Directory for Q-value figures.")] = None,
    overrides: Assignments = None,
    as_json: Json = False,
) -> None:
    """Compare Q-learning rules on FrozenLake maps, and with the exact optimum."""
    from rlkit.experiments.tools.lake_rules import compare_rules

    with redirect_stdout_to_stderr():
        summaries = compare_rules(
            maps or (),
            rules or (),
            seeds=seeds,
            episodes=episodes,
            dqn_seeds=dqn_seeds,
            out=out,
            overrides=parse_assignments(overrides or []),
        )
    rows = [asdict(summary) for summary in summaries]
    if as_json:
        print_result({"table": rows}, as_json)
    else:
        print_rows(rows)
