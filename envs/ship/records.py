"""The record types of the compiled kernels, in meters, seconds and radians.

Each class declares the fields of a NumPy structured dtype, so that mypy checks field accesses.
"""

import math
from collections.abc import Iterator
from functools import cache
from inspect import get_annotations
from typing import Annotated, Protocol, cast

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.ship.settings import KNOT, NM, HelmSettings, SeaSettings, ShipSettings


class Records[Record](Protocol):
    """A one-dimensional structured array."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Record]: ...
    def __getitem__(self, index: int, /) -> Record: ...


# Cached because numba compares equal but distinct dtypes field by field, in every call.
@cache
def _build_record_dtype(*fields: tuple[str, np.dtype[np.void]]) -> np.dtype[np.void]:
    return np.dtype((np.record, np.dtype(list(fields), align=True)))


@cache
def get_dtype(cls: type) -> np.dtype[np.void]:
    """Return the dtype of a record class, a scalar type or an `Annotated[Array, dtype]`."""
    if cls in (float, int, bool) or hasattr(cls, "__metadata__"):
        return cast(np.dtype[np.void], np.dtype(getattr(cls, "__metadata__", [cls])[0]))
    return _build_record_dtype(*((k, get_dtype(v)) for k, v in get_annotations(cls).items()))


def to_record_array(instance: object) -> Array:
    """Pack the attributes of `instance` in an array of one record, which numba unboxes fast."""
    if not hasattr(instance, "__dict__"):
        return np.array([instance])
    fields = {name: to_record_array(value) for name, value in vars(instance).items()}
    dtypes = ((name, np.dtype((each.dtype, each.shape[1:]))) for name, each in fields.items())
    return np.array([tuple(each[0] for each in fields.values())], _build_record_dtype(*dtypes))


class Ship:
    x: float
    y: float
    heading: float
    heading_x: float  # The heading as a unit vector.
    heading_y: float
    course: float  # Through the water. It differs from the heading only in recorded tracks.
    speed: float  # Through the water.
    vx: float  # Over the ground.
    vy: float
    ground_speed: float
    yaw_rate: float
    rudder: float
    odometer: float
    length: float
    beam: float
    agility: float  # The Nomoto gain relative to that of the reference hull.
    cross_track: float  # Positive to starboard of the route.
    distance_to_go: float
    leg_distance_to_go: float
    leg_index: int
    leg_count: int
    route_course: float  # The course and speed that make the leg good in the current.
    route_speed: float
    course_slack: float  # Near a waypoint, the changes that the route itself requires.
    speed_slack: float
    port_room: float  # The distances to land, perpendicular to the route.
    starboard_room: float
    order_side: float  # 1 while avoiding to starboard, -1 to port, and 0 on the route.
    order_turn: float  # From the base course.
    order_speed_fraction: float  # Of the route speed.
    sensor_errors: Annotated[Floats, "4f8"]  # In x, y, vx and vy, in standard deviations.
    hampered: bool
    absent: bool


class Leg:
    x: float
    y: float
    direction_x: float
    direction_y: float
    course: float
    length: float
    speed: float
    length_after: float  # The total length of the following legs.


class Grid:
    """The layout of a grid of distances to land. In open water, `column_count` is 0."""

    x: float  # The southwest corner.
    y: float
    cell_size: float
    column_count: int
    row_count: int
    offset: int  # The index of its first cell in the array that holds all grids' cells.


class EpisodeState:
    time: float
    time_limit: float
    previous_x: float  # The own ship's position before the last step.
    previous_y: float
    detour: float  # The distance traveled and not made good in the last step.
    ship_count: int
    action: int
    turns: Annotated[Floats, "3f8"]  # The planner's order for each action, as last observed.
    speed_fractions: Annotated[Floats, "3f8"]
    margins: Annotated[Floats, "3f8"]
    grid: Grid
    rng_state: Annotated[Array, "(1,)u8"]
    is_route_clear: bool
    is_replay: bool  # Whether the targets' positions are set from tracks before each step.
    is_overtime: bool  # Whether the own ship has passed its last waypoint.
    has_failed: bool


class Rules:
    """The settings in the form that kernels read. The other environment's are its defaults."""

    def __init__(self, settings: ShipSettings, helm: HelmSettings) -> None:
        hull, is_study = settings.hull, settings.rules == "study"
        releases_by_time = settings.release == "time" and not is_study
        drift, set_angle = settings.current_kn * KNOT, math.radians(settings.current_deg)
        self.hull, self.penalties, self.helm_penalties = hull, settings.penalties, helm.penalties
        self.ends_on_failure = helm.ends_on_failure
        self.hull_speed = hull.speed_kn * KNOT
        self.max_rudder = math.radians(hull.max_rudder_deg)
        self.rudder_rate = math.radians(hull.rudder_rate_deg)
        self.look_ahead = hull.look_ahead_nm * NM
        self.max_intercept = math.radians(90 if is_study else settings.max_intercept_deg)
        self.head_on_angle = math.radians(settings.head_on_deg)
        self.overtaking_angle = math.radians(settings.overtaking_deg)
        self.clearance = settings.clearance_nm * NM
        self.safe_distance = settings.safe_distance_nm * NM
        self.bow_crossing_distance = settings.bow_crossing_nm * NM
        self.arrival_distance = settings.arrival_nm * NM
        self.risk_time = settings.risk_minutes * 60
        self.release_time = settings.release_minutes * 60 * releases_by_time
        self.hold_time_scale = settings.patience_minutes * 60
        self.time_limit_factor = settings.time_limit_factor
        self.min_margin = settings.least_margin
        self.min_speed_fraction = settings.slowest_share
        self.current_x = drift * math.sin(set_angle)
        self.current_y = drift * math.cos(set_angle)
        self.position_noise = settings.position_noise_nm * NM
        self.velocity_noise = settings.velocity_noise_kn * KNOT
        self.noise_correlation = math.exp(-settings.decision_seconds / settings.noise_seconds)
        self.step_seconds = settings.decision_seconds
        self.is_study = is_study
        self.is_noisy = settings.is_noisy
        self.has_current = drift > 0
        self.colregs_planner = settings.planner == "bold" and not is_study
        self.mutual_roles = settings.roles == "mutual" and not is_study
        self.targets_give_way = settings.targets_give_way


def build_rules(settings: SeaSettings, for_scoring: bool = False) -> Array:
    """Return an array of one `Rules`. `for_scoring` resets the fields that `ShipSettings` adds."""
    helm = settings if isinstance(settings, HelmSettings) else HelmSettings()
    if for_scoring or not isinstance(settings, ShipSettings):
        shared = {name: getattr(settings, name) for name in SeaSettings.model_fields}
        settings = ShipSettings().model_copy(update=shared)
    return to_record_array(Rules(settings, helm))
