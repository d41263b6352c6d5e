"""Scores an encounter from its tracks only, independently of the controller."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import cast

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.ship import colregs, dynamics, shore, simulation
from rlkit.envs.ship.records import Grid, Leg, Ship, build_rules, get_dtype
from rlkit.envs.ship.scenario import Scenario, Tracks
from rlkit.envs.ship.settings import NM, SeaSettings
from rlkit.envs.ship.target_state import (
    OWN_INDEX,
    ROLE_NAMES,
    VIOLATION_NAMES,
    ActionPhase,
    Obligations,
    Situation,
    Stage,
    TargetState,
    Violation,
)
from rlkit.jit.decorators import jit_no_alloc

_OPEN_WATER = np.zeros(1, get_dtype(Grid)), np.zeros(0, np.float32)
# Reading the attributes of a named tuple is much faster than those of a NumPy record.
_TargetRow = namedtuple("_TargetRow", get_dtype(TargetState).names or ())  # type: ignore[misc]
_build_cached_rules = lru_cache(maxsize=8)(build_rules)


@dataclass(frozen=True)
class Case:
    """The result of one encounter. docs/ship-score.md defines each field."""

    name: str
    roles: list[str]
    min_distance_nm: float | None
    violations: list[str]
    detour_nm: float
    extra_time_s: float
    arrived: bool
    collided: bool
    grounded: bool
    passed: bool
    seamanship: float
    reasons: list[str]
    grades: list[dict[str, float]]
    scenario: Scenario = field(repr=False, compare=False)

    def to_row(self) -> dict[str, object]:
        row = {name: value for name, value in vars(self).items() if name != "scenario"}
        return row | ({"targets": list(mmsis[1:])} if (mmsis := self.scenario.mmsis) else {})


def evaluate_tracks(scenario: Scenario, tracks: Tracks, settings: SeaSettings) -> Case:
    """Score `tracks` under the default COLREGs rules, whichever rules the agent was trained on."""
    ships, all_targets = (np.zeros(scenario.ship_count, get_dtype(c)) for c in (Ship, TargetState))
    legs = np.zeros(scenario.waypoints.shape[1], get_dtype(Leg))
    obligations, roles = np.zeros(1, get_dtype(Obligations)), np.zeros(len(ships), np.int64)
    path, grounded, (grids, cells) = tracks.rows[:, 0, :2], False, _OPEN_WATER
    if settings.has_shore:
        from rlkit.envs.ship.charts import get_chart

        chart = get_chart(scenario, settings)
        grounded, (grids, cells) = chart.intersects_track(path), chart.distance_field
    rules = _build_cached_rules(settings, for_scoring=True)
    arrays = ships, legs, all_targets, obligations, roles, grids, cells, rules
    arrived, route_duration = _replay_tracks(*tracks, scenario.arrays, arrays)

    targets = cast(list[TargetState], list(map(_TargetRow._make, all_targets[1:].tolist())))
    violations = _describe_violations(obligations["channel_violations"].item(), "")
    for number, target in enumerate(targets, 1):
        violations += _describe_violations(target.violations, f"target {number}: ")
    reasons = ["grounded"] * grounded + _describe_close_passes(targets) + violations
    reasons += ["did not arrive"] * (not arrived and not grounded)
    grades = [_compute_grades(target) for target in targets]
    at_risk = [list(g.values()) for g, each in zip(grades, targets, strict=True) if each.had_role]
    ranges = [target.min_range / NM for target in targets if target.was_tracked]
    # `distance_to_go` corrects for a track that ends before or after the last waypoint.
    distance_to_go = ships["distance_to_go"][0]
    distance = np.hypot(*np.diff(path, axis=0).T).sum() + distance_to_go
    duration = tracks.times[-1] + distance_to_go / legs["speed"][ships["leg_index"][0]]
    return Case(
        name=scenario.name,
        roles=[ROLE_NAMES[role] for role in roles[1:]],
        min_distance_nm=min(ranges, default=None),
        violations=violations,
        detour_nm=float(distance - legs["length"][0] - legs["length_after"][0]) / NM,
        extra_time_s=float(duration - route_duration),
        arrived=arrived and not grounded,
        collided=any(target.worst_stage == Stage.COLLISION for target in targets),
        grounded=grounded,
        passed=not reasons,
        seamanship=float(np.mean(at_risk or 1.0)),
        reasons=reasons,
        grades=grades,
        scenario=scenario,
    )


def _describe_violations(mask: int, prefix: str) -> list[str]:
    return [prefix + name for bit, name in enumerate(VIOLATION_NAMES) if mask >> bit & 1]


def _describe_close_passes(targets: list[TargetState]) -> list[str]:
    reasons = []
    for number, target in enumerate(targets, 1):
        if target.worst_stage == Stage.COLLISION:
            reasons.append(f"target {number}: collided")
        elif target.was_tracked and target.min_range < target.safe_distance:
            distance_nm = np.floor(target.min_range / NM * 100) / 100
            reasons.append(f"target {number}: passed at {distance_nm} NM")
        elif target.worst_stage == Stage.BLOCKING:
            reasons.append(f"target {number}: blocking areas overlapped")
    return reasons


def _compute_grades(target: TargetState) -> dict[str, float]:
    if not target.was_tracked:
        return dict.fromkeys(("safety", "timing", "apparent", "duty"), 1.0)
    safe_distance, violations = target.safe_distance, target.violations
    safety = min(target.min_range / safe_distance, 1.0) if safe_distance > 0 else 0.0
    is_late = violations & Violation.ACTED_LATE
    failed_to_act = target.action_phase == ActionPhase.NOT_STARTED and is_late and safety < 1
    dither_factor = 0.5 if violations & Violation.DITHERED else 1.0
    others = violations & ~(Violation.NOT_APPARENT | Violation.ACTED_LATE | Violation.DITHERED)
    return {
        "safety": safety * (1, 1, 0.5, 0)[target.worst_stage],
        "timing": target.timing_grade,
        "apparent": 0.0 if failed_to_act else target.apparent_grade * dither_factor,
        "duty": 0.0 if others or failed_to_act else 1.0,
    }


def summarize_cases(cases: Sequence[Case], settings: SeaSettings) -> dict[str, float]:
    metrics: dict[str, list[float]] = {
        "pass_rate": [case.passed for case in cases],
        "collision_rate": [case.collided for case in cases],
        **({"grounding_rate": [case.grounded for case in cases]} if settings.has_shore else {}),
        "violation_rate": [bool(case.violations) for case in cases],
        "seamanship": [case.seamanship for case in cases],
        "mean_detour_nm": [case.detour_nm for case in cases],
        "mean_extra_time_s": [case.extra_time_s for case in cases],
    }
    return {name: float(np.mean(values)) for name, values in metrics.items()}


@jit_no_alloc
def _replay_tracks(
    times: Floats, rows: Floats, scenario: tuple[Floats, Floats, Array], arrays: tuple[Array, ...]
) -> tuple[bool, float]:
    """Run the tracker along `rows`. Return whether the own ship arrived, and the route's time."""
    ships, legs, targets, obligations, roles, grids, cells, all_rules = arrays
    own, rules, (particulars, waypoints, waypoint_counts) = ships[0], all_rules[0], scenario
    situation = Situation(own, ships, targets, obligations[0], grids[0], cells, rules)
    # Initialize the own ship last, so that `legs` holds its route.
    for index in range(len(ships) - 1, -1, -1):
        route = waypoints[index, : waypoint_counts[index]]
        dynamics.initialize_ship(ships[index], legs, particulars[index], route, rules)
    for step in range(len(times)):
        for index, ship in enumerate(ships):
            dynamics.apply_track_row(ship, rows[step, index], rules)
            if index and not (roles[index] or ship.absent):
                roles[index] = colregs.classify_role(own, ship, rules)
        dynamics.update_route_progress(own, legs, rules)
        shore.update_sea_room(own, grids[0], cells)
        colregs.update_tracker(situation, OWN_INDEX, times[step])
    # An action that is still in progress when the track ends was not readily apparent.
    for target in targets:
        if target.was_tracked and target.action_phase == ActionPhase.IN_PROGRESS:
            target.violations |= Violation.NOT_APPARENT
    return simulation.has_arrived(own, targets, rules), dynamics.compute_route_duration(own, legs)
