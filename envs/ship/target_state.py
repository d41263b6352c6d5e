"""The state of a ship's tracker: a record per target, and the obligations that follow from them."""

from enum import IntEnum
from typing import NamedTuple, cast

import numpy as np

from rlkit.arrays import Floats
from rlkit.envs.ship.records import Grid, Records, Rules, Ship
from rlkit.jit.decorators import jit_no_alloc

# numba compiles a separate specialization for a literal argument, but not for a NumPy integer.
OWN_INDEX = cast(int, np.int64(0))
ROLE_NAMES = "", "HO", "CR-GW", "OT-GW", "CR-SO", "OT-SO", "KC"
VIOLATION_NAMES = (
    *("turned to port", "crossed ahead", "did not stand on", "not readily apparent"),
    *("acted late", "wrong side", "dithered", "left her side of the channel"),
)


class Role(IntEnum):
    NONE, HEAD_ON, GIVE_WAY, OVERTAKING, STAND_ON, OVERTAKEN, KEEP_CLEAR = range(7)


class Stage(IntEnum):
    CLEAR, WATCHING, BLOCKING, COLLISION = range(4)


class Violation(IntEnum):
    TURNED_TO_PORT, CROSSED_AHEAD, DID_NOT_STAND_ON, NOT_APPARENT = 1, 2, 4, 8
    ACTED_LATE, WRONG_SIDE, DITHERED, WRONG_CHANNEL_SIDE = 16, 32, 64, 128


class ActionPhase(IntEnum):
    NOT_STARTED, IN_PROGRESS, GRADED = range(3)


class TargetState:
    x: float  # Relative to the own ship.
    y: float
    lateral_offset: float  # The own ship's distance to starboard of the target's heading line.
    range: float
    initial_range: float
    min_range: float
    safe_distance: float  # Limited to the initial range.
    clearance: float
    dcpa: float
    tcpa: float
    base_course: float  # The route course, or its value before a forbidden turn to port.
    threat_start_time: float
    last_threat_time: float
    initial_tcpa: float  # At the start of the threat.
    cpa_time: float
    reference_course: float
    min_turn: float  # Turns from `reference_course` and speeds in these ranges are not actions.
    max_turn: float
    min_speed: float
    max_speed: float
    action_time: float
    timing_grade: float
    apparent_grade: float
    urgency: float  # A sort key: lower is more urgent.
    role: int
    stage: int
    worst_stage: int
    violations: int  # A bit mask of all violations so far.
    action_phase: int  # Of the own ship's first action for this target.
    movement_id: int  # The course movement that is that action.
    initial_reversal_count: int
    was_tracked: bool
    in_sight: bool
    released: bool  # From standing on.
    had_role: bool
    is_threat: bool  # Whether the DCPA is below the safe distance.
    requires_action: bool  # Whether it has been so, on the actual course or the route course.
    lacks_sea_room: bool  # Whether land prevents clearing the target to starboard.
    requires_port_passing: bool
    forbids_route_turn: bool
    exempts_channel_side: bool


class Movement:
    """The latest sustained change of the own ship's course or speed."""

    id: int
    direction: float
    magnitude: float
    active_time: float  # When the value last changed fast enough to sustain the movement.
    sample_time: float
    sample_value: float
    sample_magnitude: float
    slow_change: float  # The change before the last sample, if it was too slow to count.


class Obligations:
    time: float
    base_course: float
    course_movement: Movement
    speed_movement: Movement
    previous_course: float
    total_turn: float  # The course change since the start, without wrapping.
    swing_side: float  # The direction of the current swing, or 0 before the first.
    swing_extreme: float  # The extreme `total_turn` of that swing.
    min_total_turn: float
    wrong_side_start_time: float
    reversal_count: int
    leg_index: int
    urgent_index: int  # The most urgent target, or -1.
    required_action_count: int  # The number of targets with `requires_action`.
    step_violations: int
    channel_violations: int
    stand_on: bool
    port_turn_forbidden: bool
    holds_base_course: bool


class Situation(NamedTuple):
    """One environment as one ship perceives it. `ships` and `targets` include a row for `own`."""

    own: Ship
    ships: Records[Ship]
    targets: Records[TargetState]
    obligations: Obligations
    grid: Grid
    cells: Floats
    rules: Rules


@jit_no_alloc
def is_stand_on(role: int) -> bool:
    return role in (Role.STAND_ON, Role.OVERTAKEN)


@jit_no_alloc
def forbids_port_turn(role: int) -> bool:
    return role in (Role.HEAD_ON, Role.GIVE_WAY, Role.STAND_ON)


@jit_no_alloc
def awaits_action(target: TargetState) -> bool:
    return target.is_threat and target.action_phase != ActionPhase.GRADED
