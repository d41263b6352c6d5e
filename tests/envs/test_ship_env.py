import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import rlkit
from rlkit.envs.ship.planning import orders
from rlkit.envs.ship.settings import KNOT, NM
from rlkit.envs.ship.target_state import ROLE_NAMES, Stage
from rlkit.registry import make_batched
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.rollout import run_episodes
from rlkit.runs.directory import RunDirectory
from tests.support import ROOT
from tests.support.ship_files import OWN, TARGETS, make_env


def start_episode(*targets, **settings):
    env = make_env("ship", *targets, **settings)
    return env, env.reset(env.all_ids)[0]


def step_reward_terms(env, action):
    return dict(zip(env.reward_names, env.step([action], env.all_ids).reward_terms[0], strict=True))


def test_study_observation_has_seven_values():
    _, observation = start_episode(TARGETS["CR-GW"], rules="study")
    np.testing.assert_allclose(observation, [0, 0, 1, 6 / 4, 6 / 4, -1, -1], atol=1e-6)


@pytest.mark.parametrize("role", TARGETS)
def test_study_rule_breach_penalty_by_role(role):
    breaches = [
        step_reward_terms(start_episode(TARGETS[role], rules="study")[0], a)["rule_breach"]
        for a in range(3)
    ]
    assert breaches == {"OT-GW": [0, 0, 0], "CR-SO": [0, -4, -4], "OT-SO": [0, -4, -4]}.get(
        role, [0, 0, -4]
    )


@pytest.mark.parametrize("rules", ["study", "colregs"])
@pytest.mark.parametrize("role", TARGETS)
def test_stage_penalties_by_role(role, rules):
    env, _ = start_episode(TARGETS[role], rules=rules)
    penalties = set()
    for _ in range(180):
        terms = step_reward_terms(env, orders.FOLLOW_ROUTE)
        penalties.add(
            (int(env.state.targets[0, 0, 1]["stage"]), terms["stage_c"], terms["stage_d"])
        )
    is_exempt = rules == "study" and role.endswith("SO")
    assert penalties == {
        (0, 0, 0),
        (1, 0, 0),
        (2, 0 if is_exempt else -16, 0),
        (3, 0, 0 if is_exempt else -64),
    }


@pytest.mark.parametrize(
    ("rules", "stage"), [("study", Stage.BLOCKING), ("colregs", Stage.WATCHING)]
)
def test_stand_on_ship_is_released_at_stage(rules, stage):
    env, _ = start_episode(TARGETS["CR-SO"], rules=rules, release="stage")
    while env.state.targets[0, 0, 1]["stage"] < stage:
        assert env.state.obligations[0, 0]["stand_on"]
        step_reward_terms(env, orders.FOLLOW_ROUTE)
    assert step_reward_terms(env, orders.AVOID_TO_STARBOARD)["rule_breach"] == 0
    assert step_reward_terms(env, orders.AVOID_TO_PORT)["rule_breach"] == (
        0 if rules == "study" else -4
    )


def test_give_way_role_overrides_stand_on_role():
    env, _ = start_episode(TARGETS["CR-SO"], TARGETS["HO"])
    assert step_reward_terms(env, orders.AVOID_TO_STARBOARD)["rule_breach"] == 0


def test_route_penalty_is_in_nautical_miles():
    env, _ = start_episode(TARGETS["CR-GW"], TARGETS["HO"], rules="study")
    for _ in range(60):
        terms = step_reward_terms(env, orders.AVOID_TO_STARBOARD)
    east, _, _, knots = env.info(env.all_ids)["ships"][0, 0]
    assert east > 0.05
    assert terms["route"] == pytest.approx(-east - (12 - knots) * 10 / 3600)


def test_urgent_target_selected_by_stage_then_tcpa():
    far, imminent, near_receding = (0, 14, 180, 12), (3, -3, 270, 12), (1, -6, 90, 12)
    assert start_episode(far, imminent)[0].state.obligations[0, 0]["urgent_index"] == 2
    assert start_episode(near_receding, imminent)[0].state.obligations[0, 0]["urgent_index"] == 1


def test_nearest_planner_clears_targets_on_requested_side():
    env = make_batched("ship", 200, min_targets=3, max_targets=3, planner="nearest")
    env.reset(env.all_ids, range(200))
    cleared_count = 0
    for episode, ships, targets in zip(
        env.state.episodes, env.state.ships, env.state.targets[:, 0], strict=True
    ):
        for action, side in (1, 1), (2, -1):
            turn, speed = (
                episode["turns"][action],
                episode["speed_fractions"][action] * ships[0]["speed"],
            )
            assert round(np.degrees(side * turn), 6) in range(0, 91, 5)
            if episode["margins"][action] >= 1:
                cleared_count += 1
                positions = ships["x"][1:] + 1j * ships["y"][1:]
                velocities = 1j * (
                    ships["speed"][1:] * np.exp(-1j * ships["heading"][1:])
                    - speed * np.exp(-1j * turn)
                )
                nearest = np.abs(positions + np.arange(0, 20_000, 5)[:, None] * velocities).min(0)
                assert (nearest >= targets["clearance"][1:] - 1e-6).all()
    assert cleared_count > 350


