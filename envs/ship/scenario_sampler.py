"""Samples scenarios: random encounters of every role, and fixed cases with perturbed angles."""

import math
from typing import TYPE_CHECKING

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.ship import colregs, dynamics
from rlkit.envs.ship import scenario_placement as placement
from rlkit.envs.ship.files.scenarios import load_imazu_cases, read_scenarios
from rlkit.envs.ship.geometry import compute_cpa, rotate_vector, to_velocity
from rlkit.envs.ship.records import Records, Rules, Ship, get_dtype, to_record_array
from rlkit.envs.ship.scenario import Scenario, make_straight_scenario
from rlkit.envs.ship.scenario_placement import SamplingRanges
from rlkit.envs.ship.settings import NM, SeaSettings
from rlkit.errors import InputError
from rlkit.jit.decorators import jit_no_alloc
from rlkit.jit.rng import sample_range, sample_uniform

if TYPE_CHECKING:
    from rlkit.envs.ship.charts import Chart

_MIXED_IMAZU_FRACTION = 0.25
_MAX_ATTEMPTS = 400
# The speeds of a scenario file's targets are perturbed by up to this fraction.
_SPEED_SPREAD = 0.04
# x, y, course and speed.
Motion = tuple[float, float, float, float]
# Two ships, which `_classify_motions` overwrites.
Scratch = Records[Ship]


class ScenarioSampler:
    def __init__(self, settings: SeaSettings, rules: Array) -> None:
        self._settings, self._rules, self._scratch = settings, rules, np.zeros(2, get_dtype(Ship))
        self._ranges = to_record_array(SamplingRanges(settings))
        self._random_chart: Chart | None = None
        self.cases = self._load_cases()
        # Reject infeasible ranges now, and not during a run. Land may be meant for files only.
        if not settings.land:
            self.sample_scenario(np.random.default_rng(0))

    def _load_cases(self) -> list[Scenario]:
        settings = self._settings
        if isinstance(settings.starts, tuple):
            return read_scenarios(settings.starts, settings)
        if settings.starts == "random":
            return []
        if settings.channel_nm:
            raise InputError(
                f"env.starts = {settings.starts!r} uses the Imazu cases, which require open water. "
                "With env.channel_nm, set env.starts=random."
            )
        if settings.min_targets > 3:
            raise InputError(f"min_targets = {settings.min_targets}: an Imazu case has at most 3.")
        cases = load_imazu_cases(settings.hull, settings.target_hull)
        return [c for c in cases if settings.min_targets < c.ship_count <= settings.max_targets + 1]

    def get_chart(self, scenario: Scenario) -> "Chart":
        from rlkit.envs.ship.charts import get_chart

        if not (scenario.is_random and self._settings.land):
            return get_chart(scenario, self._settings)
        self._random_chart = self._random_chart or get_chart(scenario, self._settings)
        return self._random_chart

    def sample_scenario(self, generator: np.random.Generator) -> Scenario:
        settings, starts = self._settings, self._settings.starts
        source_sample, case_sample = generator.random(2)
        rng = generator.bit_generator.random_raw(1)
        if starts == "random" or (starts == "mixed" and source_sample > _MIXED_IMAZU_FRACTION):
            extra_count = int(case_sample * (settings.max_targets - settings.min_targets + 1))
            return self._sample_random_scenario(settings.min_targets + extra_count, rng)
        case = self.cases[int(case_sample * len(self.cases))]
        if starts == "imazu-exact":
            return case
        spread = math.radians(settings.imazu_spread_deg)
        if isinstance(starts, tuple):
            particulars, waypoints = case.particulars.copy(), case.waypoints.copy()
            # A rotated route might cross land.
            spread *= not settings.has_shore
            _perturb_routes(particulars, waypoints, spread, self._scratch, self._rules, rng)
            return case._replace(particulars=particulars, waypoints=waypoints)
        ships = np.hstack([case.waypoints[:, 0, :2], case.particulars[:, :3]])
        _perturb_angles(ships, spread, self._scratch, self._rules, rng)
        return make_straight_scenario(case.name, ships, settings.hull)

    def _sample_random_scenario(self, target_count: int, rng: Array) -> Scenario:
        settings, ships = self._settings, np.zeros((target_count + 1, 5))
        width, ranges, rules = (settings.channel_nm or 0) * NM, self._ranges, self._rules
        for _ in range(_MAX_ATTEMPTS):
            if width:
                length = placement.sample_channel_ships(ships, width, ranges, rules, rng)
            elif not (length := _sample_ships(ships, ranges, self._scratch, rules, rng)):
                raise InputError(
                    f"No encounter fits start_range_nm = {list(settings.start_range_nm)}, "
                    f"speeds_kn = {list(settings.speeds_kn)} and minutes_to_meet = "
                    f"{list(settings.minutes_to_meet)}. Widen one of these ranges."
                )
            scenario = make_straight_scenario("random", ships, settings.hull, length)
            scenario = scenario._replace(is_random=True)
            if width:
                return placement.add_ferry_turns(scenario, width)
            if not settings.land:
                return scenario
            field = self.get_chart(scenario).distance_field
            if placement.place_in_water(scenario.particulars, scenario.waypoints, *field, rng):
                return scenario
        raise InputError(
            f"No random encounter fits the water of env.land = {settings.land}. Set env.starts to "
            "scenario files, move env.origin, or reduce minutes_to_meet and minutes_after."
        )


