"""Converts tracks from an episode's `info`, and to and from the CSV format of `--tracks`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.ship.files import columns as csv_columns
from rlkit.envs.ship.scenario import (
    MAX_ROUTE_HOURS,
    MIN_OWN_SPEED_KN,
    Scenario,
    Tracks,
    make_straight_scenario,
)
from rlkit.envs.ship.settings import KNOT, MAX_TARGETS, MIN_MOVING_SPEED, NM, SeaSettings
from rlkit.errors import InputError
from rlkit.files.csv_tables import CsvTable, read_table

# The columns of a row of `Tracks`, and their units in meters, seconds and radians.
_COLUMNS = "east_nm", "north_nm", "course_deg", "speed_kn", "heading_deg"
UNITS = np.array([NM, NM, np.pi / 180, KNOT, np.pi / 180])
# A track with a longer interval than `_MAX_INTERVAL` is interpolated at `RESAMPLE_INTERVAL`.
_MAX_INTERVAL, RESAMPLE_INTERVAL = 30.0, 10.0


def build_tracks(info: Mapping[str, Array], scenario: Scenario, step_seconds: float) -> Tracks:
    """Convert an episode's recorded `info` to tracks, without the padding rows."""
    rows = np.dstack([info[key][:, : scenario.ship_count] for key in ("ships", "headings")])
    return Tracks(np.arange(len(rows)) * float(step_seconds), rows * UNITS)


def tabulate_tracks(scenario: Scenario, tracks: Tracks, settings: SeaSettings) -> dict[str, Array]:
    """Return the CSV columns. Include heading, length and status only if scoring needs them."""
    steps, ships = np.nonzero(~np.isnan(tracks.rows[..., 0]))
    columns = dict(zip(_COLUMNS, (tracks.rows[steps, ships] / UNITS).T, strict=True))
    for name in "course_deg", "heading_deg":
        # Round first, so that a course slightly west of north is not written as 360.
        columns[name] = columns[name].round(4) % 360
    if (columns["heading_deg"] == columns["course_deg"]).all():
        del columns["heading_deg"]
    lengths, hampered = scenario.particulars[:, [2, 4]].T
    if (lengths != get_default_lengths(len(lengths), settings)).any():
        columns["length_m"] = lengths[ships]
    if hampered.any():
        # AIS status 3, restricted maneuverability, represents every hampered status.
        columns["status"] = 3 * hampered[ships]
    return {"time_s": tracks.times[steps], "ship": ships, **columns}


def get_default_lengths(ship_count: int, settings: SeaSettings) -> Floats:
    return np.where(np.arange(ship_count), settings.target_hull.length, settings.hull.length)


def read_tracks(path: Path, settings: SeaSettings) -> list[tuple[Scenario, Tracks]]:
    """Read each case in `path`. The own ship's initial course and speed define its route."""
    required = ["time_s", "ship", *_COLUMNS[:-1]]
    numeric = [*required, "heading_deg", "length_m"]
    optional = "heading_deg", "length_m", "status", "case"
    table = read_table(path, required, optional, numeric, csv_columns.STATUS_ALIASES)
    columns = {
        name: table.parse_numbers(name, None if name in required else np.nan) for name in numeric
    }
    csv_columns.check_limits(table, columns)
    columns["status"] = csv_columns.parse_hampered_flags(table)
    cases: dict[str, list[int]] = {}
    for row, name in enumerate(csv_columns.get_case_names(table)):
        cases.setdefault(name, []).append(row)
    return [_build_case(table, name, np.array(cases[name]), columns, settings) for name in cases]


