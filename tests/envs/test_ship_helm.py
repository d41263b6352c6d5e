import numpy as np
import pytest

import rlkit
from rlkit.envs.ship.helm.orders import ORDERS
from rlkit.envs.ship.settings import HelmPenalties
from rlkit.registry import make_batched
from rlkit.runner.rollout import run_episodes
from tests.support.ship_files import TARGETS, make_env

ORDER = {name: index for index, name in enumerate(ORDERS)}


def start_episode(*targets, **settings):
    env = make_env("helm", *targets, **settings)
    return env, dict(zip(env.observation_names, env.reset(env.all_ids)[0], strict=True))


def get_allowed_orders(env):
    return {
        name
        for name, is_allowed in zip(ORDERS, env.get_action_masks(env.all_ids)[0], strict=True)
        if is_allowed
    }


@pytest.mark.parametrize("name", ORDERS)
def test_order_reaches_course_and_speed(name):
    env, _ = start_episode((50, 50, 0, 12))
    for _ in range(20):
        env.step([ORDER[name]], env.all_ids)
    _, _, course, knots = env.info(env.all_ids)["ships"][0, 0]
    assert (course, knots) == pytest.approx((ORDERS[name][0] % 360, 12 * ORDERS[name][1]), abs=0.01)


def test_action_mask_enforces_colregs():
    assert get_allowed_orders(start_episode(TARGETS["CR-SO"])[0]) == {"follow_route"}
    assert get_allowed_orders(start_episode(TARGETS["OT-GW"])[0]) == set(ORDERS)
    env, _ = start_episode(TARGETS["HO"])
    assert get_allowed_orders(env) == set(ORDERS) - {"port_35", "port_70"}
    env.step([ORDER["starboard_70"]], env.all_ids)
    assert get_allowed_orders(env) == {"starboard_70", "starboard_105"}


def test_observation_sorts_eight_targets_by_urgency():
    tcpa_minutes = [20, 5, 35, 10, 25, 15, 45, 30, 40]
    _, features = start_episode(*[(0.2, -6 + 0.4 * minutes, 180, 12) for minutes in tcpa_minutes])
    minutes = [(1200 / features[f"target_{k}_soonness"] - 600) / 60 for k in range(1, 9)]
    assert minutes == pytest.approx(sorted(tcpa_minutes)[:8], abs=0.01)
    # They pass 0.2 NM to starboard, where 0.5 NM is required.
    assert (features["target_1_miss"], features["target_1_head_on"]) == pytest.approx((-0.2, 1))
    assert not any(v for name, v in start_episode(TARGETS["HO"])[1].items() if "target_2" in name)


class NoisyController:
    def __init__(self, env):
        self.env, self.generator = env, np.random.default_rng(0)
        self.expert = env.controllers["sbmpc"](env, None)

    def act(self, ids, deterministic=True):
        is_random = self.generator.random(len(ids)) < 0.05
        return np.where(
            is_random, self.generator.integers(len(ORDERS), size=len(ids)), self.expert.act(ids)
        )


def test_failure_penalty_matches_score():
    only_failure = {name: 0 for name in HelmPenalties.model_fields if name != "failure"}
    env = make_batched("helm", 100, max_targets=3, penalties=only_failure)
    outcomes = list(run_episodes(env, NoisyController(env), range(100), record=True))
    passed = [each.episode.verdict.passed for each in outcomes]
    assert 20 < sum(passed) < 80
    assert [each.success for each in outcomes] == passed
    assert [each.episode_return for each in outcomes] == [2 * (each - 1) for each in passed]


def test_imazu_pass_rates_of_sbmpc_and_hold_course():
    rates = [
        rlkit.evaluate(controller=name, env="helm", scenarios="imazu").task_scores["pass_rate"]
        for name in ("sbmpc", "hold-course")
    ]
    assert rates == [1, 0]


@pytest.mark.long
def test_ship_helm_learns(tmp_path):
    result = rlkit.train("ship-helm", steps=3_000_000, out=tmp_path, progress=False)
    assert result.evaluation.task_scores["pass_rate"] >= 0.7
