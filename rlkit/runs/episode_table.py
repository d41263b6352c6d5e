"""Reading `episodes.csv`, and reporting corruption."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.arrays import Floats
from rlkit.errors import InputError

EPISODES_FILE = "episodes.csv"
COLUMNS = "step", "length", "return", "terminated", "success"


def describe_corruption(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is corrupt: {cause}. Restore it from a backup.")


def read_rows_until(path: Path, steps: int) -> bytes:
    """Return the rows up to `steps`. After a crash, later bytes may be invalid."""
    lines = _read_bytes(path).splitlines(keepends=True)
    row_count = len(lines)
    # Search backwards, so that an earlier corrupt row is kept for validation to report.
    while row_count > 1:
        step = lines[row_count - 1].partition(b",")[0]
        if step.isdigit() and int(step) <= steps and lines[row_count - 1].endswith(b"\n"):
            break
        row_count -= 1
    return b"".join(lines[:row_count])


def read_episodes(path: Path, min_steps: int, until: int | None = None) -> dict[str, Floats]:
    """Return the first five columns. Unknown success is NaN.

    `min_steps` is a lower bound on the total length of the episodes.
    """
    file = io.BytesIO(_read_bytes(path) if until is None else read_rows_until(path, until))
    header = file.readline().decode("utf-8-sig", "replace").strip().split(",")
    if tuple(header[: len(COLUMNS)]) != COLUMNS:
        raise describe_corruption(path, f"expected the header {','.join(COLUMNS)}")
    unknown_as_nan: Any = {4: lambda text: float(text or "nan")}
    try:
        # loadtxt warns of a table with no rows.
        with warnings.catch_warnings(action="ignore"):
            rows = np.loadtxt(file, delimiter=",", converters=unknown_as_nan, ndmin=2)
    except ValueError as error:
        raise describe_corruption(path, str(error).partition("; use")[0].rstrip(".")) from None
    columns = dict(zip(COLUMNS, rows.T if len(rows) else np.zeros((5, 0)), strict=False))
    if len(columns) < len(COLUMNS):
        raise describe_corruption(path, "its rows have too few columns")
    steps, total = columns["step"], int(columns["length"].sum())
    if (np.diff(steps) < 0).any() or total > steps.max(initial=0):
        raise describe_corruption(path, "its rows are repeated or out of order")
    if total < min_steps:
        raise describe_corruption(
            path, f"its rows cover {total:,} steps; expected at least {min_steps:,}"
        )
    return columns


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise describe_corruption(path, "the file is missing") from None
