"""Lists the closest encounters in an AIS file between ships that are both under way."""

import math
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from rlkit.arrays import Array, Floats
from rlkit.envs.ship.ais.encounters import MAX_REPORT_GAP
from rlkit.envs.ship.ais.reports import format_time, iter_report_blocks, parse_time_range, pl
from rlkit.envs.ship.scenario import MAX_SPEED_KN, AisSelection
from rlkit.envs.ship.settings import KNOT, NM
from rlkit.errors import check_size

MAX_ENCOUNTERS = 20
MAX_SHIP_MINUTES = 20_000_000
_MINUTE = 60.0
# Slower ships are berthing or drifting, and pairs with a lower relative speed are in convoy.
_MIN_SPEED, _MIN_RELATIVE_SPEED = 2 * KNOT, 1 * KNOT
_MAX_DISTANCE = 1 * NM
# An encounter's `start` and `end` are this many seconds from its CPA.
_HALF_DURATION = 1200
_EARTH_RADIUS = 6_371_000.0
_BATCH_SIZE = 1_000_000


class _Cpa(NamedTuple):
    distance: float
    time: float
    lat: float
    lon: float


class _Samples(NamedTuple):
    """Ship states at whole minutes, in Earth-centered coordinates."""

    mmsis: Array
    minutes: Array
    positions: Floats
    velocities: Floats


