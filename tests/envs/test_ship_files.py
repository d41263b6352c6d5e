import copy
import json

import numpy as np
import pandas as pd
import pytest

import rlkit
from rlkit.envs.ship.target_state import ROLE_NAMES
from rlkit.registry import make_batched
from rlkit.settings import apply_overrides
from tests.support import ROOT
from tests.support.ship_files import CSV, HEADER, SITUATION, make_waypoint

SHARED = ROOT.parent / "shared/data/ship"
needs_data = pytest.mark.skipif(not SHARED.exists(), reason="needs the files in ../shared/data")
VO = "eval", "--controller", "vo", "--env", "ship", "--json", "--scenario"


def evaluate_situation(cli, tmp_path, situation):
    (tmp_path / "s.json").write_text(json.dumps(situation))
    [case] = cli(*VO, "s.json", "--tracks", "t").json["cases"]
    return case, pd.read_csv(tmp_path / "t/episode_0.csv").set_index(["ship", "time_s"])


@needs_data
def test_dnv_roles_match_titles_in_argument_order(cli):
    paths = sorted(SHARED.glob("dnv/*.json"), reverse=True)
    cases = cli(*VO, *paths).json["cases"]
    assert [case["name"] for case in cases] == [path.stem for path in paths]
    assert [", ".join(case["roles"]) for case in cases] == [
        json.loads(p.read_text())["title"] for p in paths
    ]


@needs_data
def test_builtin_imazu_matches_published_table(cli):
    assert cli(*VO, "imazu").json == cli(*VO, SHARED / "imazu.csv").json


def test_spreadsheet_csv_matches_clean_csv(cli, tmp_path):
    (tmp_path / "clean.csv").write_text(CSV)
    saved = (
        CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n;;;;;\r\n").replace("_nm", "_NM")
    )
    (tmp_path / "saved.csv").write_bytes(("\ufeffMy encounters;;;;;\r\n" + saved).encode())
    cases = cli(*VO, "clean.csv", "saved.csv").json["cases"]
    assert cases[:2] == cases[2:]
    assert [(case["name"], case["roles"]) for case in cases[:2]] == [
        ("007", ["CR-GW"]),
        ("NA", ["HO"]),
    ]


def test_scenarios_with_150_and_zero_targets(cli, tmp_path):
    moored = "".join(f"fleet,{k},{3 + k % 10},{k // 10 - 8},0,0\n" for k in range(1, 151))
    (tmp_path / "s.csv").write_text(HEADER + "alone,0,0,0,77,9\nfleet,0,0,-6,0,12\n" + moored)
    alone, fleet = cli(*VO, "s.csv").json["cases"]
    assert (alone["passed"], alone["min_distance_nm"], alone["roles"]) == (True, None, [])
    assert (fleet["passed"], len(fleet["roles"])) == (True, 150)
    assert fleet["min_distance_nm"] == pytest.approx(3)


def test_ships_follow_multi_leg_routes(cli, tmp_path):
    own = [
        make_waypoint(0, 0, 10),
        make_waypoint(0, 3, 10),
        make_waypoint(-3, 3, 14),
        make_waypoint(-3, 12),
    ]
    target = [make_waypoint(5, 0, 6), make_waypoint(6, 0, 6), make_waypoint(6, 1, 12)]
    ships = {"ownShip": {"waypoints": own}, "targetShips": [{"waypoints": target}]}
    case, tracks = evaluate_situation(cli, tmp_path, ships)
    assert (case["passed"], case["violations"]) == (True, [])
    np.testing.assert_allclose(
        tracks.loc[0].iloc[-1][["east_nm", "north_nm", "speed_kn"]], [-3, 12, 14], atol=0.08
    )
    assert tracks.loc[0].east_nm.between(-3.15, 0.01).all()
    # Ten minutes east, then north at 12 knots, and on past the last waypoint.
    np.testing.assert_allclose(tracks.loc[1, 300], [5.5, 0, 90, 6], atol=0.02)
    np.testing.assert_allclose(
        tracks.loc[1, 2400][["east_nm", "north_nm", "speed_kn"]], [6, 5.9, 12], atol=0.03
    )


