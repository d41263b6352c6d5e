"""Detects the column layout of an AIS file from its first lines."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from rlkit.errors import InputError
from rlkit.files.csv_tables import MAX_ROWS_ABOVE_HEADER, SEPARATORS

MAX_AIS_BYTES = 20 * 2**30
_SAMPLE_BYTES = 65_536
# Each field's column names in the MarineCadastre, Danish Maritime Authority and plain layouts, in
# lower case and without non-letters.
_COLUMN_NAMES = {
    "mmsi": ("mmsi",),
    "time": ("basedatetime", "timestamp", "datetime", "time", "times", "timeutc", "timestamputc"),
    "lat": ("lat", "latitude"),
    "lon": ("lon", "longitude", "long", "lng"),
    "sog": ("sog", "speed", "sogkn", "speedkn"),
    "cog": ("cog", "course", "cogdeg", "coursedeg"),
    "heading": ("heading", "trueheading", "headingdeg"),
    "length": ("length", "lengthm"),
    "status": ("status", "navigationalstatus", "navstatus"),
    "station_type": ("typeofmobile",),
}
_REQUIRED_FIELDS = {"time": "times", "lat": "latitudes", "lon": "longitudes"}


class Layout(NamedTuple):
    separator: str
    header_line: int  # 1-based.
    column_count: int
    column_indices: dict[str, int]  # By field.
    sample_rows: list[list[str]]  # The first rows below the header.
    has_cr_line_endings: bool


def is_ais_file(path: Path) -> bool:
    return path.suffix.lower() != ".json" and _detect_layout(path) is not None


def _detect_layout(path: Path) -> Layout | None:
    try:
        with path.open("rb") as file:
            text = file.read(_SAMPLE_BYTES).decode("utf-8-sig", "replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    lines = re.split("\r*\n|\r", text.replace("\0", "?"))
    for number, line in enumerate(lines[:MAX_ROWS_ABOVE_HEADER], 1):
        separator = max(SEPARATORS, key=line.count)
        keys = re.sub(f"[^a-z{separator}]", "", line.lower()).split(separator)
        indices = {
            field: keys.index(matches[0])
            for field, names in _COLUMN_NAMES.items()
            if (matches := [name for name in names if name in keys])
        }
        if "mmsi" in indices and len(indices) > 1:
            rows = list(csv.reader(lines[number:-1] or lines[number:], delimiter=separator))
            has_cr_line_endings = "\r" in text and "\n" not in text
            return Layout(separator, number, len(keys), indices, rows, has_cr_line_endings)
    return None


def read_layout(path: Path) -> Layout:
    if (layout := _detect_layout(path)) is None:
        raise InputError(f"{path} is not an AIS file: no header row has an MMSI column.")
    if layout.has_cr_line_endings:
        raise InputError(f"{path} uses CR line endings; expected LF or CRLF.")
    for field, description in _REQUIRED_FIELDS.items():
        if field not in layout.column_indices:
            names = " or ".join(_COLUMN_NAMES[field][:2])
            raise InputError(f"{path} has no {description}; expected a column named {names}.")
    if path.stat().st_size > MAX_AIS_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_AIS_BYTES >> 30} GiB for an AIS file.")
    return layout
