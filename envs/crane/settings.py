"""Settings of the cranes and their task. Units are metres, kilograms and seconds."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, GetPydanticSchema, PositiveFloat, model_validator
from pydantic_core import core_schema

from rlkit.settings import Settings

GRAVITY = 9.81
MAX_DELAY_STEPS = 100
_MIN_HOOK_FRACTION = 0.001
# An episode lasts at least this multiple of the trolley's longest travel time.
_TRAVEL_MARGIN = 1.5
# A constant, or the bounds of a range that each episode samples from.
Span = float | tuple[float, float]


def make_span_schema(minimum: float, maximum: float) -> GetPydanticSchema:
    def validate_span(values: Any) -> Span:
        is_range = isinstance(values, list | tuple) and len(values) == 2
        try:
            low, high = map(float, values if is_range else (values, values))
        except (TypeError, ValueError):
            raise ValueError("should be a number, or [low, high] to sample from") from None
        if not minimum <= low <= high <= maximum:
            raise ValueError(f"should be from {minimum:g} to {maximum:g}, with low <= high")
        return (low, high) if low < high else low

    return GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(validate_span))


def get_bounds(value: Span) -> tuple[float, float]:
    return value if isinstance(value, tuple) else (value, value)


class RewardWeights(Settings):
    """Magnitudes of the reward terms. The `failure` and `time` terms are negative."""

    success: float = Field(1.0, ge=0)
    failure: float = Field(1.0, ge=0)
    near_goal: float = Field(0.1, ge=0)
    time: float = Field(0.001, ge=0)
    # Reward per second of decrease in the estimated remaining time. With `shaping_gamma` equal to
    # the agent's gamma, it does not change the optimal policy.
    shaping: float = Field(0.0, ge=0)
    shaping_gamma: float = Field(0.99, gt=0, le=1)

    # Per-step penalties for holding: outside the tolerances, and per estimated remaining second.
    outside: float = Field(0.0, ge=0)
    remaining: float = Field(0.0, ge=0)
    # Penalties on the squared action change, and on the action magnitude within the tolerances.
    roughness: float = Field(0.0, ge=0)
    restlessness: float = Field(0.0, ge=0)

    @property
    def has_holding_penalties(self) -> bool:
        return bool(self.outside or self.remaining or self.roughness or self.restlessness)


class Scales(Settings):
    """The values that the observation normalizes to 1. A policy needs its training scales."""

    # Scale of the goal distance: typical of an episode, not of its start. On a coarser scale, the
    # sway direction dominates the last half metre, and policies circle the goal.
    goal: float = Field(gt=0)
    # Scales of the state observation's near-goal features.
    radius: float = Field(gt=0)
    speed: float = Field(gt=0)
    sway_deg: float = Field(gt=0)


class Tuning(Settings):
    """A feedback controller's constants for one crane. They override the defaults."""

    law: Literal["pd", "lqr"]
    # Each row is a rope length, the law's constants at that length, and `reach`.
    table: tuple[tuple[PositiveFloat, ...], ...] = Field(min_length=1)
    # Assumed values, which override the reported ones.
    rope_length: float | None = Field(None, ge=0.2, le=200)
    delay: float | None = Field(None, ge=0, le=10)
    # Time constant of a low-pass filter on the commands, against noise and hook flutter.
    smoothing_seconds: float = Field(0.0, ge=0, le=10)

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        size, lengths = {"pd": 4, "lqr": 6}[self.law], [row[0] for row in self.table if row]
        if any(len(row) != size for row in self.table) or lengths != sorted(set(lengths)):
            raise ValueError(f"table should have rows of {size} numbers, by increasing rope length")
        return self


class MpcTuning(Settings):
    """Terminal margins, as fractions of the success tolerances. Noisy sensors need wide ones."""

    # A new plan is the shortest that ends within this fraction.
    target_fraction: float = Field(0.85, gt=0, le=1)
    # Replanning keeps the current horizon while the plan still ends within this fraction.
    replan_fraction: float = Field(0.97, gt=0, le=1)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.target_fraction > self.replan_fraction:
            raise ValueError(
                f"target_fraction ({self.target_fraction:g}) should not exceed replan_fraction "
                f"({self.replan_fraction:g})"
            )
        return self


class Tunings(Settings):
    """Per-crane controller constants. `benchmarks.crane_tuning` optimizes the feedback laws'."""

    pd: Tuning | None = None
    lqr: Tuning | None = None
    adaptive: Tuning | None = None
    mpc: MpcTuning | None = None


