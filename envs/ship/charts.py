"""Land in a scenario's coordinates: polygons for grounding checks, and a grid for steering."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Array, Bools, Floats
from rlkit.envs.ship.records import Grid, get_dtype
from rlkit.envs.ship.scenario import Scenario
from rlkit.envs.ship.scenario_placement import PORT_BANK, STARBOARD_BANK
from rlkit.envs.ship.settings import NM, SeaSettings
from rlkit.errors import InputError, require_extra

with require_extra("waters", "Land"):
    import shapely

    from rlkit.envs.ship.files.land import Box, ProjectedLand, get_land_center, load_land

_MAX_CELL_COUNT, _MIN_CELL_SIZE = 1_000_000, 5.0
# A chart's padding around the route. Its bounds are rounded so that similar scenarios share it.
_PADDING, _BOUNDS_STEP = 4 * NM, 2 * NM
# The bounds of the chart on which random scenarios are placed.
_RANDOM_BOX = -30 * NM, -30 * NM, 30 * NM, 30 * NM
_MAX_POOL_SIZE = 32


class DistanceField(NamedTuple):
    grids: Array  # An array of one `Grid`.
    cells: Floats


class Chart:
    def __init__(self, land: shapely.Geometry, box: Box) -> None:
        self.land, self.box = land, box
        shapely.prepare(land)

    def intersects_track(self, points: Floats) -> bool:
        return bool(shapely.intersects(self.land, shapely.linestrings(points)))

    def clip_outlines(self, box: Floats) -> list[list[Floats]]:
        """Return each polygon's rings within `box`. Holes have the opposite orientation."""
        parts = shapely.get_parts(shapely.normalize(shapely.clip_by_rect(self.land, *box)))
        return [list(map(shapely.get_coordinates, shapely.get_rings(p))) for p in parts if p.area]

    @cached_property
    def distance_field(self) -> DistanceField:
        from scipy.ndimage import distance_transform_edt

        west, south, east, north = self.box
        size = max(math.sqrt((east - west) * (north - south) / _MAX_CELL_COUNT), _MIN_CELL_SIZE)
        shape = len(np.arange(south, north, size)), len(np.arange(west, east, size))
        land = _rasterize_land(shapely.clip_by_rect(self.land, *self.box), west, south, size, shape)
        distances = distance_transform_edt(~land) if land.any() else np.full(shape, _MAX_CELL_COUNT)
        # These are between cell centers, so subtract half a diagonal for each of the two cells.
        cells = (np.maximum(distances - math.sqrt(2), 0) * size).astype(np.float32).ravel()
        grids = np.array([(west, south, size, shape[1], shape[0], 0)], get_dtype(Grid))
        return DistanceField(grids, cells)


def _rasterize_land(
    land: shapely.Geometry, west: float, south: float, cell_size: float, shape: tuple[int, int]
) -> Bools:
    """Return a mask of the cells that contain any land, including features thinner than a cell."""
    from scipy.ndimage import label

    is_coast = np.zeros(shape, bool)
    points = shapely.get_coordinates(shapely.segmentize(land, cell_size / 2))
    columns, rows = ((points - (west, south)) // cell_size).astype(int).T
    is_coast[rows.clip(0, shape[0] - 1), columns.clip(0, shape[1] - 1)] = True
    # The coast separates the other cells into regions that are all land or all water.
    regions = label(~is_coast)[0]
    labels, first_indices = np.unique(regions, return_index=True)
    rows, columns = np.unravel_index(first_indices, shape)
    is_land = np.zeros(labels.max() + 1, bool)
    shapely.prepare(land)
    centers = west + (columns + 0.5) * cell_size, south + (rows + 0.5) * cell_size
    is_land[labels] = shapely.contains_xy(land, *centers)
    mask: Bools = is_coast | is_land[regions]
    return mask


class ChartPool:
    """The chart of each environment, with the cells of all charts concatenated for the kernels."""

    def __init__(self) -> None:
        self.charts: dict[int, Chart] = {}
        self.cells: Floats = np.zeros(0, np.float32)
        self._grids: dict[Chart, Array] = {}

    def assign_chart(self, env_index: int, chart: Chart, grids: Array) -> None:
        """Set the chart of `env_index`, and update `grids`, which has a row per environment."""
        self.charts[env_index] = chart
        if chart not in self._grids:
            # Evict unused charts from a full pool, to bound the memory for many scenario files.
            retained = self._grids if len(self._grids) < _MAX_POOL_SIZE else ()
            charts = dict.fromkeys([*self.charts.values(), *retained])
            self._grids, offset = {each: each.distance_field.grids.copy() for each in charts}, 0
            for each, grid in self._grids.items():
                grid["offset"], offset = offset, offset + len(each.distance_field.cells)
            self.cells = np.concatenate([each.distance_field.cells for each in charts])
            for index, each in self.charts.items():
                grids[index] = self._grids[each][0]
        grids[env_index] = self._grids[chart][0]


def get_chart(scenario: Scenario, settings: SeaSettings) -> Chart:
    if settings.channel_nm:
        if scenario.own_route[:, 0].any():
            raise InputError(
                f"{scenario.name}: env.channel_nm requires an own route due north at east_nm = 0. "
                "For other routes, set env.land."
            )
        half_length = 40 * NM * math.ceil(abs(scenario.own_route[:, 1]).max() / 30 / NM)
        return _build_channel_chart(settings.channel_nm * NM, half_length)
    assert settings.land
    if scenario.is_random:
        origin = settings.origin or get_land_center(settings.land)
        return _build_chart(load_land(settings.land, origin, _RANDOM_BOX), _RANDOM_BOX)
    if not (known_origin := scenario.origin or settings.origin):
        raise InputError(
            f"{scenario.name} is in nautical miles, but env.land is in degrees. Set env.origin to "
            "the [latitude, longitude] of its (0, 0)."
        )
    return get_chart_around(scenario.own_route, settings.land, known_origin)


def get_chart_around(points: Floats, land_path: str, origin: tuple[float, float]) -> Chart:
    low = np.floor((points.min(0) - _PADDING) / _BOUNDS_STEP) * _BOUNDS_STEP
    high = np.ceil((points.max(0) + _PADDING) / _BOUNDS_STEP) * _BOUNDS_STEP
    box = low[0], low[1], high[0], high[1]
    return _build_chart(load_land(land_path, origin, box), box)


@lru_cache(maxsize=64)
def _build_chart(land: ProjectedLand, box: Box) -> Chart:
    return Chart(land.polygons, box)


@lru_cache(maxsize=8)
def _build_channel_chart(width: float, half_length: float) -> Chart:
    port, starboard = PORT_BANK * width, STARBOARD_BANK * width
    depth, end = 100 * NM, 2 * half_length
    banks = shapely.box([port - depth, starboard], -end, [port, starboard + depth], end)
    box = port - 0.2 * NM, -half_length, starboard + 0.2 * NM, half_length
    return Chart(shapely.multipolygons(banks), box)
