"""Reads an AIS file's position reports in blocks, so that memory is independent of its size."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from rlkit.envs.ship.ais.layouts import Layout, read_layout
from rlkit.envs.ship.scenario import MAX_LENGTH, AisSelection
from rlkit.errors import InputError, require_extra

with require_extra("waters", "Reading AIS"):
    import polars as pl

# Other modules import Polars from here, to get the installation hint if it is missing.
__all__ = ["format_time", "iter_report_blocks", "parse_time_range", "pl"]

_BLOCK_BYTES = 16 * 2**20
# AIS encodes "unknown" as a value just outside these ranges: latitude 91, SOG 102.3, heading 511.
_VALID_RANGES = {
    "lat": (-90, 90),
    "lon": (-180, 180),
    "sog": (0, 102.2),
    # MarineCadastre stores some courses with an offset of -409.6.
    "cog": (-409.6, 359.99),
    "heading": (0, 359.99),
    "length": (1, MAX_LENGTH),
}
_DAY_FIRST = re.compile(r"\d{1,2}([./-])\d{1,2}\1\d{4}\b")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE]\+?\d+)?")
# Larger timestamps are in milliseconds. As seconds, this is centuries away; as milliseconds, 1973.
_MAX_EPOCH_SECONDS = 1e11


def iter_report_blocks(path: Path, mmsi: int | None = None) -> Iterator[pl.DataFrame]:
    """Yield the reports that have a position. `time` is in seconds. Unknown values are null."""
    layout = read_layout(path)
    fields = {index: field for field, index in layout.column_indices.items()}
    schema = {fields.get(index, str(index)): pl.String for index in range(layout.column_count)}
    time_format = _detect_time_format(path, layout)
    with path.open("rb") as file:
        for _ in range(layout.header_line):
            header = file.readline()
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            try:
                cells = pl.read_csv(
                    header + block,
                    separator=layout.separator,
                    has_header=False,
                    schema=schema,
                    columns=sorted(fields),
                    encoding="utf8-lossy",
                    truncate_ragged_lines=True,
                )
            except pl.exceptions.PolarsError as error:
                raise InputError(f"{path} is not valid CSV: {str(error).splitlines()[0]}") from None
            yield _parse_reports(path, cells, layout, time_format, mmsi)


def _parse_reports(
    path: Path, cells: pl.DataFrame, layout: Layout, time_format: str | None, mmsi: int | None
) -> pl.DataFrame:
    def parse_number(name: str) -> pl.Expr:
        if name not in cells.columns:
            return pl.lit(None, pl.Float64)
        text = pl.col(name).str.strip_chars()
        if layout.separator != ",":
            text = text.str.replace(",", ".", literal=True)
        return text.cast(pl.Float64, strict=False)

    # Repeated headers and empty rows have no MMSI. It starts 00 for base stations, 99 for buoys.
    frame = cells.lazy().with_columns(mmsi=parse_number("mmsi").cast(pl.Int64, strict=False))
    ids = pl.col("mmsi")
    frame = frame.filter(ids.is_between(1, 969_999_999) if mmsi is None else ids == mmsi)
    if "station_type" in cells.columns:
        station_type = pl.col("station_type").fill_null("")
        frame = frame.filter(~station_type.str.contains("(?i)base|aton|sar|search"))
    time_text, time = pl.col("time").str.strip_chars(), parse_number("time")
    time = pl.when(time > _MAX_EPOCH_SECONDS).then(time / 1000).otherwise(time)
    reports = frame.select(
        "mmsi",
        time_text=time_text,
        time=_parse_timestamps(time_text, time_format) if time_format else time,
        **{
            name: pl.when(parse_number(name).is_between(*bounds)).then(parse_number(name))
            for name, bounds in _VALID_RANGES.items()
        },
        status=pl.col("status") if "status" in cells.columns else pl.lit(None, pl.String),
    ).collect()
    unparsed = reports.filter(pl.col("time").is_null() & (pl.col("time_text") != ""))["time_text"]
    if len(unparsed):
        raise InputError(f"{path}: the time '{unparsed[0]}' differs in format from the first time.")
    cog = pl.col("cog")
    cog = pl.when(cog >= 0).then(cog).when(cog + 409.6 < 359.99).then(cog + 409.6)
    return reports.drop("time_text").drop_nulls(["time", "lat", "lon"]).with_columns(cog=cog)


def _parse_timestamps(text: pl.Expr, time_format: str) -> pl.Expr:
    if time_format.startswith("%Y"):
        text = text.str.replace(" ", "T", literal=True).str.strip_chars_end("Zz")
    datetimes = text.str.to_datetime(time_format, time_unit="ms", time_zone="UTC", strict=False)
    return datetimes.dt.epoch("ms") / 1000


def _detect_time_format(path: Path, layout: Layout) -> str | None:
    """Return the `strptime` format of the file's first time, or None if it is a number."""
    mmsi, time = layout.column_indices["mmsi"], layout.column_indices["time"]
    rows = (row for row in layout.sample_rows if len(row) > max(mmsi, time))
    times = (row[time].strip() for row in rows if _NUMBER.fullmatch(row[mmsi].strip()))
    if (first := next(filter(None, times), None)) is None:
        raise InputError(f"{path} has no times: no initial row has a time and a numeric MMSI.")
    if _NUMBER.fullmatch(first):
        return None
    clock = "%H:%M:%S%.f" if re.search(r"\d:\d\d:\d\d", first.partition("+")[0]) else "%H:%M"
    if day_first := _DAY_FIRST.match(first):
        return f"%d{day_first[1]}%m{day_first[1]}%Y {clock}"
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", first):
        return f"%Y-%m-%dT{clock}" + "%#z" * bool(re.search(r":\d\d[.\d]*[+-]\d", first))
    raise InputError(
        f"{path}: the time '{first}' has an unknown format; expected 2024-03-01T12:00:00, "
        "01/03/2024 12:00:00 with the day first, or seconds."
    )


def parse_time_range(selection: AisSelection) -> tuple[float, float]:
    start = -math.inf if selection.start is None else _parse_time(selection.start, "--start")
    return start, math.inf if selection.end is None else _parse_time(selection.end, "--end")


def _parse_time(value: object, flag: str) -> float:
    """Return `value` in seconds since the epoch. A time without a zone is UTC, as in AIS."""
    if _NUMBER.fullmatch(text := str(value).strip()):
        return float(text.replace(",", "."))
    if _DAY_FIRST.match(text):
        pattern = re.compile(r"(\d+)\D(\d+)\D(\d{4})")
        text = pattern.sub(lambda m: f"{m[3]}-{m[2]:0>2}-{m[1]:0>2}", text, count=1)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{flag} {text}: expected seconds or 2024-03-01T12:00:00.") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(round(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%S")