def test_imazu_results_of_hold_course_and_vo():
    holding, avoiding = (
        rlkit.evaluate(controller=name, env="ship", scenarios="imazu", progress=False).cases
        for name in ("hold-course", "vo")
    )
    assert [case["name"] for case in holding] == [str(number) for number in range(1, 23)]
    assert all(case["collided"] and case["min_distance_nm"] < 0.001 for case in holding)
    assert all(case["arrived"] and abs(case["detour_nm"]) < 1e-9 for case in holding)
    assert all(case["passed"] and case["min_distance_nm"] > 0.55 for case in avoiding)
    assert [case["name"] for case in holding if all(r.endswith("SO") for r in case["roles"])] == [
        "4"
    ]


def test_episode_truncates_at_time_limit_factor():
    env, _ = start_episode(TARGETS["HO"])
    env.state.ships[0, 0]["y"] -= 20 * NM
    truncations = [env.step([0], env.all_ids).truncated[0] for _ in range(540)]
    assert truncations == [False] * 539 + [True]


def test_random_scenarios_are_risky_and_cover_all_roles():
    env = make_batched("ship", 2000)
    env.reset(env.all_ids, range(2000))
    targets = env.state.targets[:, 0, 1]
    assert np.bincount(targets["role"])[1:] / 2000 == pytest.approx([0.2] * 5, abs=0.03)
    assert targets["range"].min() >= 2 * NM
    assert targets["dcpa"].max() <= 0.3 * NM
    assert 50 <= env.state.ships["length"].min() < 52 < 198 < env.state.ships["length"].max() <= 200


def test_perturbed_imazu_cases_keep_roles_and_tcpa():
    env = make_batched("ship", 200, starts="imazu")
    env.reset(env.all_ids, range(200))
    targets = env.state.targets[:, 0, 1]
    roles = {(env.scenarios[k].name, ROLE_NAMES[role]) for k, role in enumerate(targets["role"])}
    assert roles == {("1", "HO"), ("2", "CR-GW"), ("3", "OT-GW"), ("4", "CR-SO")}
    assert len(set(env.state.ships["heading"][:, 1])) == 200
    np.testing.assert_allclose(targets["tcpa"], 1800, atol=1)


def test_targets_give_way():
    for role in "CR-SO", "HO", "OT-SO":
        env = make_env("ship", TARGETS[role], targets_give_way=True)
        [outcome] = run_episodes(env, env.controllers["hold-course"](env, None), [0], record=True)
        assert outcome.episode.verdict.passed


@pytest.mark.parametrize("settings", [{}, {"targets_give_way": True, "position_noise_nm": 0.02}])
def test_growing_state_preserves_other_envs(settings):
    single, batch = make_batched("ship", 1, **settings), make_batched("ship", 2, **settings)
    single.reset(single.all_ids, [5])
    batch.reset(batch.all_ids, [5, 6])
    batch.reset(batch.all_ids[1:], options={"case": 22})
    for _ in range(20):
        np.testing.assert_equal(single.step([1], single.all_ids), batch.step([1], single.all_ids))


def test_reset_option_selects_case():
    _, info = gym.make("rlkit/ShipEncounter-v0").reset(options={"case": 2})
    np.testing.assert_allclose(info["ships"], [OWN, TARGETS["CR-GW"]], atol=1e-9)


