import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path

from rlkit.envs.ship import colregs, dynamics
from rlkit.envs.ship.geometry import compute_cpa, has_overlap, is_inside_area
from rlkit.envs.ship.records import Leg, Ship, build_rules, get_dtype
from rlkit.envs.ship.settings import KNOT, ShipSettings
from rlkit.envs.ship.target_state import ROLE_NAMES

RULES = build_rules(ShipSettings())[0]


def make_ship(x=0.0, y=0.0, course_deg=0.0, knots=12.0, length=106.0):
    ships, legs = np.zeros(1, get_dtype(Ship)), np.zeros(1, get_dtype(Leg))
    course, speed = np.radians(course_deg), knots * KNOT
    route = np.array([[x, y, speed], [x + 1e5 * np.sin(course), y + 1e5 * np.cos(course), speed]])
    dynamics.initialize_ship(
        ships[0], legs, np.array([course, speed, length, length * 16 / 106, 0]), route, RULES
    )
    return ships[0]


@pytest.mark.parametrize(
    ("relative", "expected"),
    [
        ((3, 10, 0, -2), (3, 5)),
        ((6, 6, -1, -1), (0, 6)),
        ((0, 10, 3, -4), (6, 1.6)),
        ((3, 4, 1, 1), (5, 0)),
        ((3, 4, 0, 0), (5, 0)),
    ],
)
def test_compute_cpa(relative, expected):
    assert compute_cpa(*map(float, relative)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("knots", "length", "gain", "lag"), [(12, 106, 0.05, 50), (6, 212, 0.0125, 200)]
)
def test_nomoto_step_response(knots, length, gain, lag):
    own, rudder = make_ship(knots=knots, length=length), np.radians(10)
    own.rudder = rudder
    headings = np.cumsum(
        [
            dynamics.integrate_yaw(own, RULES, dynamics.compute_yaw_decay(own, RULES))
            for _ in range(300)
        ]
    )
    time = np.arange(1, 301)
    np.testing.assert_allclose(headings, gain * rudder * (time - lag * (1 - np.exp(-time / lag))))
    assert own.yaw_rate == pytest.approx(gain * rudder * (1 - np.exp(-300 / lag)))


@given(st.floats(3, 40), st.floats(10, 400), st.floats(-170, 170))
def test_autopilot_converges_within_rudder_limits(knots, length, course_deg):
    own = make_ship(knots=knots, length=length)
    rules = build_rules(ShipSettings(decision_seconds=1))[0]
    rudders = [0]
    for _ in range(4000):
        dynamics.run_autopilot(own, np.radians(course_deg), knots * KNOT, rules)
        rudders.append(np.degrees(own.rudder))
    assert np.abs(rudders).max() <= 35 + 1e-9
    assert np.abs(np.diff(rudders)).max() <= 5 + 1e-9
    assert np.degrees(own.heading) == pytest.approx(course_deg, abs=0.1)
    assert own.odometer == pytest.approx(4000 * knots * KNOT)


def test_speed_time_constant_is_one_minute():
    own = make_ship()
    for _ in range(6):
        dynamics.run_autopilot(own, 0.0, 0.0, RULES)
    assert own.speed / KNOT == pytest.approx(12 / np.e, rel=0.01)


def test_area_extents_match_study():
    assert dynamics.compute_blocking_area(make_ship(length=212), RULES) == (1188, 700, 714)
    assert dynamics.compute_watching_area(make_ship(), RULES) == (
        106 + 5 * 488,
        106 + 5 * 244,
        16 + 5 * 341,
    )


def compute_outline(own, area):
    angles = np.linspace(0, 2 * np.pi, 720)
    ahead = np.cos(angles) * np.where(np.cos(angles) > 0, area[0], area[1])
    points = (ahead + 1j * area[2] * np.sin(angles)) * np.exp(1j * own.heading)
    return np.column_stack([own.x + points.imag, own.y + points.real])


def test_overlap_matches_dense_sampling():
    generator, overlaps = np.random.default_rng(0), []
    for _ in range(600):
        areas = [tuple(generator.uniform(100, 900, 3)) for _ in range(2)]
        x, y = generator.uniform(-1300, 1300, 2)
        ships = (
            make_ship(0, 0, generator.uniform(0, 360)),
            make_ship(x, y, generator.uniform(0, 360)),
        )
        one, other = map(compute_outline, ships, areas)
        expected = Path(one).contains_points(other).any() or Path(other).contains_points(one).any()
        overlaps.append(has_overlap(ships[0], areas[0], ships[1], areas[1], x, y))
        assert overlaps[-1] == expected
        assert is_inside_area(ships[1], areas[1], -x, -y) == Path(other).contains_point((0, 0))
    assert 0.3 < np.mean(overlaps) < 0.7


@pytest.mark.parametrize(
    ("ahead", "stage"), [(5093, 0), (5091, 1), (1189, 1), (1187, 2), (595, 2), (593, 3)]
)
def test_head_on_stage_boundaries(ahead, stage):
    assert (
        colregs.compute_stage(make_ship(), make_ship(0, ahead, 180), 0.0, float(ahead), RULES)
        == stage
    )


@pytest.mark.parametrize(
    ("bearing", "course", "knots", "role"),
    [
        (5.9, 180, 12, "HO"),
        (-7, 180, 12, "HO"),
        (6.1, 187, 12, "CR-GW"),
        (-6.1, 173, 12, "CR-SO"),
        (-2, 218, 12, "CR-GW"),
        (-2, 90, 0, "KC"),
        (1, 190, 12, "CR-GW"),
        (0, 67, 8, "OT-GW"),
        (-1, 68, 8, "CR-SO"),
        (1, 0, 14, "CR-GW"),
        (113, 330, 14, "OT-SO"),
        (112, 330, 14, "CR-GW"),
    ],
)
def test_role_sector_boundaries(bearing, course, knots, role):
    target = make_ship(
        5000 * np.sin(np.radians(bearing)), 5000 * np.cos(np.radians(bearing)), course, knots
    )
    assert ROLE_NAMES[colregs.classify_role(make_ship(), target, RULES)] == role
