"""Command output: one JSON object, or human-readable lines."""

import json
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout

from rlkit.errors import InputError, NumericalError


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect what environments print, so that standard output has only the result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt as interruption:
        sys.exit(f"Stopped. {interruption}")


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (InputError, NumericalError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def print_result(result: Mapping[str, object], as_json: bool) -> None:
    # JSON has no NaN, which here marks a value that was not recorded.
    result = {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in result.items()}
    if as_json:
        print(json.dumps(result, default=os.fspath))
        return
    for name, value in result.items():
        if value is not None:
            print(f"{name.replace('_', ' '):<18} {_format_value(name, value)}")


def _format_value(name: str, value: object) -> str:
    if value is None:
        return "-"
    if name.endswith("mmsi"):
        return str(value)
    if name.endswith("_rate") and not name.endswith("learning_rate"):
        return f"{value:.1%}"
    if isinstance(value, list | tuple):
        value = list(map(str, value))
        return (", " if any(" " in item for item in value) else " ").join(value) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (
            f"{value:,.3f}".rstrip("0").rstrip(".")
            if abs(value) >= 0.1
            else f"{round(value, 9) + 0:.3g}"
        )
    return f"{value:,}" if isinstance(value, int) else str(value)


def print_rows(rows: Sequence[Mapping[str, object]]) -> None:
    """Print rows that have the same keys in aligned columns."""
    if not rows:
        return
    lines = [[name.replace("_", " ") for name in rows[0]]]
    lines += [[_format_value(name, value) for name, value in row.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
