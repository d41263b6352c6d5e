"""Check each study's verdicts on synthetic results that cover every outcome."""

from types import SimpleNamespace

import numpy as np
import pytest

from rlkit.experiments import crane, lake, ship, warehouse
from rlkit.experiments.warehouse import BY_F, BY_K
from rlkit.reports.report import Report

YES, NO, INCONCLUSIVE = "reproduced", "not reproduced", "inconclusive"
SEED_NOISE = np.linspace(-0.02, 0.02, 5)


@pytest.fixture
def get_verdicts(tmp_path):
    def evaluate_claims(add_claims, *results):
        report = Report("Synthetic")
        add_claims(report, *results)
        return [claim["verdict"] for claim in report.write(tmp_path).claims]

    return evaluate_claims


def make_crane_run(noise, returns, spread, length, failure):
    """Return a fake `Run` with two constant episodes in each sixth of its training."""

    def get_episode_values(column, after, until):
        mean_return = np.broadcast_to(returns, 6)[round(after) : round(until)].mean()
        return {
            "return": mean_return + noise + (spread + noise) * np.array([-1, 1]),
            "length": np.full(2, length + noise),
            "failure": np.full(2, failure + noise),
            "terminated": np.ones(2),
        }[column]

    return SimpleNamespace(steps=6, between=get_episode_values)


def make_crane_runs(variant="", **overrides):
    """Return runs that satisfy all claims. `alone={"length": 9}` overrides one arm."""
    defaults = {"returns": 2, "spread": 2, "length": 300, "failure": 0.1}
    light = {"returns": [2, 2, 2, 2, 2, 4], "length": 200}
    alone = crane.PPO_ONLY + variant * (variant == crane.LOOSE_TOLERANCES)
    arms = {
        "alone": (alone, {"returns": 0, "length": 100, "failure": 0.8}),
        "quarter": (f"GAIL 0.25{variant}", light),
        "half": (f"GAIL 0.5{variant}", light),
        "three_quarters": (f"GAIL 0.75{variant}", {}),
        "full": (f"GAIL 1.0{variant}", {"returns": [2, 2, 3, 3, 2, 2], "spread": 1}),
    }
    return {
        name: [
            make_crane_run(noise, **defaults | arm_values | overrides.get(key, {}))
            for noise in SEED_NOISE
        ]
        for key, (name, arm_values) in arms.items()
    }


@pytest.mark.parametrize("variant", ["", crane.ALTERNATIVE_REWARD])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [YES, YES, YES, YES]),
        ({"alone": {"returns": [3, 0, 0, 0, 0, 0]}}, [NO, YES, YES, YES]),
        ({"alone": {"returns": [2, 0, 0, 0, 0, 0]}}, [INCONCLUSIVE, YES, YES, YES]),
        ({"alone": {"length": 250}}, [YES, NO, YES, YES]),
        ({"alone": {"failure": 0.02}}, [YES, NO, YES, YES]),
        ({"alone": {"failure": 0.1}}, [YES, INCONCLUSIVE, YES, YES]),
        ({"full": {"returns": 1}}, [YES, YES, NO, YES]),
        ({"full": {"spread": 3}}, [YES, YES, NO, YES]),
        ({"full": {"returns": 2}}, [YES, YES, INCONCLUSIVE, YES]),
        ({"half": {"returns": 1}}, [YES, YES, YES, NO]),
        ({"quarter": {"length": 400}}, [YES, YES, YES, NO]),
        ({"three_quarters": {"length": 200}}, [YES, YES, YES, INCONCLUSIVE]),
    ],
)
def test_crane_claim_verdicts(overrides, expected, variant, get_verdicts):
    assert (
        get_verdicts(crane.add_claims, make_crane_runs(variant, **overrides), variant) == expected
    )