def compute_default_scales(values: Mapping[str, Any]) -> dict[str, float]:
    """Return a quarter of `max_goal_distance` and the success tolerances in `values`."""

    def get_positive_value(name: str) -> float:
        default = CraneSettings.model_fields[name].default
        # An invalid value is reported by its own field's validation.
        with suppress(TypeError, ValueError):
            if 0 < (value := float(values.get(name, default))) < math.inf:
                return value
        return float(default)

    tolerances = {
        name: get_positive_value(f"success_{name}") for name in ("radius", "speed", "sway_deg")
    }
    return {"goal": get_positive_value("max_goal_distance") / 4, **tolerances}


class CraneSettings(Settings):
    """Settings common to the gantry crane and the slewing crane."""

    rope_length: Annotated[Span, make_span_schema(0.2, 200)] = 10.0
    rope_segments: int = Field(4, ge=4, le=16)
    rope_mass_per_metre: float = Field(0.5, ge=1e-4)
    load_mass: Annotated[Span, make_span_schema(0.1, 1e6)] = 1000.0
    max_speed: Annotated[Span, make_span_schema(1e-6, 10)] = 1.0
    max_acceleration: Annotated[Span, make_span_schema(1e-6, 5)] = 1.0
    step_seconds: float = Field(0.1, ge=0.001, le=1)
    # The time constant with which a drive follows its command.
    drive_lag: Annotated[Span, make_span_schema(0, 10)] = 0.0
    # An acceleration action is a fraction of `max_acceleration`, integrated into the command.
    action: Literal["speed", "acceleration"] = "speed"

    # The hook's mass, in kilograms or as a fraction of `load_mass`. Slings join hook and load.
    hook_mass: Annotated[Span, make_span_schema(0, 1e5)] = 0.0
    hook_share: Annotated[Span, make_span_schema(0, 10)] = 0.0
    sling_length: Annotated[Span, make_span_schema(0, 50)] = 0.0

    # How far the load is raised from the start of the move. A negative height lowers it.
    hoist: Annotated[Span, make_span_schema(-200, 200)] = 0.0
    hoist_speed: float = Field(0.5, gt=0, le=5)

    # A steady wind from a random direction, and the gusts' standard deviation per axis.
    wind_speed: Annotated[Span, make_span_schema(0, 50)] = 0.0
    gust_speed: float = Field(0.0, ge=0, le=50)
    gust_seconds: float = Field(3.0, gt=0)
    # The load's area times its drag coefficient.
    drag_area: float = Field(1.0, ge=0, le=1000)

    # Standard deviations of the sensor noise. Speed readings use the same values per second.
    position_noise: float = Field(0.0, ge=0, le=10)
    sway_noise_deg: float = Field(0.0, ge=0, le=10)
    # If false, controllers and observations read only the drives.
    sway_sensor: bool = True
    command_delay: Annotated[Span, make_span_schema(0, 100)] = 0.0
    # The delay that is reported to controllers instead of `command_delay`.
    assumed_delay: float | None = Field(None, ge=0)
    # The pendulum length that is reported to controllers and observations instead of the true one.
    assumed_rope_length: float | None = Field(None, ge=0.2, le=200)
    # Whether the state observation estimates the length online, starting from the reported one.
    estimates_length: bool = False
    tuning: Tunings = Tunings()

    start_margin: float = Field(5.0, ge=0)
    min_goal_distance: float = Field(3.0, ge=0)
    max_goal_distance: float = Field(8.0, gt=0)
    max_start_sway_deg: float = Field(15.0, ge=0)

    success_radius: float = Field(0.3, gt=0)
    success_sway_deg: float = Field(1.0, gt=0, le=60)
    success_speed: float = Field(0.1, gt=0)
    # How long the load must stay within the three success tolerances.
    hold_seconds: float = Field(0.0, ge=0, le=1000)
    # If false, an episode runs to its limit, and succeeds if it ends within the tolerances.
    ends_on_success: bool = True
    # If set, the episode is truncated this long after the load first enters the tolerances.
    run_on_seconds: float | None = Field(None, gt=0, le=1000)
    failure_radius: float = Field(15.0, gt=0)
    # At larger angles a real rope goes slack, which rigid segments cannot model.
    failure_sway_deg: float = Field(60.0, gt=0, le=60)

    observation: Literal["history", "state"] = "history"
    history: int = Field(10, ge=1, le=100)
    # The number of recent commands appended to the state observation. A delay makes them state.
    commands_seen: int = Field(0, ge=0, le=MAX_DELAY_STEPS)
    reward: RewardWeights = RewardWeights()
    scales: Scales = Scales(goal=2.0, radius=0.3, speed=0.1, sway_deg=1.0)

    @model_validator(mode="before")
    @classmethod
    def _fill_scales(cls, values: object) -> object:
        if isinstance(values, Mapping) and isinstance(scales := values.get("scales", {}), Mapping):
            return {**values, "scales": compute_default_scales(values) | dict(scales)}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for smaller, larger in (
            ("min_goal_distance", "max_goal_distance"),
            ("max_goal_distance", "failure_radius"),
            ("success_radius", "failure_radius"),
            ("max_start_sway_deg", "failure_sway_deg"),
        ):
            if getattr(self, smaller) > getattr(self, larger):
                raise ValueError(
                    f"{smaller} ({getattr(self, smaller):g}) should not exceed "
                    f"{larger} ({getattr(self, larger):g})"
                )
        (shortest, longest) = get_bounds(self.rope_length)
        min_load_mass = get_bounds(self.load_mass)[0]
        if (rope_mass := self.rope_mass_per_metre * longest) > min_load_mass / 4:
            raise ValueError(
                f"the rope ({rope_mass:g} kg) should weigh at most a quarter of load_mass "
                f"({min_load_mass:g} kg): lower rope_mass_per_metre"
            )
        if (
            not -shortest
            <= min(get_bounds(self.hoist))
            <= max(get_bounds(self.hoist))
            <= 3 * shortest / 5
        ):
            raise ValueError(
                f"hoist should be from {-shortest:g} to {0.6 * shortest:g} on a rope of "
                f"{shortest:g} m: the rope can double, or shorten to two fifths"
            )
        delays = {
            "command_delay": get_bounds(self.command_delay),
            "assumed_delay": [self.assumed_delay or 0],
        }
        for name, delay in ((name, delay) for name, bounds in delays.items() for delay in bounds):
            steps = delay / self.step_seconds
            if steps > MAX_DELAY_STEPS or abs(steps - round(steps)) > 1e-6:
                raise ValueError(
                    f"{name} ({delay:g}) should be an integer number of steps "
                    f"of {self.step_seconds:g} s, up to {MAX_DELAY_STEPS}"
                )
        if self.run_on_seconds and self.ends_on_success:
            raise ValueError("run_on_seconds needs ends_on_success = false")
        if self.estimates_length and not (self.observation == "state" and self.sway_sensor):
            raise ValueError('estimates_length needs observation = "state" and the sway sensor')
        if self.hook_mass and self.hook_share:
            raise ValueError("hook_mass and hook_share are mutually exclusive. Set one to 0")
        if self.has_slings and self.min_hook_fraction < _MIN_HOOK_FRACTION:
            raise ValueError(
                f"slings need a hook of at least {_MIN_HOOK_FRACTION:.1%} of the load: "
                "set hook_mass or hook_share"
            )
        return self

    def to_steps(self, seconds: float) -> int:
        return round(seconds / self.step_seconds)

    @property
    def max_delay_steps(self) -> int:
        """The maximum of the true, assumed and tuned delays, in steps."""
        tuned_delays = (
            tuning.delay or 0 for _, tuning in self.tuning if isinstance(tuning, Tuning)
        )
        return self.to_steps(
            max(*get_bounds(self.command_delay), self.assumed_delay or 0, *tuned_delays)
        )

    @property
    def min_episode_steps(self) -> int:
        """The shortest episode limit that leaves time for the longest move, with a margin."""
        hoist_seconds = max(map(abs, get_bounds(self.hoist))) / self.hoist_speed
        travel_seconds = max(
            hoist_seconds,
            *(
                self.max_goal_distance / speed + speed / acceleration
                for speed, acceleration in self.drive_limits
            ),
        )
        # A move that leaves no swing takes at least half a period longer.
        length = get_bounds(self.rope_length)[1] + get_bounds(self.sling_length)[1]
        swing_free_seconds = travel_seconds + math.pi / compute_swing_frequency(length)
        seconds = max(_TRAVEL_MARGIN * travel_seconds, swing_free_seconds)
        return self.to_steps(seconds + self.hold_seconds)

    @property
    def drive_limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Each drive's lowest `(max_speed, max_acceleration)` over all episodes."""
        raise NotImplementedError

    @property
    def has_slings(self) -> bool:
        return self.sling_length != 0

    @property
    def min_hook_fraction(self) -> float:
        return (
            get_bounds(self.hook_share)[0]
            + get_bounds(self.hook_mass)[0] / get_bounds(self.load_mass)[1]
        )

    @property
    def reported_length_bounds(self) -> tuple[float, float]:
        """The minimum and maximum rope length that the sensors can report."""
        if self.assumed_rope_length:
            return get_bounds(self.assumed_rope_length)
        shortest, longest = map(
            sum, zip(get_bounds(self.rope_length), get_bounds(self.sling_length), strict=True)
        )
        return shortest - max(0, *get_bounds(self.hoist)), longest - min(0, *get_bounds(self.hoist))

    @cached_property
    def primary_spans(self) -> tuple[Span, ...]:
        return self.rope_length, self.load_mass, self.max_speed, self.max_acceleration, self.hoist

    @cached_property
    def secondary_spans(self) -> tuple[Span, ...]:
        """The last spans of `initial_state.FIELDS`. A y limit of 0 means the x limit."""
        limits = (
            getattr(self, name, None) or 0.0 for name in ("max_speed_y", "max_acceleration_y")
        )
        hook = self.hook_mass, self.hook_share, self.sling_length
        return *limits, *hook, self.drive_lag, self.command_delay

    @property
    def extent(self) -> tuple[float, float]:
        """The side lengths of the workspace's bounding rectangle."""
        raise NotImplementedError

    @property
    def has_hoist(self) -> bool:
        return self.hoist != 0

    @property
    def is_windy(self) -> bool:
        return bool(self.wind_speed or self.gust_speed)

    @property
    def is_randomized(self) -> bool:
        """Whether an episode samples noise, wind, rope, load, drive limits or hoist height."""
        noisy = bool(self.position_noise or self.sway_noise_deg)
        return noisy or self.is_windy or tuple in map(type, self.primary_spans)