def test_eval_writes_tracks_figure_and_animation(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rlkit.envs.ship.graphics.animation._FRAME_COUNT", 9)
    flags = "--tracks", "t", "--picture", "grid.png", "--animation", "one.gif", "--json"
    cases = cli("eval", "--controller", "vo", "--env", "ship", "--scenario", "imazu", *flags).json[
        "cases"
    ]
    for case, path in zip(cases, sorted((tmp_path / "t").iterdir()), strict=True):
        table = pd.read_csv(path)
        assert list(table) == ["time_s", "ship", "east_nm", "north_nm", "course_deg", "speed_kn"]
        assert table["course_deg"].between(0, 360, inclusive="left").all()
        positions = table.assign(at=table.east_nm + 1j * table.north_nm).pivot(
            index="time_s", columns="ship", values="at"
        )
        assert (np.diff(positions.index) == 10).all()
        ranges = np.abs(positions.to_numpy()[:, 1:] - positions.to_numpy()[:, :1])
        assert ranges.min() == pytest.approx(case["min_distance_nm"], abs=0.002)
    assert Image.open(tmp_path / "grid.png").size == (1980, 1420)
    assert Image.open(tmp_path / "one.gif").n_frames == 9


def test_training_env_yields_to_overrides(cli, tmp_path):
    assert load_recipe("ship-dqn").get_training_env_config().max_targets == 3
    assert (
        load_recipe("ship-dqn", {"env.max_targets": 2}).get_training_env_config().max_targets == 2
    )
    assert load_recipe("ship-dqn", {"env.id": "CartPole-v1"}).training_env is None
    assert (
        "training_env.max_target"
        in cli("train", "ship-dqn", "--set", "training_env.max_target=2").err
    )


@pytest.mark.long
def test_ship_dqn_learns(tmp_path):
    result = rlkit.train("ship-dqn", steps=2_000_000, out=tmp_path, progress=False)
    assert result.evaluation.task_scores["pass_rate"] >= 0.9
    assert result.evaluation.task_scores["collision_rate"] == 0


@pytest.mark.parametrize("name", ["colregs", "study", "give_way"])
def test_format_2_run_keeps_legacy_behavior(name):
    """Compare with values that release 0.3.0 computed."""
    expected = json.loads((ROOT / "tests/data/format-2/ship.json").read_text())[name]
    saved = RunDirectory.open(ROOT / "tests/data/format-2/dqn").read_recipe()["env"]
    del saved["id"], saved["max_episode_steps"]
    # `rules="study"` is unchanged without a migration.
    env = make_batched("ship", 4, **({} if name == "study" else saved) | expected["settings"])
    env.reset(env.all_ids, range(4))
    returns, controller = 0, env.controllers["vo"](env, None)
    for time in range(150):
        actions = controller.act(env.all_ids) if time % 7 else np.full(4, time % 3)
        step = env.step(actions, env.all_ids)
        returns += step.rewards
    np.testing.assert_allclose(step.observations, expected["observations"], atol=2e-5)
    np.testing.assert_allclose(returns, expected["returns"], atol=2e-5)


def test_vo_makes_one_large_turn_at_constant_speed(tmp_path):
    rlkit.evaluate(controller="vo", env="ship", scenarios="imazu", tracks=tmp_path, progress=False)
    for case in range(3):
        own = pd.read_csv(tmp_path / f"episode_0{case}.csv").query("ship == 0")
        turn = (own.course_deg + 180) % 360 - 180
        outward = np.diff((turn > 30).astype(int))
        assert ((outward > 0).sum(), turn.min() > -41, own.speed_kn.min()) == (1, True, 12)


def test_overtime_ends_after_one_hour():
    env, _ = start_episode((0.55, -6, 0, 12))
    # The target is alongside at equal speed, so the own ship cannot rejoin its route.
    env.state.ships[0, 0]["x"] = 1.2 * NM
    steps = 1
    while not (step := env.step([orders.AVOID_TO_STARBOARD], env.all_ids)).terminated[0]:
        steps += 1
    assert (steps, step.success[0], step.truncated[0]) == (pytest.approx(720, abs=10), False, False)


def test_custom_hull_applies_to_own_ship():
    tanker = {"length": 320, "beam": 58, "speed_kn": 15, "nomoto_gain": 0.04, "nomoto_lag": 200}
    env = make_batched("ship", 50, hull=tanker, starts="mixed")
    env.reset(env.all_ids, range(50))
    own, target = env.state.ships[:, 0], env.state.ships[:, 1]
    is_random = [env.scenarios[index].is_random for index in range(50)]
    assert ((own["length"] == 320).all(), target["length"].max() <= 200) == (True, True)
    np.testing.assert_allclose(
        own[is_random][["agility", "beam"]].tolist(), [[1, 58]] * sum(is_random)
    )
    np.testing.assert_allclose(own[is_random]["speed"], 15 * KNOT)
    assert env.settings.hull.blocking_fore == pytest.approx(594 * 320 / 106)
    saved = load_recipe("ship-dqn").to_dict()
    longer = load_recipe(saved, {"env.hull.length": 212}).make_env(1)
    assert longer.settings.hull.blocking_fore == 2 * 594


def test_planner_keeps_required_order():
    env, _ = start_episode((0, -1, 180, 12))
    step_reward_terms(env, orders.AVOID_TO_STARBOARD)
    penalties = [step_reward_terms(env, orders.FOLLOW_ROUTE)["violation"] for _ in range(12)]
    assert (set(penalties), env.info(env.all_ids)["ships"][0, 0, 2] > 30) == ({-32}, True)
