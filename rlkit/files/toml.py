"""Parsing recipe files and `--set` assignments."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlkit.errors import InputError
from rlkit.files.text import NestingDepthError, check_depth, parse_toml, read_text

MAX_RECIPE_BYTES = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, MAX_RECIPE_BYTES), path)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value that is not valid TOML is kept as a string."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as gail.weight=0.5.")
        source = f"--set {key[:60]}"
        try:
            values[key] = parse_toml(f"value = {text}", source)["value"]
        except NestingDepthError:
            raise
        except InputError:
            values[key] = text
        check_depth({key: values[key]}, source)
    return values