class GantrySettings(CraneSettings):
    workspace: tuple[float, float] = (40.0, 30.0)
    # The y drive's limits. None uses the x drive's.
    max_speed_y: Annotated[Span, make_span_schema(1e-6, 10)] | None = None
    max_acceleration_y: Annotated[Span, make_span_schema(1e-6, 5)] | None = None

    @model_validator(mode="after")
    def _check_start_area(self) -> Self:
        if min(self.start_area) < self.max_goal_distance:
            raise ValueError(
                f"a workspace of {list(self.workspace)} less start_margin ({self.start_margin:g}) "
                f"on each side has no room for max_goal_distance ({self.max_goal_distance:g})"
            )
        return self

    @property
    def extent(self) -> tuple[float, float]:
        return self.workspace

    @property
    def drive_limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        speed, acceleration = get_bounds(self.max_speed)[0], get_bounds(self.max_acceleration)[0]
        speed_y = get_bounds(self.max_speed_y or speed)[0]
        return (speed, acceleration), (
            speed_y,
            get_bounds(self.max_acceleration_y or acceleration)[0],
        )

    @property
    def start_area(self) -> tuple[float, float]:
        """The side lengths of the rectangle that contains the initial trolley and goal."""
        return self.workspace[0] - 2 * self.start_margin, self.workspace[1] - 2 * self.start_margin


