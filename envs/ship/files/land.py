"""Reads land polygons, including their holes, from a GeoJSON file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from rlkit.arrays import Array
from rlkit.envs.ship.files.projection import LatLon, get_projection
from rlkit.envs.ship.settings import NM
from rlkit.errors import InputError
from rlkit.files.text import parse_json, read_text

# West, south, east and north, in meters.
Box = tuple[float, float, float, float]
# Land is loaded this far outside a box, for ships that leave it.
_PADDING = 20 * NM
# Edges are straight in degrees, so longer ones are subdivided before projection.
_MAX_EDGE_DEG = 0.02


@dataclass(frozen=True, eq=False)
class ProjectedLand:
    """A geometry that is hashed by identity, because Shapely's hash reads every point."""

    polygons: shapely.Geometry


def load_land(path: str, origin: LatLon, box: Box) -> ProjectedLand:
    return _project_land(path, _get_file_version(path), origin, box)


def get_land_center(path: str) -> LatLon:
    west, south, east, north = shapely.total_bounds(_read_polygons(path, _get_file_version(path)))
    return (south + north) / 2, (west + east) / 2


def _get_file_version(path: str) -> tuple[int, int]:
    """Return a cache key that changes when the file is edited."""
    try:
        stat = Path(path).stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return stat.st_mtime_ns, stat.st_size


@lru_cache(maxsize=64)
def _project_land(path: str, version: object, origin: LatLon, box: Box) -> ProjectedLand:
    (latitude, longitude), project = origin, get_projection(origin)
    radius = (max(map(abs, box)) + _PADDING) / NM / 60
    half_width = min(radius / math.cos(math.radians(min(abs(latitude) + radius, 89))), 90)
    polygons = _read_polygons(path, version)
    # GeoJSON splits polygons at the antimeridian, so search on both sides of it.
    windows = [
        shapely.box(center - half_width, latitude - radius, center + half_width, latitude + radius)
        for center in (longitude - 360, longitude, longitude + 360)
    ]
    clipped = [shapely.intersection(polygons[shapely.intersects(w, polygons)], w) for w in windows]
    parts = shapely.get_parts(shapely.segmentize(np.concatenate(clipped), _MAX_EDGE_DEG))
    areas = parts[shapely.area(parts) > 0]
    projected = shapely.transform(areas, lambda points: np.column_stack(project(*points.T)))
    return ProjectedLand(shapely.union_all(shapely.make_valid(projected)))


@lru_cache(maxsize=2)
def _read_polygons(path: str, version: object) -> Array:
    polygons = []
    for key, rings in _iter_polygons(parse_json(read_text(Path(path)), path), path, ""):
        try:
            outer, *holes = (np.array(ring, float)[:, :2] for ring in rings)
            polygon = shapely.Polygon(outer, holes)
        except (TypeError, ValueError, IndexError, shapely.GEOSException):
            expected = "rings, each of four or more [longitude, latitude] points"
            raise InputError(f"{path}: {key} should be {expected}.") from None
        if not (abs(outer) <= (360, 90)).all():
            raise InputError(f"{path}: {key} is not in degrees; expected [longitude, latitude].")
        if not polygon.is_valid:
            reason = shapely.is_valid_reason(polygon)
            raise InputError(f"{path}: {key} is an invalid polygon: {reason}.")
        polygons.append(polygon)
    if not polygons:
        raise InputError(f"{path} contains no Polygon or MultiPolygon.")
    return np.array(polygons)


def _iter_polygons(item: Any, path: str, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each polygon's dotted key and its rings. Skip points, such as buoys."""
    item_type = str(item.get("type")).lower() if isinstance(item, dict) else ""
    collections = {"featurecollection": "features", "geometrycollection": "geometries"}
    members = collections.get(item_type, "coordinates")
    if item_type == "feature":
        if item.get("geometry") is not None:
            yield from _iter_polygons(item["geometry"], path, f"{key}geometry.")
    elif item_type == "polygon":
        yield f"{key}coordinates", item.get("coordinates")
    elif item_type in (*collections, "multipolygon") and isinstance(item.get(members), list):
        for index, member in enumerate(item[members]):
            if item_type == "multipolygon":
                yield f"{key}{members}.{index}", member
            else:
                yield from _iter_polygons(member, path, f"{key}{members}.{index}.")
    elif item_type in ("linestring", "multilinestring"):
        raise InputError(
            f"{path}: {key}type = {item['type']}; expected Polygon or MultiPolygon, because a line "
            "does not define which side is land."
        )
    elif item_type not in ("point", "multipoint"):
        raise InputError(f"{path}: {key.rstrip('.') or 'the file'} is not GeoJSON.")