def _build_case(
    table: CsvTable, name: str, rows: Array, columns: dict[str, Floats], settings: SeaSettings
) -> tuple[Scenario, Tracks]:
    label = f"{table.path}: case {name}" if name != table.path.stem else table.path
    rows = rows[np.lexsort((columns["time_s"][rows], columns["ship"][rows]))]
    ships = np.split(rows, np.flatnonzero(np.diff(columns["ship"][rows])) + 1)
    if columns["ship"][rows[0]] != 0:
        raise InputError(f"{label} has no own ship; expected rows with ship = 0.")
    if len(ships) > MAX_TARGETS + 1:
        raise InputError(f"{label} has {len(ships) - 1} targets; the limit is {MAX_TARGETS}.")
    ship_tracks = [_extract_track(table, ship_rows, columns, settings) for ship_rows in ships]
    times = ship_tracks[0].times
    if len(times) < 2 or np.ptp(times) > MAX_ROUTE_HOURS * 3600:
        raise InputError(
            f"{label}: the own ship has {len(times)} time_s value(s) over {np.ptp(times) / 3600:g} "
            f"hours; expected at least 2, within {MAX_ROUTE_HOURS} hours."
        )
    if np.diff(times).max() > _MAX_INTERVAL:
        times = np.union1d(times, np.arange(times[0], times[-1], RESAMPLE_INTERVAL))
    tracks = Tracks(times - times[0], np.stack([resample_track(t, times) for t in ship_tracks], 1))

    starts = np.array([track.rows[0, :4] for track in ship_tracks])
    if starts[0, 3] < MIN_OWN_SPEED_KN * KNOT:
        reason = f"should be at least {MIN_OWN_SPEED_KN}, because it is used as the route speed"
        raise table.make_cell_error(rows[0], "speed_kn", reason)
    lengths = np.array([np.fmax.reduce(columns["length_m"][ship_rows]) for ship_rows in ships])
    lengths = np.where(np.isnan(lengths), get_default_lengths(len(ships), settings), lengths)
    # The route ends abeam of the own ship's last position.
    east, north = tracks.rows[-1, 0, :2] - starts[0, :2]
    distance = max(east * np.sin(starts[0, 2]) + north * np.cos(starts[0, 2]) - 0.01, 1.0)
    scenario = make_straight_scenario(name, np.c_[starts, lengths], settings.hull, distance)
    scenario.particulars[:, 4] = [columns["status"][ship_rows].max() for ship_rows in ships]
    return scenario, tracks


def _extract_track(
    table: CsvTable, rows: Array, columns: dict[str, Floats], settings: SeaSettings
) -> Tracks:
    """Return the track of the one ship in `rows`, without duplicate times."""
    times = columns["time_s"][rows]
    values = np.column_stack([columns[name][rows] for name in _COLUMNS]) * UNITS
    duplicates = np.flatnonzero(np.diff(times) == 0) + 1
    for index in duplicates[(values[duplicates, :4] != values[duplicates - 1, :4]).any(1)]:
        reason = f"has two different rows for ship {table.cells['ship'][rows[index]]}"
        raise table.make_cell_error(rows[index], "time_s", reason)
    values[:, 4] = np.where(np.isnan(values[:, 4]), infer_headings(values, settings), values[:, 4])
    return Tracks(np.delete(times, duplicates), np.delete(values, duplicates, 0))


def infer_headings(rows: Floats, settings: SeaSettings) -> Floats:
    """Return the headings that make the courses in `rows` good in the configured current."""
    course, speed = rows[:, 2], rows[:, 3]
    if not settings.current_kn:
        return course
    current = settings.current_kn * KNOT * np.exp(1j * np.radians(settings.current_deg))
    headings = np.angle(speed * np.exp(1j * course) - current)
    return np.where(speed >= MIN_MOVING_SPEED, headings, course)


def resample_track(track: Tracks, times: Floats) -> Floats:
    """Interpolate one ship's rows at `times`. Rows outside the time range of `track` are NaN."""
    rows = track.rows.copy()
    rows[:, [2, 4]] = np.unwrap(rows[:, [2, 4]], axis=0)
    return np.column_stack([np.interp(times, track.times, each, np.nan, np.nan) for each in rows.T])
