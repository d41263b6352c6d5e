"""Builds a scenario and its tracks from one recorded ship and the traffic around it."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Bools, Floats
from rlkit.envs.ship.ais.reports import format_time, iter_report_blocks, parse_time_range, pl
from rlkit.envs.ship.files import tracks as track_files
from rlkit.envs.ship.files.projection import EARTH, MAX_RANGE_NM, LatLon, get_projection
from rlkit.envs.ship.files.statuses import is_hampered
from rlkit.envs.ship.files.tracks import RESAMPLE_INTERVAL, resample_track
from rlkit.envs.ship.scenario import (
    MAX_ROUTE_HOURS,
    MAX_SPEED_KN,
    MIN_OWN_SPEED_KN,
    AisSelection,
    Scenario,
    Tracks,
    make_routed_scenario,
    make_straight_scenario,
)
from rlkit.envs.ship.settings import KNOT, MAX_TARGETS, MIN_MOVING_SPEED, NM, SeaSettings
from rlkit.errors import InputError, check_size

# A ship that comes within this range of the own ship is a target.
_TARGET_RANGE = 6 * NM
# A ship under way is out of sight during any longer gap between its reports.
MAX_REPORT_GAP = 600.0
# Traffic is loaded for this long after the own ship's last report, for slower controllers.
_EXTRA_DURATION = 5400.0
MAX_REPORTS = 5_000_000
_RANGE_HINT = "Select a shorter time range with --start and --end."


class _RecordedShip(NamedTuple):
    reports: pl.DataFrame
    rows: Floats
    min_range: float


def load_recorded_encounter(
    path: Path, selection: AisSelection, settings: SeaSettings
) -> tuple[Scenario, Tracks]:
    """Return a scenario that replays the traffic around `selection.own`, and the actual tracks."""
    if selection.own is None:
        raise InputError(
            f"{path} is an AIS file, which needs --own MMSI. `rlkit score {path}` lists encounters."
        )
    own = _read_own_reports(path, selection)
    start, end, origin = own["time"][0], own["time"][-1], (own["lat"][0], own["lon"][0])
    times = start + np.arange(0, end - start + _EXTRA_DURATION, RESAMPLE_INTERVAL)
    step_count = int((end - start) // RESAMPLE_INTERVAL) + 1
    own_rows = resample_track(_build_track(own, origin, settings), times)
    if not np.hypot(*own_rows[:step_count, :2].T).max() <= MAX_RANGE_NM * NM:
        raise InputError(f"{path}: {selection.own} travels over {MAX_RANGE_NM} NM. {_RANGE_HINT}")

    targets: list[_RecordedShip] = []
    for reports in _read_traffic(path, own).partition_by("mmsi", maintain_order=True):
        rows = _resample_with_gaps(_build_track(reports, origin, settings), times)
        min_range = np.fmin.reduce(np.hypot(*(rows - own_rows)[:step_count, :2].T))
        if min_range <= _TARGET_RANGE:
            targets.append(_RecordedShip(reports, rows, min_range))
            targets = sorted(targets, key=lambda target: target.min_range)[:MAX_TARGETS]
    ships = [_RecordedShip(own, own_rows, 0.0), *targets]
    replay = Tracks(times - start, np.stack([ship.rows for ship in ships], 1))

    starts = np.array([ship.rows[~np.isnan(ship.rows[:, 0])][0, :4] for ship in ships])
    defaults = track_files.get_default_lengths(len(ships), settings)
    lengths = [ship.reports["length"].median() or defaults[k] for k, ship in enumerate(ships)]
    straight = make_straight_scenario("", np.c_[starts, lengths], settings.hull)
    straight.particulars[:, 4] = [_has_hampered_status(ship.reports, end) for ship in ships]
    routes = [_build_route(path, own_rows[:step_count], origin, settings), *straight.waypoints[1:]]
    scenario = make_routed_scenario(str(selection.own), straight.particulars.tolist(), routes)
    last_step = max(np.flatnonzero(~np.isnan(replay.rows[..., 0]).all(1))[-1], step_count - 1)
    mmsis = tuple(ship.reports["mmsi"][0] for ship in ships)
    actual = Tracks(replay.times[:step_count], replay.rows[:step_count])
    replay = _extend_tracks(replay, last_step)
    return scenario._replace(origin=origin, replay=replay, mmsis=mmsis), actual


def _extend_tracks(replay: Tracks, last_step: int) -> Tracks:
    """End `replay` at `last_step`, and extrapolate the ships that reported shortly before it."""
    times, rows = replay.times[: last_step + 1], replay.rows[: last_step + 1].copy()
    for step in range(max(last_step - round(MAX_REPORT_GAP / RESAMPLE_INTERVAL), 0), last_step):
        is_missing = np.isnan(rows[step + 1, :, 0])
        history = Tracks(times[: step + 1], rows[: step + 1])
        rows[step + 1, is_missing] = history.extrapolate_rows(times[step + 1])[is_missing]
    return Tracks(times, rows)


def _read_own_reports(path: Path, selection: AisSelection) -> pl.DataFrame:
    start, end = parse_time_range(selection)
    reports = _deduplicate_reports(pl.concat(iter_report_blocks(path, selection.own)))
    if reports.is_empty():
        raise InputError(f"{path} has no position of a ship with the MMSI {selection.own}.")
    own = reports.filter(pl.col("time").is_between(start, end))
    if len(own) < 2 or own["time"][-1] - own["time"][0] < RESAMPLE_INTERVAL:
        raise InputError(
            f"{path}: {selection.own} has too few reports between --start and --end. Its reports "
            f"span {format_time(reports['time'][0])} to {format_time(reports['time'][-1])}."
        )
    if own["time"][-1] - own["time"][0] > MAX_ROUTE_HOURS * 3600:
        raise InputError(f"{path}: {selection.own} spans over {MAX_ROUTE_HOURS} h. {_RANGE_HINT}")
    return own


def _read_traffic(path: Path, own: pl.DataFrame) -> pl.DataFrame:
    """Return the other ships' reports within a padded time range and bounding box of `own`."""
    lat_padding = 3 * _TARGET_RANGE / NM / 60
    relative_lon = (pl.col("lon") - own["lon"][0] + 180) % 360 - 180
    lons, lats = own.select(relative_lon).to_numpy(), own["lat"].to_numpy()
    lon_padding = lat_padding / max(math.cos(math.radians(abs(lats).max())), 0.01)
    start, end = own["time"][0] - MAX_REPORT_GAP, own["time"][-1] + _EXTRA_DURATION
    is_near = (
        (pl.col("mmsi") != own["mmsi"][0])
        & pl.col("time").is_between(start, end)
        & pl.col("lat").is_between(lats.min() - lat_padding, lats.max() + lat_padding)
        & relative_lon.is_between(lons.min() - lon_padding, lons.max() + lon_padding)
    )
    blocks, count = [], 0
    for block in iter_report_blocks(path):
        blocks.append(block.filter(is_near))
        count += len(blocks[-1])
        check_size("The number of reports near the own ship", count, MAX_REPORTS, _RANGE_HINT)
    return _deduplicate_reports(pl.concat(blocks))