def test_route_turn_is_not_a_violation(cli, tmp_path):
    own = [make_waypoint(0, 0, 12), make_waypoint(0, 1, 12), make_waypoint(-6, 9, 12)]
    ships = {
        "ownShip": {"waypoints": own},
        "targetShips": [{"waypoints": [make_waypoint(-8, 8, 12), make_waypoint(0, 8)]}],
    }
    case, _ = evaluate_situation(cli, tmp_path, ships)
    assert (case["roles"], case["violations"], case["arrived"]) == (["CR-SO"], [], True)


def test_initial_state_and_leg_data_take_priority(cli, tmp_path):
    situation = copy.deepcopy(SITUATION)
    for point in situation["ownShip"]["waypoints"]:
        point["leg"]["data"] = {"sog": {"value": 14}}
    situation["targetShips"] = [
        {"initial": {**make_waypoint(3, 3), "sog": 7, "cog": 270, "heading": 260}}
    ]
    _, tracks = evaluate_situation(cli, tmp_path, situation)
    np.testing.assert_allclose(
        tracks.xs(0, level="time_s"), [[0, 0, 0, 14], [3, 3, 270, 7]], atol=0.03
    )


def test_projection_at_high_latitude_across_antimeridian(cli, tmp_path):
    def make_ship(*longitudes):
        return {
            "waypoints": [
                {"position": {"lat": 60, "lon": lon}, "leg": {"sog": 10}} for lon in longitudes
            ]
        }

    case, tracks = evaluate_situation(
        cli,
        tmp_path,
        {"ownShip": make_ship(179.9, -179.8), "targetShips": [make_ship(-179.9, 179.9)]},
    )
    assert (case["roles"], case["passed"]) == (["HO"], True)
    # A degree of longitude at 60 north is 55.80 km on WGS 84.
    assert tracks.loc[1, 0].east_nm == pytest.approx(0.2 * 55.80 / 1.852, abs=0.002)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ownShip": None}, "'ownShip' is missing"),
        ({"ownShip.initial.heading": 90}, "90 degrees off the course of the first leg"),
        ({"ownShip.initial.navStatus": "adrift"}, "navStatus = 'adrift'"),
        ({"ownShip.initial.position": {"latitude": 1, "longitude": 1}}, "schema version 0.2"),
        ({"ownShip.waypoints": []}, "ownShip has no position"),
        ({"ownShip.waypoints": [make_waypoint(0, 0), make_waypoint(0, 1)]}, "ownShip has no speed"),
        ({"ownShip.waypoints": [make_waypoint(0, 0, 5)]}, "ownShip has no course"),
        (
            {"ownShip.waypoints": [make_waypoint(0, 0, 0), make_waypoint(0, 1, 0)]},
            "at least 0.5 knots",
        ),
        (
            {"ownShip.waypoints": [make_waypoint(0, 95 * 60, 5)]},
            "ownShip.waypoints.0.position.lat = 95",
        ),
        ({"ownShip.waypoints": [make_waypoint(0, 0, float("nan"))]}, "leg.sog = nan"),
        ({"ownShip.waypoints": [{"position": {"lat": 0}}]}, "position.lon' is missing"),
        ({"ownShip.static.dimensions.length": -5}, "dimensions.length = -5"),
        ({"ownShip.static.initDelay": 15}, "initDelay"),
        (
            {"targetShips": [{"waypoints": [make_waypoint(3000, 0, 5), make_waypoint(0, 0)]}]},
            "targetShips.0 has a position over",
        ),
    ],
)
def test_invalid_situation_reports_file_and_field(overrides, message, cli, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(apply_overrides(SITUATION, overrides)))
    status, out, err = cli(*VO, "imazu", "bad.json", "--tracks", "t")
    assert (status, out) == (2, "")
    assert "bad.json" in err
    assert message in err
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{", "not valid JSON"),
        (
            "a.json",
            json.dumps(SITUATION).replace("targetShips", "targets"),
            "name it 'targetShips'",
        ),
        ("a.json", "[]", "should be a table"),
        ("a.csv", CSV.replace(",speed_kn", ""), "Missing: speed_kn"),
        ("a.csv", CSV.replace("12.5", "NaN"), "line 3: speed_kn = 'NaN'"),
        ("a.csv", CSV.replace("12.5", "-1"), "line 3: speed_kn = '-1' should be from 0"),
        ("a.csv", CSV.replace("315", ""), "line 3: course_deg is empty"),
        ("a.csv", CSV.replace("NA,0", "NA,2"), "case NA has no own ship"),
        ("a.csv", CSV.replace("NA,0", "NA,1"), "appears twice in case NA"),
    ],
)
def test_invalid_scenario_file_reports_cause(name, text, message, cli, tmp_path):
    (tmp_path / name).write_text(text)
    status, out, err = cli(*VO, name)
    assert (status, out) == (2, "")
    assert name in err
    assert message in err


