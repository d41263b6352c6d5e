"""Projects latitudes and longitudes to meters east and north of an origin."""

from functools import lru_cache

import pyproj

LatLon = tuple[float, float]
EARTH = pyproj.Geod(ellps="WGS84")
# The projection's scale error is 0.4% at this range.
MAX_RANGE_NM = 500


@lru_cache(maxsize=64)
def get_projection(origin: LatLon) -> pyproj.Proj:
    """Return the projection about `origin`. Its arguments are longitudes, then latitudes."""
    return pyproj.Proj(proj="aeqd", lat_0=origin[0], lon_0=origin[1], ellps="WGS84")