def _deduplicate_reports(reports: pl.DataFrame) -> pl.DataFrame:
    """Sort `reports`, and merge those with equal MMSI and time by their first non-null values."""
    ordered = reports.sort(pl.all(), nulls_last=True)
    return ordered.group_by("mmsi", "time", maintain_order=True).agg(pl.all().drop_nulls().first())


def _build_track(reports: pl.DataFrame, origin: LatLon, settings: SeaSettings) -> Tracks:
    """Project one ship's `reports`, and infer their unknown values from the known ones."""
    values = reports.select("time", "lat", "lon", "cog", "sog", "heading").to_numpy()
    project = get_projection(origin)
    positions = np.column_stack(project(values[:, 2], values[:, 1]))
    is_valid = ~_find_outliers(values[:, 0], positions)
    (times, lat, lon, cog, sog, heading), positions = values[is_valid].T, positions[is_valid]
    # Grid north differs from true north.
    ahead = np.column_stack(project(*EARTH.fwd(lon, lat, 0 * lat, 0 * lat + 100)[:2])) - positions
    north = np.arctan2(*ahead.T)
    velocity = np.gradient(positions, times, axis=0) if len(times) > 1 else 0 * positions
    speed = _fill_missing(times, sog * KNOT, np.hypot(*velocity.T))
    course = _fill_missing(times, np.radians(cog) + north, np.arctan2(*velocity.T), is_angle=True)
    rows = np.column_stack([positions, course, speed])
    inferred = track_files.infer_headings(rows, settings)
    leeway = _fill_missing(times, np.radians(heading) + north - inferred, 0 * speed, is_angle=True)
    return Tracks(times, np.column_stack([rows, inferred + leeway]))


