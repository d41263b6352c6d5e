"""Generates synthetic AIS reports and land, for the tests, the manual's example and timings."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj

from rlkit.arrays import Floats

Ring = list[list[float]]
ORIGIN, NOON = (56.0, 11.0), pd.Timestamp("2024-03-01 12:00")
OWN, FERRY, ONCOMING, ANCHORED = 219000001, 219000002, 219000003, 219000004
_PROJECTION = pyproj.Proj(proj="aeqd", lat_0=ORIGIN[0], lon_0=ORIGIN[1], ellps="WGS84")
_STATUS_NAMES = {0: "Under way using engine", 1: "At anchor", 7: "Engaged in fishing"}


def to_lon_lat(east_nm: Floats, north_nm: Floats) -> tuple[Floats, Floats]:
    return _PROJECTION(east_nm * 1852, north_nm * 1852, inverse=True)


def simulate_reports(
    mmsi: int,
    start: tuple[float, float],
    legs: Sequence[tuple[int, float, float]],
    length: float,
    status: int = 0,
    interval: int = 10,
) -> pd.DataFrame:
    """Return a ship's reports. Each leg is (minutes, course, knots). Turns are 30 degrees/min."""
    orders = np.repeat(np.array(legs, float)[:, 1:], [60 * leg[0] for leg in legs], axis=0)
    course, knots, current = np.empty(len(orders)), orders[:, 1], orders[0, 0]
    for second, ordered_course in enumerate(orders[:, 0]):
        course[second] = current = current + np.clip(ordered_course - current, -0.5, 0.5)
    steps = knots / 3600 * np.array([np.sin(np.radians(course)), np.cos(np.radians(course))])
    lon, lat = to_lon_lat(*(steps.cumsum(1) - steps + np.array(start)[:, None]))
    table = {"mmsi": mmsi, "time": NOON + pd.to_timedelta(np.arange(len(course)), "s")}
    table |= {"lat": lat.round(6), "lon": lon.round(6), "sog": knots, "cog": course.round(1) % 360}
    table |= {"heading": course.round() % 360, "length": length, "status": status}
    return pd.DataFrame(table)[::interval]


def make_example_reports() -> pd.DataFrame:
    """Simulate a 9 degree turn for a ferry crossing from starboard, then a head-on encounter."""
    own_legs = [(8, 0, 12), (13, 9, 12), (6, 0, 12), (13, -9, 12), (11, 0, 12)]
    ships = [
        simulate_reports(OWN, (0, 0), own_legs, 110),
        simulate_reports(FERRY, (4, 4), [(51, 270, 12)], 90, interval=6),
        simulate_reports(ONCOMING, (-0.7, 14), [(51, 180, 10)], 140, interval=12),
        simulate_reports(ANCHORED, (-2, 7), [(51, 0, 0)], 80, status=1, interval=180),
    ]
    return pd.concat(ships)


def to_layout(reports: pd.DataFrame, layout: str) -> pd.DataFrame:
    """Convert `reports` to the columns of "marinecadastre", "danish", "plain" or "seconds"."""
    r = reports.reset_index(drop=True)
    if layout == "marinecadastre":
        columns = {"MMSI": r.mmsi, "BaseDateTime": r.time.dt.strftime("%Y-%m-%dT%H:%M:%S")}
        columns |= {"LAT": r.lat, "LON": r.lon, "SOG": r.sog, "COG": r.cog, "Heading": r.heading}
        columns |= {"VesselName": 'A "NAME", LTD', "IMO": "IMO0000000", "CallSign": "XXXX"}
        columns |= {"VesselType": 70, "Status": r.status, "Length": r.length, "Width": 16}
        return pd.DataFrame(columns | {"Draft": 5.0, "Cargo": 70, "TransceiverClass": "A"})
    if layout == "danish":
        columns = {"# Timestamp": r.time.dt.strftime("%d/%m/%Y %H:%M:%S")}
        columns |= {"Type of mobile": np.where(r.mmsi < 10**7, "Base Station", "Class A")}
        columns |= {"MMSI": r.mmsi, "Latitude": r.lat, "Longitude": r.lon}
        columns |= {"Navigational status": r.status.map(_STATUS_NAMES), "ROT": 0.0, "SOG": r.sog}
        columns |= {"COG": r.cog, "Heading": r.heading, "IMO": "Unknown", "Name": "A NAME"}
        return pd.DataFrame(columns | {"Width": 16, "Length": r.length, "Data source type": "AIS"})
    times = r.time.astype("datetime64[s]").astype(int) if layout == "seconds" else r.time
    return r[["mmsi", "lat", "lon", "sog", "cog"]].assign(timestamp=times)


def make_ring(*points: Sequence[float]) -> Ring:
    """Return a closed GeoJSON ring from (east, north) `points` in nautical miles."""
    return np.column_stack(to_lon_lat(*np.array([*points, points[0]]).T)).tolist()


def make_island(east: float, north: float, radius: float, point_count: int = 200) -> Ring:
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    radii = radius * (1 + 0.15 * np.sin(3 * angles) + 0.05 * np.sin(11 * angles))
    return make_ring(*np.c_[east + radii * np.cos(angles), north + radii * np.sin(angles)])


def write_land(path: Path, *polygons: list[Ring]) -> Path:
    shapes = [{"type": "Polygon", "coordinates": rings} for rings in polygons]
    features = [{"type": "Feature", "properties": {}, "geometry": shape} for shape in shapes]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_example(directory: Path) -> None:
    to_layout(make_example_reports(), "danish").to_csv(directory / "day.csv", index=False)
    write_land(directory / "land.geojson", [make_island(4.2, 8, 2.4)], [make_island(-4, 0.5, 2.5)])


if __name__ == "__main__":
    write_example(Path())