@pytest.mark.parametrize(("returns", "expected"), [(0, YES), (2, INCONCLUSIVE), (3, NO)])
def test_crane_tolerance_check_verdict(returns, expected, get_verdicts):
    runs = make_crane_runs(crane.LOOSE_TOLERANCES, alone={"returns": returns})
    assert get_verdicts(crane.add_claims, runs, crane.LOOSE_TOLERANCES) == [expected]


def make_imazu_scores(passed, collided):
    """Convert per-seed counts out of 22 cases to rates."""
    return {"pass_rate": np.divide(passed, 22), "collision_rate": np.divide(collided, 22)}


@pytest.mark.parametrize("rules", ship.RULES)
@pytest.mark.parametrize(
    ("passed", "collided", "expected"),
    [
        ([22] * 5, [0] * 5, [YES, YES]),
        ([21] * 5, [0] * 5, [YES, NO]),
        ([22, 22, 22, 21, 20], [0] * 5, [YES, INCONCLUSIVE]),
        # A few outlier seeds must not reproduce the claim.
        ([22] * 30 + [15] * 970, [0] * 1000, [YES, NO]),
        # Neither the trained nor the untrained network collides.
        ([9, 10, 9, 8, 9], [0] * 5, [INCONCLUSIVE, NO]),
        ([0] * 5, [22] * 5, [NO, NO]),
        ([22], [0], [INCONCLUSIVE, INCONCLUSIVE]),
    ],
)
def test_ship_claim_verdicts(passed, collided, expected, rules, get_verdicts):
    scores = {
        rules: make_imazu_scores(passed, collided),
        "hold-course": make_imazu_scores([0], [22]),
    }
    assert (
        get_verdicts(ship.add_claims, scores, {rules: make_imazu_scores([9, 9, 8, 9, 10], [0] * 5)})
        == expected
    )
    assert get_verdicts(ship.add_claims, scores, {}) == [INCONCLUSIVE, expected[1]]


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ((0.05, 0.5, 0.85), [YES, YES, YES, YES, YES]),
        ((0.85, 0.3, 0.05), [NO, NO, NO, NO, NO]),
        ((0.5, 0.5, 0.5), [NO, YES, NO, INCONCLUSIVE, INCONCLUSIVE]),
    ],
)
def test_lake_claim_verdicts(means, expected, get_verdicts):
    rates = np.add.outer(means, np.linspace(-0.1, 0.1, 100)).clip(0)
    assert get_verdicts(lake.add_claims, dict(zip(lake.PUBLISHED, rates, strict=True))) == expected


def make_routes(by_k, by_f=0, cyclic=0):
    return [BY_K] * by_k + [BY_F] * by_f + [""] * cyclic


@pytest.mark.parametrize(
    ("no_bonus", "others", "expected"),
    [
        (make_routes(500, 500), make_routes(1000), [YES, YES, YES, YES, YES]),
        (make_routes(15, 15, 970), make_routes(30, 970), [NO, NO, NO, NO, NO]),
        # The bonuses have no effect.
        (make_routes(500, 500), make_routes(500, 500), [YES, NO, NO, NO, YES]),
        (make_routes(1000), make_routes(1000), [YES, INCONCLUSIVE, INCONCLUSIVE, YES, NO]),
        (make_routes(1000), make_routes(950, 50), [YES, NO, NO, YES, NO]),
        (make_routes(4, 1), make_routes(5), [INCONCLUSIVE] * 5),
    ],
)
def test_warehouse_claim_verdicts(no_bonus, others, expected, get_verdicts):
    all_routes = dict.fromkeys(warehouse.EXPERIMENTS, others) | {warehouse.NO_BONUS: no_bonus}
    assert get_verdicts(warehouse.add_claims, all_routes) == expected


def test_bonus_claim_is_inconclusive_without_control(get_verdicts):
    assert get_verdicts(warehouse.add_claims, {"+500 on J to K": make_routes(1000)}) == [
        INCONCLUSIVE
    ]
