"""Reads DNV's maritime-schema 0.2: a traffic situation in latitude and longitude."""

import json
import math
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic
import pyproj
from pydantic import Field

from rlkit.arrays import Floats
from rlkit.envs.ship.files.projection import EARTH, MAX_RANGE_NM, get_projection
from rlkit.envs.ship.files.statuses import STATUS_HINT, is_hampered
from rlkit.envs.ship.scenario import (
    DEFAULT_ROUTE_LENGTH,
    MAX_LENGTH,
    MAX_ROUTE_HOURS,
    MAX_SPEED_KN,
    MIN_OWN_SPEED_KN,
    Scenario,
    make_routed_scenario,
)
from rlkit.envs.ship.settings import KNOT, MAX_TARGETS, MIN_MOVING_SPEED, NM, Hull
from rlkit.errors import InputError, find_closest_match
from rlkit.files.text import parse_json, read_text
from rlkit.settings import Settings

MAX_WAYPOINTS = 1000
_MAX_HEADING_OFF_ROUTE = math.radians(30)
Knots = Annotated[float, Field(ge=0, le=MAX_SPEED_KN)]
Degrees = Annotated[float, Field(ge=-360, le=360)]
Meters = Annotated[float, Field(gt=0, le=MAX_LENGTH)]


class _SchemaModel(Settings):
    """A model that ignores unknown keys, letter case and underscores."""

    model_config = pydantic.ConfigDict(extra="ignore")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        names = {name.lower(): name for name in cls.model_fields}
        return {names.get(_to_plain_key(k), k): v for k, v in values.items() if v is not None}


def _to_plain_key(key: str) -> str:
    return key.lower().replace("_", "")


class _Position(_SchemaModel):
    lat: float = Field(ge=-90, le=90)
    lon: float = Field(ge=-180, le=180)


class _Value(_SchemaModel):
    value: Knots | None = None


class _Data(_SchemaModel):
    sog: _Value | Knots = _Value()


class _Leg(_SchemaModel):
    sog: Knots | None = None
    data: _Data = _Data()

    @property
    def knots(self) -> float | None:
        override = self.data.sog.value if isinstance(self.data.sog, _Value) else self.data.sog
        return self.sog if override is None else override


class _Waypoint(_SchemaModel):
    position: _Position
    leg: _Leg = _Leg()


class _Initial(_SchemaModel):
    position: _Position | None = None
    sog: Knots | None = None
    cog: Degrees | None = None
    heading: Degrees | None = None
    navStatus: str | int = ""


class _Dimensions(_SchemaModel):
    length: Meters | None = None
    width: Meters | None = None
    a: float = Field(0, ge=0, le=MAX_LENGTH)
    b: float = Field(0, ge=0, le=MAX_LENGTH)


class _Static(_SchemaModel):
    dimensions: _Dimensions = _Dimensions()
    initDelay: float = 0


class _Ship(_SchemaModel):
    initial: _Initial = _Initial()
    waypoints: list[_Waypoint] = Field([], max_length=MAX_WAYPOINTS)
    static: _Static = _Static()


class _Situation(_SchemaModel):
    ownShip: _Ship
    targetShips: list[_Ship] = Field([], max_length=MAX_TARGETS)


def read_situation(path: Path, hull: Hull, target_hull: Hull) -> Scenario:
    """Read `path`, and project its positions about the own ship's initial position."""
    content = parse_json(read_text(path), path)
    try:
        situation = _validate_situation(content)
        longitude, latitude = _get_positions(situation.ownShip, "ownShip")[0]
        project = get_projection(origin := (latitude, longitude))
        ships = [_convert_ship(situation.ownShip, "ownShip", project, hull)]
        for index, target in enumerate(situation.targetShips):
            ships.append(_convert_ship(target, f"targetShips.{index}", project, target_hull))
        particulars, routes = zip(*ships, strict=True)
        _check_own_route(particulars[0][0], routes[0])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return make_routed_scenario(path.stem, particulars, routes)._replace(origin=origin)


def _validate_situation(content: dict[str, object]) -> _Situation:
    keys = set(map(_to_plain_key, content if isinstance(content, dict) else ())) - {"ownship"}
    # Unknown keys are ignored, so a misspelled key would silently drop all targets.
    if "targetships" not in keys and (key := find_closest_match("targetShips", keys)):
        raise InputError(f"unknown key '{key}'. If it lists the targets, name it 'targetShips'.")
    try:
        return _Situation.validate_config(content)
    except InputError:
        if '"latitude"' not in json.dumps(content).lower():
            raise
        raise InputError(
            "positions have the keys 'latitude' and 'longitude', as in maritime-schema 0.1; "
            "expected schema version 0.2, with 'lat' and 'lon'."
        ) from None