def _fill_missing(times: Floats, values: Floats, default: Floats, is_angle: bool = False) -> Floats:
    """Interpolate the NaNs in `values`. Use `default` where no known value is near in time."""
    is_known = ~np.isnan(values)
    if not is_known.any():
        return default
    known_times = times[is_known]
    known = np.unwrap(values[is_known]) if is_angle else values[is_known]
    after = np.searchsorted(known_times, times).clip(0, len(known) - 1)
    gaps = abs(known_times[[after, (after - 1).clip(0)]] - times).min(0)
    return np.where(gaps <= MAX_REPORT_GAP / 2, np.interp(times, known_times, known), default)


def _find_outliers(times: Floats, positions: Floats) -> Bools:
    """Mask the single reports that imply an impossible speed from both of their neighbors."""
    distances = np.hypot(*np.diff(positions, axis=0).T)
    jumps = distances > MAX_SPEED_KN * KNOT * np.diff(times) + 0.1 * NM
    if len(jumps) < 2:
        return np.zeros(len(times), bool)
    outliers: Bools = np.append(not jumps[1], jumps) & np.append(jumps, not jumps[-2])
    return outliers


def _resample_with_gaps(track: Tracks, times: Floats) -> Floats:
    """Resample `track` at `times`, with NaN during long gaps in a moving ship's reports."""
    rows, speeds = resample_track(track, times), track.rows[:, 3]
    after = np.searchsorted(track.times, times).clip(0, len(track.times) - 1)
    before = (np.searchsorted(track.times, times, "right") - 1).clip(0)
    is_moving = np.maximum(speeds[before], speeds[after]) >= MIN_MOVING_SPEED
    rows[(track.times[after] - track.times[before] > MAX_REPORT_GAP) & is_moving] = np.nan
    # A stationary ship reports rarely, so extend its first and last reports outward.
    for end, is_outside in (0, times < track.times[0]), (-1, times > track.times[-1]):
        if speeds[end] < MIN_MOVING_SPEED:
            rows[is_outside & (abs(times - track.times[end]) <= MAX_REPORT_GAP)] = track.rows[end]
    return rows


def _has_hampered_status(reports: pl.DataFrame, end: float) -> bool:
    """Check the most frequent status until `end`. "At anchor" and "moored" are often stale."""
    reports = reports.filter(pl.col("time") <= max(end, reports["time"][0]))
    status = reports["status"].drop_nulls().mode().sort().first()
    return bool(status and is_hampered(str(status), under_way=True))


def _build_route(path: Path, rows: Floats, origin: LatLon, settings: SeaSettings) -> Floats:
    """Return the shortest route by water between the ends of `rows`, omitting their maneuvers."""
    points, speed = rows[[0, -1], :2], rows[0, 3]
    if speed < MIN_OWN_SPEED_KN * KNOT or np.hypot(*np.diff(points, axis=0)[0]) < 0.1 * NM:
        raise InputError(
            f"{path}: the own ship is not under way at the start, or ends within 0.1 NM of it. "
            "Select one passage with --start and --end."
        )
    if settings.land:
        from rlkit.envs.ship.ais.routing import find_water_route
        from rlkit.envs.ship.charts import get_chart_around

        points = find_water_route(get_chart_around(rows[:, :2], settings.land, origin), *points)
    return np.column_stack([points, np.full(len(points), speed)])
