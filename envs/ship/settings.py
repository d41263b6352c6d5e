"""Settings of the ship environments. A name without a unit suffix is in meters or seconds."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from rlkit.errors import format_suggestion
from rlkit.settings import FilePath, Settings

NM = 1852.0
KNOT = NM / 3600
MAX_TARGETS = 200
OBSERVATION_LIMIT = 10.0
# A ship with a lower speed over ground is stationary.
MIN_MOVING_SPEED = 0.5 * KNOT
BUILTIN_STARTS = "random", "imazu", "imazu-exact", "mixed"
# For each hull field whose default is scaled, the field that it is proportional to.
_SCALED_BY = dict.fromkeys(("beam", "blocking_fore", "blocking_aft", "blocking_abeam"), "length")
_SCALED_BY["yaw_damping"] = "nomoto_lag"


class Hull(Settings):
    """Parameters of the reference ship. Other ships are scaled from it by length and speed."""

    length: float = Field(106.0, gt=0)
    beam: float = Field(16.0, gt=0)
    speed_kn: float = Field(12.0, gt=0)
    nomoto_gain: float = Field(0.05, gt=0)
    nomoto_lag: float = Field(50.0, gt=0)
    max_rudder_deg: float = Field(35.0, gt=0)
    rudder_rate_deg: float = Field(5.0, gt=0)
    rudder_lag: float = Field(2.5, ge=1)
    speed_lag: float = Field(60.0, ge=1)
    heading_gain: float = Field(2.5, gt=0)
    yaw_damping: float = Field(80.0, ge=0)
    look_ahead_nm: float = Field(1.0, gt=0)
    blocking_fore: float = Field(594.0, gt=0)
    blocking_aft: float = Field(350.0, gt=0)
    blocking_abeam: float = Field(357.0, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _scale_defaults(cls, values: object) -> object:
        """Scale the default beam and areas with `length`, and `yaw_damping` with `nomoto_lag`."""
        if not isinstance(values, Mapping):
            return values
        # An invalid source value is reported by the validation of its own field.
        return {
            name: cls._scale_default(name, value)
            for name, source in _SCALED_BY.items()
            if isinstance(value := values.get(source), int | float) and 0 < value < math.inf
        } | dict(values)

    @classmethod
    def _scale_default(cls, name: str, source_value: float) -> float:
        fields = cls.model_fields
        return float(fields[name].default * source_value / fields[_SCALED_BY[name]].default)

    @model_serializer(mode="wrap")
    def _omit_scaled_defaults(self, dump: Callable[[Self], dict[str, float]]) -> dict[str, float]:
        """Omit scaled defaults, so that they are rescaled if a saved `length` is overridden."""
        defaults = {k: self._scale_default(k, getattr(self, v)) for k, v in _SCALED_BY.items()}
        return {name: value for name, value in dump(self).items() if defaults.get(name) != value}

    @property
    def is_custom(self) -> bool:
        particulars = "length", "beam", "speed_kn", "nomoto_gain", "nomoto_lag"
        return any(getattr(self, name) != Hull.model_fields[name].default for name in particulars)

    @model_validator(mode="after")
    def _validate_blocking_area(self) -> Self:
        minimums = {"blocking_fore": "length", "blocking_aft": "length", "blocking_abeam": "beam"}
        for name, source in minimums.items():
            if (extent := getattr(self, name)) < (minimum := getattr(self, source)):
                raise ValueError(f"{name} = {extent:g}; expected at least {source} = {minimum:g}")
        return self


class Penalties(Settings):
    """Penalty weights, all subtracted from the reward. `rules="study"` uses the first four."""

    route: float = Field(1.0, ge=0)
    rule_breach: float = Field(4.0, ge=0)
    stage_c: float = Field(16.0, ge=0)
    stage_d: float = Field(64.0, ge=0)
    violation: float = Field(32.0, ge=0)
    too_close: float = Field(16.0, ge=0)
    risk: float = Field(16.0, ge=0)
    needless: float = Field(6.0, ge=0)
    change: float = Field(0.5, ge=0)
    detour: float = Field(350.0, ge=0)
    missed_end: float = Field(100.0, ge=0)
    grounded: float = Field(1000.0, ge=0)


class SeaSettings(Settings):
    """Settings of both environments: ships, land, current, scenario sampling and scoring."""

    targets_give_way: bool = False

    # One of `BUILTIN_STARTS`, or scenario files.
    starts: str | tuple[str, ...] = "random"
    min_targets: int = Field(1, ge=1, le=MAX_TARGETS)
    max_targets: int = Field(1, ge=1, le=MAX_TARGETS)
    start_range_nm: tuple[float, float] = (2.0, 14.0)
    speeds_kn: tuple[float, float] = (6.0, 20.0)
    lengths: tuple[float, float] = (50.0, 200.0)
    minutes_to_meet: tuple[float, float] = (12.0, 35.0)
    minutes_after: tuple[float, float] = (15.0, 30.0)
    max_miss_nm: float = Field(0.3, ge=0)
    imazu_spread_deg: float = Field(20.0, ge=0, le=180)

    decision_seconds: int = Field(10, ge=1, le=10)
    time_limit_factor: float = Field(1.5, ge=1, le=5)
    head_on_deg: float = Field(6.0, ge=0, le=90)
    overtaking_deg: float = Field(112.5, ge=90, le=180)
    clearance_nm: float = Field(0.65, gt=0)
    risk_minutes: float = Field(20.0, gt=0)
    # A stand-on ship may act once the TCPA is below this value, even before stage b.
    release_minutes: float = Field(8.0, ge=0)
    safe_distance_nm: float = Field(0.5, gt=0)
    bow_crossing_nm: float = Field(1.0, ge=0)
    arrival_nm: float = Field(0.5, gt=0)

    # The maximum angle at which a ship rejoins its route. `rules="study"` has no limit.
    max_intercept_deg: float = Field(40.0, gt=0, le=90)

    hull: Hull = Hull()
    # With "auto", a hull that differs from the default is the own ship.
    own_ship: Literal["auto", "hull", "drawn"] = "auto"

    # A GeoJSON file, or the width of a straight channel along the own ship's route.
    land: FilePath | None = None
    channel_nm: float | None = Field(None, ge=0.2, le=20)
    # The latitude and longitude of (0, 0), for encounters and tracks that are given in miles.
    origin: tuple[float, float] | None = None
    # The current, and the bearing toward which it sets.
    current_kn: float = Field(0.0, ge=0, le=10)
    current_deg: float = Field(0.0, ge=-360, le=360)
    # Standard deviations of the sensor noise in each target's position and velocity, per axis.
    position_noise_nm: float = Field(0.0, ge=0, le=1)
    velocity_noise_kn: float = Field(0.0, ge=0, le=10)
    noise_seconds: float = Field(120.0, gt=0)

    @field_validator("starts", mode="before")
    @classmethod
    def _resolve_starts(cls, value: object) -> object:
        if isinstance(value, str) and value in BUILTIN_STARTS:
            return value
        if not value or not isinstance(value, str | Path | list | tuple):
            raise ValueError(f"expected one of {', '.join(BUILTIN_STARTS)}, or scenario files")
        paths = [Path(str(name)) for name in ([value] if isinstance(value, str | Path) else value)]
        for path in paths:
            if not path.suffix and not path.is_file():
                suggestion = format_suggestion(str(path), BUILTIN_STARTS).rstrip(".")
                raise ValueError(f"file {path} does not exist. {suggestion}")
        return tuple(str(path.resolve()) for path in paths)

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for name in "start_range_nm", "speeds_kn", "lengths", "minutes_to_meet", "minutes_after":
            low, high = getattr(self, name)
            if not 0 < low <= high:
                raise ValueError(f"{name} = [{low:g}, {high:g}]; expected 0 < low <= high")
        if (low := self.min_targets) > (high := self.max_targets):
            raise ValueError(f"min_targets = {low} should not exceed max_targets = {high}")
        if self.land and self.channel_nm:
            raise ValueError("land and channel_nm are mutually exclusive. Set only one")
        if self.origin and not (abs(self.origin[0]) <= 90 and abs(self.origin[1]) <= 180):
            raise ValueError(f"origin = {list(self.origin)}; expected [latitude, longitude]")
        return self

    @property
    def is_hull_own_ship(self) -> bool:
        return self.own_ship == "hull" or (self.own_ship == "auto" and self.hull.is_custom)

    @property
    def target_hull(self) -> Hull:
        """The hull that provides the default dimensions of target ships."""
        return Hull() if self.is_hull_own_ship else self.hull

    @property
    def has_shore(self) -> bool:
        return bool(self.land or self.channel_nm)

    @property
    def is_noisy(self) -> bool:
        return bool(self.position_noise_nm or self.velocity_noise_kn)


class ShipSettings(SeaSettings):
    rules: Literal["colregs", "study"] = "colregs"
    # `rules="study"` and runs saved before format 3 use the second value of each.
    planner: Literal["bold", "nearest"] = "bold"
    roles: Literal["mutual", "bearing"] = "mutual"
    release: Literal["time", "stage"] = "time"

    # The planner doubles the cost of a deviation from the route that must last this long.
    patience_minutes: float = Field(20.0, gt=0)
    # The lowest speed that the planner may order, as a fraction of the route speed.
    slowest_share: float = Field(0.0, ge=0, le=1)
    # An order that leaves less than this fraction of the clearance gets the `risk` penalty.
    least_margin: float = Field(0.9, gt=0, le=1)
    penalties: Penalties = Penalties()


class HelmPenalties(Settings):
    """Penalty weights, all subtracted from the reward."""

    # Once per episode, when the case fails for any reason.
    failure: float = Field(2.0, ge=0)
    # Per minute, times the fraction of the clearance by which a target is inside it.
    closeness: float = Field(0.3, ge=0)
    # Per minute in which the own ship may act and a DCPA is below the safe distance.
    threat: float = Field(0.02, ge=0)
    # Per nautical mile traveled and not made good, per minute lost, and per new order.
    detour: float = Field(0.02, ge=0)
    delay: float = Field(0.02, ge=0)
    change: float = Field(0.003, ge=0)
    # Per minute and nautical mile of cross-track distance.
    off_route: float = Field(0.002, ge=0)
    # Added to `off_route` while no target has a role. Without it, the agent never rejoins.
    straying: float = Field(0.015, ge=0)


class HelmSettings(SeaSettings):
    decision_seconds: int = Field(30, ge=1, le=30)
    # Whether an episode ends as soon as its case has failed, which speeds up training.
    ends_on_failure: bool = False
    penalties: HelmPenalties = HelmPenalties()
