"""The `score` command, for ship tracks and AIS files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlkit
from rlkit.cli.options import Assignments, End, Json, Own, Start, TrustFlag
from rlkit.cli.output import print_result, print_rows, redirect_stdout_to_stderr
from rlkit.files.toml import parse_assignments

# These are redundant with `reasons`, or too wide for a table.
_JSON_ONLY_KEYS = "violations", "arrived", "collided", "grounded", "grades", "targets"
_MAX_ROLES = 8


def score(
    files: Annotated[list[Path], Argument(help="CSV files from --tracks, or an AIS file.")],
    scenario: Annotated[
        list[str] | None,
        Option(metavar="imazu|FILE...", help="The planned routes, one case per track."),
    ] = None,
    own: Own = None,
    start: Start = None,
    end: End = None,
    beside: Annotated[
        list[str] | None,
        Option(metavar="RUN|NAME", help="AIS: also evaluate this run or controller. Repeatable."),
    ] = None,
    picture: Annotated[Path | None, Option(help="Plot the cases to this file.")] = None,
    trust: TrustFlag = False,
    overrides: Assignments = None,
    as_json: Json = False,
) -> None:
    """Score ship tracks under the COLREGs, or list an AIS file's closest encounters."""
    with redirect_stdout_to_stderr():
        result = rlkit.score(
            files,
            scenarios=scenario or (),
            own=own,
            start=start,
            end=end,
            beside=beside or (),
            trust=trust,
            picture=picture,
            overrides=parse_assignments(overrides or []),
        )
    if result.cases:
        # The means cover only the recorded ship, so they would mislead below `beside` rows.
        print_cases({} if beside and not as_json else result.task_scores, result.cases, as_json)
    elif as_json:
        print_result({"encounters": result.encounters}, as_json)
    elif result.encounters:
        print_rows(result.encounters)
    else:
        print("No two ships under way come within 1 NM of each other.")


def print_cases(
    means: Mapping[str, object], cases: Sequence[Mapping[str, object]], as_json: bool
) -> None:
    if cases and not as_json:
        print_rows([_abbreviate_case(case) for case in cases])
        print()
    print_result({**means, "cases": cases} if cases and as_json else means, as_json)


def _abbreviate_case(case: Mapping[str, object]) -> dict[str, object]:
    row = {name: value for name, value in case.items() if name not in _JSON_ONLY_KEYS}
    if isinstance(roles := row.get("roles"), list) and len(roles) > _MAX_ROLES:
        row["roles"] = [*roles[:_MAX_ROLES], "..."]
    return row
