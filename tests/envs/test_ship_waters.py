"""Land, channels, current and sensors."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely

import rlkit
from benchmarks.synthetic_ais import ORIGIN, make_island, make_ring, write_land
from rlkit.envs.ship import shore
from rlkit.envs.ship.charts import get_chart_around
from rlkit.envs.ship.settings import KNOT, NM
from rlkit.registry import make_batched
from tests.support.ship_files import HEADER, simulate_tracks

CONTROLLERS = [("vo", "ship"), ("sbmpc", "helm")]


def make_box(west, south, east, north):
    return make_ring((west, south), (east, south), (east, north), (west, north))


def evaluate_controller(directory, controller, env, *polygons, target="", **settings):
    (directory / "s.csv").write_text(HEADER + "s,0,0,-6,0,12\n" + target)
    if polygons:
        settings |= {"land": write_land(directory / "land.json", *polygons), "origin": ORIGIN}
    return rlkit.evaluate(
        controller=controller, env=env, scenarios=directory / "s.csv", overrides={"env": settings}
    )


@pytest.mark.parametrize(("controller", "env"), CONTROLLERS)
def test_controller_avoids_island_that_grounds_hold_course(controller, env, tmp_path):
    island = [make_island(0, 0, 0.6)]
    holding = evaluate_controller(tmp_path, "hold-course", env, island)
    assert (
        holding.cases[0]["reasons"],
        holding.failure_rate,
        holding.task_scores["grounding_rate"],
    ) == (
        ["grounded"],
        1,
        1,
    )
    assert evaluate_controller(tmp_path, controller, env, island).cases[0]["reasons"] == []


def test_grounding_uses_exact_polygons_and_holes(tmp_path):
    def runs_aground(*polygons):
        return evaluate_controller(tmp_path, "hold-course", "helm", *polygons).cases[0]["grounded"]

    assert runs_aground([make_box(-1, 0.05, 1, 0.051)])
    assert not runs_aground([make_box(0.002, -1, 1, 1)])
    assert not runs_aground([make_box(-20, -20, 20, 20), make_box(-4, -8, 4, 8)])


def test_grid_never_overestimates_land_distance(tmp_path):
    land = write_land(
        tmp_path / "l.json",
        [make_island(0, 0, 3), make_island(0, 0, 1)],
        [make_box(-5, 4, 5, 4.001)],
    )
    chart = get_chart_around(np.array([[-2, -2], [2, 2]]) * NM, str(land), ORIGIN)
    (grid,), cells = chart.distance_field
    points = np.random.default_rng(0).uniform(-6, 6, (500, 2)) * NM
    errors = shapely.distance(chart.land, shapely.points(points)) - [
        shore.get_land_distance(grid, cells, *p) for p in points
    ]
    assert 0 <= errors.min() <= errors.max() < 3 * grid.cell_size


@pytest.mark.parametrize(("controller", "env"), CONTROLLERS)
def test_starboard_turn_not_required_without_sea_room(controller, env, tmp_path):
    coast, oncoming = [make_box(0.25, -20, 9, 20)], "s,1,0,6,180,12\n"
    [case] = evaluate_controller(tmp_path, controller, env, coast, target=oncoming).cases
    assert (case["roles"], case["reasons"]) == (["HO"], [])


def test_channel_side_violation(tmp_path):
    simulate_tracks([], (60, 0, 12)).to_csv(tmp_path / "t.csv", index=False)

    def get_violations(port, starboard):
        land = write_land(
            tmp_path / f"{port}.json", [make_box(-9, -9, port, 9)], [make_box(starboard, -9, 9, 9)]
        )
        return rlkit.score(
            tmp_path / "t.csv", overrides={"env": {"land": land, "origin": ORIGIN}}
        ).cases[0]["violations"]

    assert get_violations(-1.5, 0.5) == get_violations(-1, 1) == get_violations(-0.6, 5) == []
    assert get_violations(-0.5, 1.5) == ["left her side of the channel"]


def test_random_scenarios_stay_in_water(tmp_path):
    islands = write_land(
        tmp_path / "l.json", *[[make_island(e, n, 3)] for e, n in [(0, 0), (9, 7), (-8, -9)]]
    )
    for settings in {"channel_nm": 2}, {"land": islands}:
        env = make_batched("helm", 30, max_targets=3, **settings)
        env.reset(env.all_ids, range(30))
        for _ in range(50):
            step = env.step(np.zeros(30, int), env.all_ids)
            for episode, ships in zip(env.state.episodes, env.state.ships, strict=True):
                positions = ships[: episode["ship_count"]][["x", "y"]].tolist()
                assert (
                    min(
                        shore.get_land_distance(episode["grid"], env.state.cells, *each)
                        for each in positions
                    )
                    > 0
                )
        assert not step.terminated.any()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {"type": "Polygon", "coordinates": [make_ring((0, 0), (1, 1), (1, 0), (0, 1))]},
            "invalid polygon: Self-intersection",
        ),
        (
            {"type": "MultiPolygon", "coordinates": [[[[11, 56], [11, 57]]]]},
            "coordinates.0 should be rings",
        ),
        (
            {"type": "Polygon", "coordinates": [[[0, 0], [9e5, 0], [0, 9e5], [0, 0]]]},
            "not in degrees",
        ),
        ({"type": "LineString", "coordinates": [[11, 56], [11, 57]]}, "which side is land"),
        ({"type": "FeatureCollection", "features": []}, "contains no Polygon"),
        ([1, 2], "is not GeoJSON"),
    ],
)
def test_invalid_land_reports_cause(content, message, cli, tmp_path):
    (tmp_path / "land.json").write_text(json.dumps(content))
    status, _, err = cli(
        "eval", "--controller", "vo", "--env", "ship", "--set", "env.land=land.json"
    )
    assert (status, "land.json" in err, message in err) == (2, True, True), err


def test_csv_scenario_with_land_requires_origin(tmp_path):
    with pytest.raises(rlkit.InputError, match=r"Set env\.origin"):
        evaluate_controller(
            tmp_path, "vo", "ship", land=write_land(tmp_path / "l.json", [make_island(0, 0, 1)])
        )


def test_current_causes_crab_angle_and_drift(tmp_path):
    current = {"current_kn": 2, "current_deg": 90}
    (tmp_path / "s.csv").write_text(HEADER + "s,0,0,-6,0,12\ns,1,3,0,0,0\n")
    rlkit.evaluate(
        controller="hold-course",
        env="helm",
        scenarios=tmp_path / "s.csv",
        tracks=tmp_path / "t",
        overrides={"env": current},
    )
    own, anchored = (rows for _, rows in pd.read_csv(tmp_path / "t/episode_0.csv").groupby("ship"))
    expected = [0, 12, 360 - np.degrees(np.arctan(2 / 12))]
    np.testing.assert_allclose(
        own[["east_nm", "speed_kn", "heading_deg"]], [expected] * len(own), atol=1e-3
    )
    assert (anchored.east_nm == 3).all()
    env = make_batched("helm", 1, **current)
    env.reset(env.all_ids, [0])
    for _ in range(30):
        env.step([9], env.all_ids)
    np.testing.assert_allclose(env.info(env.all_ids)["ships"][0, 0, 2:], [90, 2], atol=1e-3)


def test_sensor_noise_affects_only_observations():
    noise = {"position_noise_nm": 0.02, "velocity_noise_kn": 0.3}
    noisy, exact = (make_batched("helm", 400, **each) for each in (noise, {}))
    steps = []
    for env in noisy, exact:
        env.reset(env.all_ids, range(400))
        steps.append([env.step(np.zeros(400, int), env.all_ids) for _ in range(10)][-1])
    np.testing.assert_equal(noisy.info(noisy.all_ids)["ships"], exact.info(exact.all_ids)["ships"])
    np.testing.assert_equal(steps[0].rewards, steps[1].rewards)
    assert (steps[0].observations != steps[1].observations).any(1).all()
    sensed, actual = noisy.state.sensed_ships[:, 1], noisy.state.ships[:, 1]
    deviations = (sensed["x"] - actual["x"]).std() / NM, (sensed["vy"] - actual["vy"]).std() / KNOT
    assert deviations == pytest.approx((0.02, 0.3), rel=0.1)


def test_action_mask_prevents_grounding():
    def count_groundings(uses_mask):
        env = make_batched("helm", 100, channel_nm=2, current_kn=1, current_deg=45)
        env.reset(active_ids := env.all_ids, range(100))
        generator = np.random.default_rng(0)
        for _ in range(40):
            priorities = generator.random((len(active_ids), 10)) + uses_mask * env.get_action_masks(
                active_ids
            )
            active_ids = active_ids[~env.step(priorities.argmax(1), active_ids).terminated]
        return 100 - len(active_ids)

    assert count_groundings(True) <= 2 < 30 < count_groundings(False)