def _get_positions(ship: _Ship, key: str) -> list[tuple[float, float]]:
    """Return (longitude, latitude) pairs. `initial.position` replaces the first waypoint."""
    start = [ship.initial.position] if ship.initial.position else []
    positions = start + [waypoint.position for waypoint in ship.waypoints[len(start) :]]
    if not positions:
        raise InputError(f"{key} has no position; expected waypoints or initial.position.")
    return [(position.lon, position.lat) for position in positions]


def _get_speeds(ship: _Ship, key: str, position_count: int) -> list[float]:
    """Return the initial speed, and then each leg's. A waypoint's `leg` is the one ending there."""
    first, *legs = [waypoint.leg.knots for waypoint in ship.waypoints] or [None]
    known = [knots for knots in (ship.initial.sog, first, *legs) if knots is not None]
    if not known and is_hampered(str(ship.initial.navStatus)) and position_count == 1:
        known = [0.0]
    if not known:
        raise InputError(f"{key} has no speed; expected waypoints[].leg.sog or initial.sog.")
    speeds, latest = [known[0]], known[0] if first is None else first
    for knots in [*legs, None][: position_count - 1]:
        speeds.append(latest := latest if knots is None else knots)
    return [knots * KNOT for knots in speeds]


def _convert_ship(
    ship: _Ship, key: str, project: pyproj.Proj, hull: Hull
) -> tuple[list[float], Floats]:
    """Return the ship's row of `Scenario.particulars`, and its waypoints."""
    if delay := ship.static.initDelay:
        raise InputError(f"{key}.static.initDelay = {delay:g} is not supported; expected 0.")
    positions = _get_positions(ship, key)
    bearing = ship.initial.heading if ship.initial.cog is None else ship.initial.cog
    # Grid north differs from true north, so project the bearing as a point ahead.
    ahead = EARTH.fwd(*positions[0], bearing or 0, DEFAULT_ROUTE_LENGTH)[:2]
    speeds = _get_speeds(ship, key, len(positions))
    if len(set(positions)) == 1:
        if bearing is None and speeds[-1] >= MIN_MOVING_SPEED:
            raise InputError(f"{key} has no course; expected a second waypoint or initial.heading.")
        positions, speeds = [positions[0], ahead], [speeds[0], speeds[-1]]
    route = np.column_stack([*project(*np.array(positions).T), speeds])
    if not np.hypot(route[:, 0], route[:, 1]).max() <= MAX_RANGE_NM * NM:
        raise InputError(
            f"{key} has a position over {MAX_RANGE_NM} NM from the own ship's start. "
            "Check that lat and lon are not swapped."
        )
    route = route[np.append(True, np.diff(route[:, :2], axis=0).any(1))]

    direction = np.array(route[1, :2] if bearing is None else project(*ahead)) - route[0, :2]
    dimensions, status = ship.static.dimensions, ship.initial.navStatus
    length = dimensions.length or dimensions.a + dimensions.b or hull.length
    beam = dimensions.width or length * hull.beam / hull.length
    if (hampered := is_hampered(str(status))) is None:
        raise InputError(f"{key}.initial.navStatus = {status!r} is unknown. {STATUS_HINT}.")
    return [math.atan2(*direction), route[0, 2], length, beam, hampered], route


def _check_own_route(heading: float, route: Floats) -> None:
    course, speeds = math.atan2(*(route[1, :2] - route[0, :2])), route[1:, 2]
    if (error := abs(math.remainder(heading - course, math.tau))) > _MAX_HEADING_OFF_ROUTE:
        raise InputError(
            f"ownShip's initial heading or cog ({math.degrees(heading) % 360:.0f}) is "
            f"{math.degrees(error):.0f} degrees off the course of the first leg "
            f"({math.degrees(course) % 360:.0f}); expected at most 30. Correct or remove it."
        )
    if speeds.min() < MIN_OWN_SPEED_KN * KNOT:
        expected = f"expected at least {MIN_OWN_SPEED_KN} knots"
        raise InputError(f"ownShip has a leg with sog = {speeds.min() / KNOT:g}; {expected}.")
    hours = (np.hypot(*np.diff(route[:, :2], axis=0).T) / speeds).sum() / 3600
    if hours > MAX_ROUTE_HOURS:
        raise InputError(f"ownShip's route takes {hours:.1f} h; the limit is {MAX_ROUTE_HOURS} h.")