def list_closest_encounters(path: Path, selection: AisSelection) -> list[dict[str, object]]:
    """Return the MMSIs, distance, time and position of the CPA of the closest pairs."""
    mmsis, times, lat, lon = (each.to_numpy() for each in _read_minute_reports(path, selection))
    closest: dict[tuple[int, int], _Cpa] = {}
    segments = np.flatnonzero((np.diff(mmsis) == 0) & (np.diff(times) <= MAX_REPORT_GAP))
    segments = segments[np.argsort(times[segments], kind="stable")]
    starts = times[segments]
    # Process windows of whole minutes, each with the segments that overlap it.
    edges = np.append(starts[:: _BATCH_SIZE // 10], starts[-1:] + 2 * MAX_REPORT_GAP) // _MINUTE
    for first, last in pairwise(np.unique(edges)):
        window = np.searchsorted(starts, [first * _MINUTE - MAX_REPORT_GAP, last * _MINUTE])
        ends = segments[slice(*window)] + np.array([[0], [1]])
        positions = _to_cartesian(lat[ends], lon[ends])
        samples = _sample_minutes(mmsis[ends[0]], times[ends], positions, first, last)
        _update_closest(closest, samples)
    return [
        {
            "mmsi": mmsi,
            "other_mmsi": other_mmsi,
            "min_distance_nm": cpa.distance / NM,
            "time": format_time(cpa.time),
            "lat": round(cpa.lat, 4),
            "lon": round(cpa.lon, 4),
            "start": format_time(cpa.time - _HALF_DURATION),
            "end": format_time(cpa.time + _HALF_DURATION),
        }
        for cpa, (mmsi, other_mmsi) in sorted((cpa, pair) for pair, cpa in closest.items())
    ]


def _read_minute_reports(path: Path, selection: AisSelection) -> pl.DataFrame:
    """Return each moving ship's first report of each minute, sorted by MMSI and time."""
    is_moving = pl.col("sog").fill_null(math.inf) > 0.5
    is_selected = pl.col("time").is_between(*parse_time_range(selection)) & is_moving
    columns = pl.col("mmsi").cast(pl.Int32), "time", "lat", "lon"
    blocks, count, merged_count = [], 0, 0
    for block in iter_report_blocks(path):
        blocks.append(_downsample_reports([block.filter(is_selected).select(columns)]))
        count += len(blocks[-1])
        # In an unsorted file, many blocks contain a report for the same ship and minute.
        if count > min(2 * merged_count, merged_count + MAX_SHIP_MINUTES // 4) + _BATCH_SIZE:
            blocks = [_downsample_reports(blocks)]
            count = merged_count = len(blocks[0])
            check_size("The ship-minute count", count, MAX_SHIP_MINUTES, "Set --start and --end.")
    return _downsample_reports(blocks)


def _downsample_reports(blocks: list[pl.DataFrame]) -> pl.DataFrame:
    reports = pl.concat(blocks).sort("mmsi", "time", "lat", "lon")
    minute = pl.col("time") // _MINUTE
    blocks.clear()  # Frees their memory before filtering.
    return reports.filter(((pl.col("mmsi").diff() != 0) | (minute.diff() != 0)).fill_null(True))


def _to_cartesian(lat: Floats, lon: Floats) -> Floats:
    """Return Earth-centered coordinates, which are continuous at the antimeridian and poles."""
    lat, lon = np.radians(lat), np.radians(lon)
    radius = np.cos(lat)
    unit_vectors: Floats = np.stack([radius * np.cos(lon), radius * np.sin(lon), np.sin(lat)], -1)
    return _EARTH_RADIUS * unit_vectors


def _sample_minutes(
    mmsis: Array, times: Floats, positions: Floats, first: float, last: float
) -> _Samples:
    """Sample the segments with a plausible speed at the minutes from `first` to `last`.

    The first axis of `times` and `positions` is a segment's start and end.
    """
    velocities = (positions[1] - positions[0]) / (times[1] - times[0])[:, None]
    speeds = np.linalg.norm(velocities, axis=1)
    low, high = np.ceil(times / _MINUTE).clip(first, last).astype(np.int64)
    counts = (high - low) * (speeds >= _MIN_SPEED) * (speeds <= MAX_SPEED_KN * KNOT)
    index = np.repeat(np.arange(len(mmsis)), counts)
    minutes = low[index] + np.arange(len(index)) - np.repeat(counts.cumsum() - counts, counts)
    displacements = velocities[index] * (minutes * _MINUTE - times[0, index])[:, None]
    return _Samples(mmsis[index], minutes, positions[0, index] + displacements, velocities[index])


def _update_closest(closest: dict[tuple[int, int], _Cpa], samples: _Samples) -> None:
    mmsis, minutes, positions, velocities = samples
    order = np.argsort(minutes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(minutes[order])) + 1) if len(order) else ():
        # Once the list is full, only closer pairs matter. The radius adds 30 s of closing.
        limit = max(closest.values()).distance if len(closest) >= MAX_ENCOUNTERS else _MAX_DISTANCE
        radius = limit + _MINUTE * min(np.linalg.norm(velocities[rows], axis=1).max(), 30 * KNOT)
        first, second = rows[KDTree(positions[rows]).query_pairs(radius, output_type="ndarray")].T
        offsets = positions[second] - positions[first]
        relative = velocities[second] - velocities[first]
        speeds_squared = (relative**2).sum(1)
        tcpas = (-(offsets * relative).sum(1) / speeds_squared.clip(1e-9)).clip(-30, 30)
        distances = np.linalg.norm(offsets + relative * tcpas[:, None], axis=1)
        near = np.flatnonzero((distances <= limit) & (speeds_squared >= _MIN_RELATIVE_SPEED**2))
        for k in near[np.argsort(distances[near])[:MAX_ENCOUNTERS]]:
            x, y, z = (positions[first[k]] + positions[second[k]]) / 2
            lat, lon = math.degrees(math.atan2(z, math.hypot(x, y))), math.degrees(math.atan2(y, x))
            cpa = _Cpa(float(distances[k]), float(minutes[first[k]] * _MINUTE + tcpas[k]), lat, lon)
            pair = min(ids := (int(mmsis[first[k]]), int(mmsis[second[k]]))), max(ids)
            closest[pair] = min(closest.get(pair, cpa), cpa)
        for pair in sorted(closest, key=closest.__getitem__)[MAX_ENCOUNTERS:]:
            del closest[pair]
