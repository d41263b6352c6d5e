"""Parsing of character grids: Moving AI maps and FrozenLake maps."""

from collections.abc import Iterable

import numpy as np

from rlkit.arrays import Array
from rlkit.errors import InputError

MAX_CELLS = 4_200_000
_SEPARATORS = str.maketrans("", "", " \t,;\N{NO-BREAK SPACE}")


def parse_grid(lines: Iterable[str], alphabet: str, source: str) -> Array:
    """Return a 2-D array of uppercase bytes. A Moving AI header is optional."""
    header: dict[str, str] = {}
    rows: list[str] = []
    for line_number, line in enumerate(lines, 1):
        location = f"{source}, line {line_number}"
        word, *value = line.lower().split() or [""]
        row = line.translate(_SEPARATORS).upper()
        if not rows and word in ("type", "height", "width", "map"):
            header[word] = "".join(value)
        elif row:
            if invalid := set(row).difference(alphabet):
                raise InputError(
                    f"{location}: {min(invalid, key=row.index)!r} is not a valid cell; "
                    f"expected one of {' '.join(alphabet)}."
                )
            if rows and len(row) != len(rows[0]):
                raise InputError(f"{location}: got {len(row)} cells; expected {len(rows[0])}.")
            rows.append(row)
            if len(rows) * len(row) > MAX_CELLS:
                raise InputError(f"{source} exceeds the limit of {MAX_CELLS:,} cells.")
    if not rows:
        raise InputError(f"{source} contains no map rows.")
    for name, size in ("height", len(rows)), ("width", len(rows[0])):
        if header.get(name, str(size)) != str(size):
            raise InputError(f"{source}: the header has {name} {header[name]}; expected {size}.")
    return np.frombuffer("".join(rows).encode(), "S1").reshape(len(rows), -1)