def test_moored_target_stays_stationary_with_targets_give_way(cli, tmp_path):
    (tmp_path / "s.csv").write_text(HEADER + "1,0,0,-6,0,12\n1,1,0.1,0,90,0\n")
    flags = "--set", "env.targets_give_way=true", "--tracks", "t"
    assert cli(*VO, "s.csv", *flags).json["pass_rate"] == 1
    moored = pd.read_csv(tmp_path / "t/episode_0.csv").query("ship == 1")
    assert (moored[["east_nm", "north_nm", "speed_kn"]] == [0.1, 0, 0]).all(axis=None)


def test_read_situation_without_targets_or_with_anchored_target(cli, tmp_path):
    anchored = {"waypoints": [make_waypoint(0, 4)], "initial": {"navStatus": "At anchor"}}
    for name, targets in ("alone", {}), ("anchored", {"targetShips": [anchored]}):
        (tmp_path / f"{name}.json").write_text(
            json.dumps({"ownShip": SITUATION["ownShip"], **targets})
        )
    cases = cli(*VO, "alone.json", "anchored.json").json["cases"]
    assert [(case["roles"], case["passed"]) for case in cases] == [([], True), (["KC"], True)]


def test_route_turn_to_port_toward_target_is_a_violation(tmp_path):
    own = [make_waypoint(0, 0, 14), make_waypoint(0, 3, 14), make_waypoint(-6, 9, 14)]
    target = [make_waypoint(-6, 6, 14), make_waypoint(8, 6, 14)]
    situation = {"ownShip": {"waypoints": own}, "targetShips": [{"waypoints": target}]}
    (path := tmp_path / "s.json").write_text(json.dumps(situation))
    reasons = [
        rlkit.evaluate(controller=name, env=env, scenarios=path).cases[0]["reasons"]
        for name, env in (("hold-course", "ship"), ("vo", "ship"), ("sbmpc", "helm"))
    ]
    assert ("target 1: turned to port" in reasons[0], *reasons[1:]) == (True, [], [])


def test_scenario_file_starts_are_perturbed_and_keep_roles(tmp_path):
    (tmp_path / "s.csv").write_text(CSV)
    (tmp_path / "t.json").write_text(json.dumps(SITUATION))
    env = make_batched("helm", 60, starts=[tmp_path / "s.csv", tmp_path / "t.json"])
    env.reset(env.all_ids, range(60))
    targets = env.state.targets[:, 0, 1]
    roles = {(env.scenarios[k].name, ROLE_NAMES[role]) for k, role in enumerate(targets["role"])}
    assert roles == {("007", "CR-GW"), ("NA", "HO"), ("t", "HO")}
    assert len(set(env.state.ships["heading"][:, 1])) == 60
    with pytest.raises(rlkit.InputError, match="Did you mean 'imazu'"):
        make_batched("helm", 1, starts="imazo")
