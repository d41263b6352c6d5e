"""Scoring of synthetic tracks: compliant ones pass, and each violation is detected."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlkit
from rlkit.envs.ship import colregs, dynamics
from rlkit.envs.ship.records import Ship, build_rules, get_dtype
from rlkit.envs.ship.settings import KNOT, ShipSettings
from rlkit.envs.ship.target_state import is_stand_on
from tests.support.ship_files import HEADER, TARGETS, simulate_tracks

HO, GIVE_WAY = TARGETS["HO"], TARGETS["CR-GW"]


@pytest.fixture
def score_legs(tmp_path):
    def score(targets, *legs, **options):
        targets = targets if isinstance(targets, list) else [targets]
        simulate_tracks(targets, *legs, **options).to_csv(tmp_path / "t.csv", index=False)
        return rlkit.score(tmp_path / "t.csv").cases[0]

    return score


def make_dogleg(course, start=12, duration=6):
    return (
        (start, 0, 12),
        (duration, course, 12),
        (36 - start - duration, 0, 12),
        (duration, -course, 12),
        (9, 0, 12),
    )


def get_violation_names(case):
    return {violation.partition(": ")[2] for violation in case["violations"]}


@pytest.mark.parametrize("interval", [1, 10, 30, 60])
@pytest.mark.parametrize("target", [HO, GIVE_WAY, TARGETS["OT-GW"]])
def test_early_large_turn_passes_at_any_sample_interval(target, interval, score_legs):
    case = score_legs(target, *make_dogleg(35, duration=7), interval=interval)
    assert (case["passed"], case["reasons"], case["seamanship"]) == (True, [], 1)


ZIGZAG = [(2, 25 * side, 12) for _ in range(3) for side in (1, -1)]
VIOLATING_TRACKS = {
    "small port offset": (HO, "wrong side", [(32, -4.9, 12), (3, 30, 12), (9, 0, 12)], 30),
    "slow small turn": (HO, "not readily apparent", [(10, 0, 12), (22, 12, 12), (22, -12, 12)], 4),
    "slow large turn": (HO, "not readily apparent", [(5, 0, 12), (10, 40, 12), (30, 0, 12)], 4),
    "two small turns": (
        HO,
        "not readily apparent",
        [(9, 0, 12), (3, 16, 12), (9, 32, 12), (20, 0, 12)],
        30,
    ),
    "initial opposite turn": (
        HO,
        "not readily apparent",
        [(9, 0, 12), (0.3, -9, 12), (9, 40, 12), (20, 0, 12)],
        30,
    ),
    "29 degree turn": (HO, "not readily apparent", make_dogleg(29), 30),
    "zigzag": (HO, "dithered", [(2, 0, 12), (7, 35, 12), *ZIGZAG, (20, 0, 12)], 60),
    "late turn": (HO, "acted late", [(26.5, 0, 12), (4, 85, 12), (9, 0, 12)], 120),
    "late overtaking": (
        TARGETS["OT-GW"],
        "acted late",
        [(24.5, 0, 12), (5, 85, 12), (20, 0, 12)],
        60,
    ),
    "speeding up": (GIVE_WAY, "not readily apparent", [(50, 0, 14.9)], 30),
    "small speed reduction": (GIVE_WAY, "not readily apparent", [(5, 0, 12), (50, 0, 9)], 30),
    "port turn": (HO, "turned to port", make_dogleg(-35), 30),
    "crossing ahead": (GIVE_WAY, "crossed ahead", [(50, 0, 12 * 6 / 5.1)], 30),
    "not standing on": (TARGETS["CR-SO"], "did not stand on", make_dogleg(35), 30),
}


@pytest.mark.parametrize("name", VIOLATING_TRACKS)
def test_violation_is_detected(name, score_legs):
    target, violation, legs, turn_rate = VIOLATING_TRACKS[name]
    case = score_legs(target, *legs, turn_rate=turn_rate)
    assert violation in get_violation_names(case)
    assert (case["passed"], case["seamanship"] < 1) == (False, True)
    assert f"target 1: {violation}" in case["reasons"]


def test_compliant_maneuvers_pass(score_legs):
    assert score_legs(HO, *make_dogleg(30))["passed"]
    assert score_legs(TARGETS["OT-GW"], *make_dogleg(-35))["passed"]
    assert score_legs(GIVE_WAY, (10, 0, 12), (12, 0, 6), (40, 0, 12))["passed"]
    # No action is required for a target that will pass outside the safe distance, on either side.
    assert score_legs((0.55, 6, 180, 12), (60, 0, 12))["passed"]
    # The turn for the first target also clears the second.
    assert score_legs(
        [HO, (0, 9, 180, 12)], (12, 0, 12), (6, 35, 12), (22, 0, 12), (6, -35, 12), (9, 0, 12)
    )["passed"]


def test_case_distances_times_and_grades(score_legs):
    good = score_legs(HO, *make_dogleg(30, duration=10), turn_rate=3600)
    assert good["min_distance_nm"] == pytest.approx(1, abs=0.01)
    assert good["detour_nm"] == pytest.approx(4 * (1 - np.cos(np.radians(30))), abs=0.005)
    assert good["extra_time_s"] == pytest.approx(good["detour_nm"] / 12 * 3600, abs=1)
    [small_turn] = score_legs(HO, *make_dogleg(15, duration=14))["grades"]
    assert small_turn == pytest.approx({"safety": 1, "timing": 1, "apparent": 0.5, "duty": 1})
    collision = score_legs(HO, (60, 0, 12))
    assert (collision["collided"], collision["seamanship"]) == (True, pytest.approx(0, abs=0.01))
    assert score_legs(HO, (10, 0, 12), (7, 35, 12), (40, 0, 12))["reasons"] == ["did not arrive"]
    # A track that ends before the CPA does not pass.
    assert not score_legs(HO, (10, 0, 12))["passed"]


@pytest.mark.parametrize(
    "overrides", [{}, {"env.max_targets": 3, "env.current_kn": 1.5, "env.current_deg": 70}]
)
def test_score_of_exported_tracks_matches_eval(overrides, cli, tmp_path):
    flags = [word for key, value in overrides.items() for word in ("--set", f"{key}={value}")]
    output_flags = "--episodes", 12, "--tracks", "t", "--json"
    means = cli("eval", "--controller", "vo", "--env", "ship", *output_flags, *flags).json
    rescored = cli("score", "t", "--json", *flags).json
    assert len(rescored.pop("cases")) == 12
    assert rescored == pytest.approx({name: means[name] for name in rescored}, abs=0.01)


def test_score_with_scenarios_matches_eval_cases(cli):
    imazu = "--scenario", "imazu", "--json"
    evaluated = cli("eval", "--controller", "vo", "--env", "ship", "--tracks", "t", *imazu).json
    for one, other in zip(evaluated["cases"], cli("score", "t", *imazu).json["cases"], strict=True):
        for key in "grades", "roles", "violations", "reasons":
            assert one.pop(key) == other.pop(key)
        assert one == pytest.approx(other, abs=0.01)


def test_spreadsheet_tracks_match_clean_tracks(cli, tmp_path):
    clean = simulate_tracks([HO], *make_dogleg(35))
    clean.to_csv(tmp_path / "clean.csv", index=False)
    saved = pd.concat([clean, clean[:9]]).sample(frac=1, random_state=0).rename(columns=str.upper)
    saved.assign(TIME_S=saved.TIME_S + 1000).to_csv(
        tmp_path / "saved.csv", sep=";", decimal=",", index=False
    )
    one, other = cli("score", "clean.csv", "saved.csv", "--json").json["cases"]
    assert one | {"name": "saved"} == other
    pd.concat([clean, clean[:1].assign(east_nm=1)]).to_csv(tmp_path / "two.csv", index=False)
    assert "two different rows for ship 0" in cli("score", "two.csv").err
    clean.query("ship == 1").to_csv(tmp_path / "none.csv", index=False)
    assert "has no own ship" in cli("score", "none.csv").err


SHIP_STATES = st.tuples(*[st.floats(-5000, 5000)] * 2, st.floats(0, 7), st.floats(0, 30))
RULES = build_rules(ShipSettings())[0]


@given(st.lists(st.tuples(SHIP_STATES, SHIP_STATES), min_size=20, max_size=20))
def test_two_ships_never_both_stand_on(pairs):
    ships = np.zeros(2, get_dtype(Ship))
    for pair in (pair for pair in pairs if pair[0][:2] != pair[1][:2]):
        for ship, (x, y, course, knots) in zip(ships, pair, strict=True):
            ship["x"], ship["y"] = x, y
            dynamics.set_ground_motion(ship, course, knots * KNOT, RULES)
        assert not all(
            is_stand_on(colregs.classify_role(*each, RULES)) for each in (ships, ships[::-1])
        )


EDGE_CASES = {
    "reciprocal to port": ("12,106", "-0.3,2.5,180,12,106,", "HO"),
    "reciprocal to starboard": ("12,106", "0.3,2.5,180,12,106,", "HO"),
    "at anchor": ("12,106", "-0.05,6,90,0,106,", "KC"),
    "fishing": ("12,106", "-2,6,90,4,30,Engaged in fishing", "KC"),
    "sailing up astern": ("8,106", "0,-2,0,14,30,8", "OT-SO"),
    "small": ("20,30", "-5,5,90,20,30,", "CR-SO"),
    "fast": ("12,106", "-9,3,90,36,60,", "CR-SO"),
    "starboard to starboard": ("12,106", "0.55,10,180,12,106,", "HO"),
    "slow overtaking": ("12,106", "0,1.5,0,10,106,", "OT-GW"),
}


@pytest.mark.parametrize(("controller", "env"), [("vo", "ship"), ("sbmpc", "helm")])
def test_controllers_pass_edge_cases_with_expected_roles(controller, env, tmp_path):
    rows = (
        f"{name},0,0,0,0,{own},\n{name},1,{target}\n"
        for name, (own, target, _) in EDGE_CASES.items()
    )
    (tmp_path / "s.csv").write_text(HEADER.strip() + ",length_m,status\n" + "".join(rows))
    cases = rlkit.evaluate(controller=controller, env=env, scenarios=tmp_path / "s.csv").cases
    assert {each["name"]: (*each["roles"], each["reasons"]) for each in cases} == {
        name: (role, []) for name, (*_, role) in EDGE_CASES.items()
    }