class SlewingSettings(CraneSettings):
    """`max_speed` and `max_acceleration` apply to the trolley's motion along the jib."""

    min_radius: float = Field(3.0, gt=0)
    jib_length: float = Field(35.0, gt=0, le=200)
    # In deg/s and deg/s^2.
    max_slew_deg: float = Field(4.0, gt=0, le=30)
    slew_acceleration_deg: float = Field(2.0, gt=0, le=30)
    observation: Literal["history", "state"] = "state"

    @model_validator(mode="after")
    def _check_start_area(self) -> Self:
        inner, outer = self.start_radii
        if outer - inner < self.max_goal_distance:
            raise ValueError(
                f"from min_radius ({self.min_radius:g}) to jib_length ({self.jib_length:g}), less "
                f"start_margin ({self.start_margin:g}) at each end, there is no room for "
                f"max_goal_distance ({self.max_goal_distance:g})"
            )
        return self

    @property
    def start_radii(self) -> tuple[float, float]:
        return self.min_radius + self.start_margin, self.jib_length - self.start_margin

    @property
    def extent(self) -> tuple[float, float]:
        return 2 * self.jib_length, 2 * self.jib_length

    @property
    def drive_limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        metres_per_degree = math.radians(self.start_radii[0])
        slew = metres_per_degree * self.max_slew_deg, metres_per_degree * self.slew_acceleration_deg
        return (get_bounds(self.max_speed)[0], get_bounds(self.max_acceleration)[0]), slew


class StartOptions(Settings):
    """Initial values that `reset(options=...)` can fix. Unset values are sampled."""

    sway_deg: float | None = Field(None, ge=0, le=60)
    # Anticlockwise from the x axis, seen from above.
    sway_direction_deg: float | None = None
    goal_offset: tuple[float, float] | None = None


def compute_swing_frequency(rope_length: float) -> float:
    """Return the small-angle frequency in rad/s of a pendulum with a massless rope."""
    return math.sqrt(GRAVITY / rope_length)