@jit_no_alloc
def _classify_motions(own: Motion, target: Motion, scratch: Scratch, rules: Rules) -> int:
    for ship, (x, y, course, speed) in (scratch[0], own), (scratch[1], target):
        ship.x, ship.y = x, y
        dynamics.set_ground_motion(ship, course, speed, rules)
    return colregs.classify_role(scratch[0], scratch[1], rules)


@jit_no_alloc
def _sample_ships(
    ships: Floats, bounds: Records[SamplingRanges], scratch: Scratch, rules: Array, rng: Array
) -> float:
    """Fill `ships`, and return the own ship's route length, or 0 if the ranges are infeasible.

    Each target's role is sampled first, so that the five roles are equally likely. Its DCPA and
    TCPA are sampled independently of the other targets.
    """
    ranges, own, max_tcpa = bounds[0], ships[0], 0.0
    own[4] = sample_range(ranges.own_length, rng)
    for index in range(1, len(ships)):
        target, role = ships[index], 0
        target[4] = sample_range(ranges.length, rng)
        for attempt in range(_MAX_ATTEMPTS**2):
            # Resample an infeasible role: a slow ship cannot overtake, nor a fast one be overtaken.
            if attempt % _MAX_ATTEMPTS == 0:
                role = 1 + int(5 * sample_uniform(rng, 0))
            if index == 1:
                own[3] = sample_range(ranges.own_speed, rng)
            tcpa, dcpa = sample_range(ranges.tcpa, rng), sample_range(ranges.dcpa, rng)
            course, speed = math.tau * sample_uniform(rng, 0), sample_range(ranges.speed, rng)
            vx, vy = speed * math.sin(course), speed * math.cos(course) - own[3]
            scale = dcpa / math.hypot(vx, vy)
            motion = -vx * tcpa + vy * scale, -vy * tcpa - vx * scale, course, speed
            if (
                ranges.distance[0] <= math.hypot(motion[0], motion[1]) <= ranges.distance[1]
                and _classify_motions((0.0, 0.0, 0.0, own[3]), motion, scratch, rules[0]) == role
            ):
                target[0], target[1], target[2], target[3] = motion
                max_tcpa = max(max_tcpa, tcpa)
                break
        else:
            return 0.0
    return float(own[3] * (max_tcpa + sample_range(ranges.time_after, rng)))


@jit_no_alloc
def _rotate_target(
    own: Motion, target: Motion, spread: float, scratch: Scratch, rules: Rules, rng: Array
) -> Motion:
    """Rotate `target` about (0, 0) by up to `spread`, keeping its role and a minimum range."""
    role = _classify_motions(own, target, scratch, rules)
    min_range = min(math.hypot(target[0] - own[0], target[1] - own[1]), NM)
    for _ in range(_MAX_ATTEMPTS):
        angle = sample_range((-spread, spread), rng)
        x, y = rotate_vector(target[0], target[1], math.sin(angle), math.cos(angle))
        rotated = x, y, target[2] + angle, target[3]
        is_separated = math.hypot(x - own[0], y - own[1]) >= min_range
        if is_separated and _classify_motions(own, rotated, scratch, rules) == role:
            return rotated
    return target


@jit_no_alloc
def _perturb_angles(
    ships: Floats, spread: float, scratch: Scratch, rules: Array, rng: Array
) -> None:
    own = ships[0, 0], ships[0, 1], ships[0, 2], ships[0, 3]
    for row in ships[1:]:
        target = row[0], row[1], row[2], row[3]
        row[0], row[1], row[2], _ = _rotate_target(own, target, spread, scratch, rules[0], rng)


@jit_no_alloc
def _perturb_routes(
    particulars: Floats, routes: Floats, spread: float, scratch: Scratch, rules: Array, rng: Array
) -> None:
    """Rotate each target's route about the own ship's position at the CPA, and scale its speed."""
    own_x, own_y = routes[0, 0, 0], routes[0, 0, 1]
    own_course, own_speed = particulars[0, 0], particulars[0, 1]
    vx, vy = to_velocity(own_course, own_speed)
    for index in range(1, len(particulars)):
        route, course, speed = routes[index], particulars[index, 0], particulars[index, 1]
        x, y = route[0, 0] - own_x, route[0, 1] - own_y
        tcpa = compute_cpa(x, y, speed * math.sin(course) - vx, speed * math.cos(course) - vy)[1]
        own = -vx * tcpa, -vy * tcpa, own_course, own_speed
        target = x - vx * tcpa, y - vy * tcpa, course, speed
        angle = _rotate_target(own, target, spread, scratch, rules[0], rng)[2] - course
        pivot = own_x + vx * tcpa, own_y + vy * tcpa
        placement.transform_route(particulars[index], route, pivot, angle, pivot)
        factor = 1 + sample_range((-_SPEED_SPREAD, _SPEED_SPREAD), rng)
        particulars[index, 1] *= factor
        for point in route:
            point[2] *= factor
