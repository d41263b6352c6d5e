"""Ship encounters for tests: as CSV, JSON, scenarios and synthetic tracks."""

import numpy as np
import pandas as pd

from rlkit.envs.ship.scenario import make_straight_scenario
from rlkit.envs.ship.settings import KNOT, NM, Hull
from rlkit.registry import make_batched

HEADER = "case,ship,east_nm,north_nm,course_deg,speed_kn\n"


def make_waypoint(east_nm, north_nm, knots=None):
    """Return a waypoint near the equator, where an arcminute is 1 NM to within 0.6%."""
    leg = {} if knots is None else {"leg": {"sog": knots}}
    return {"position": {"lat": north_nm / 60, "lon": east_nm / 60}, **leg}


CSV = HEADER + "007,0,0,-6,0,12\n007,1,4.243,-4.243,315,12.5\nNA,1,0,6,180,12\nNA,0,0,-6,0,12\n"


SITUATION = {
    "version": "0.2.0",
    "ownShip": {"waypoints": [make_waypoint(0, 0, 10), make_waypoint(0, 8, 10)]},
    "targetShips": [{"waypoints": [make_waypoint(0, 8, 10), make_waypoint(0, 0, 10)]}],
}


OWN = 0, -6, 0, 12
# Each target collides with the own ship at the origin after 30 minutes.
TARGETS = {
    "HO": (0, 6, 180, 12),
    "CR-GW": (6, 0, 270, 12),
    "CR-SO": (-6, 0, 90, 12),
    "OT-GW": (0, -3, 0, 6),
    "OT-SO": (0, -9, 0, 18),
}


def make_env(name, *targets, **settings):
    """Return one environment whose next episode has the own ship and `targets`."""
    rows = np.array([(*ship, 106) for ship in (OWN, *targets)]) * [NM, NM, np.pi / 180, KNOT, 1]
    env = make_batched(name, 1, **settings)
    env.scenario_source.queue_scenarios([make_straight_scenario("test", rows, Hull())])
    return env


def simulate_tracks(targets, *legs, turn_rate=30, interval=10):
    """Return a track table. Each leg is (minutes, course, knots). `turn_rate` is in degrees/min."""
    orders = np.repeat([leg[1:] for leg in legs], [round(60 * leg[0]) for leg in legs], axis=0)
    courses, max_turn = [0.0], turn_rate / 60
    for course in orders[:, 0]:
        courses.append(courses[-1] + np.clip(course - courses[-1], -max_turn, max_turn))
    motions = [(np.array(courses), np.append(12, orders[:, 1]))]
    motions += [np.full((len(courses), 2), target[2:]).T for target in targets]
    frames = []
    for ship, ((east, north, *_), (course, knots)) in enumerate(
        zip([OWN, *targets], motions, strict=True)
    ):
        steps = knots / 3600 * np.array([np.sin(np.radians(course)), np.cos(np.radians(course))])
        steps[:, 0] = east, north
        positions = dict(zip(("east_nm", "north_nm"), steps.cumsum(1), strict=True))
        table = {"time_s": np.arange(len(course)), "ship": ship, **positions}
        frames.append(
            pd.DataFrame(table | {"course_deg": course % 360, "speed_kn": knots})[::interval]
        )
    return pd.concat(frames)
