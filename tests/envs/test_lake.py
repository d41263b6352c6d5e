from collections import Counter

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlkit
from benchmarks import plain_lake
from rlkit.agents.tabular.episodic import QTables, UpdateRule
from rlkit.agents.tabular.settings import TabularSettings
from rlkit.agents.tabular.value_iteration import run_value_iteration
from rlkit.experiments.tools.lake_rules import RULES, compare_rules, evaluate_q_learning
from rlkit.jit.rng import sample_uniform
from rlkit.registry import make_batched
from rlkit.runner.loop.setup import build_learner
from rlkit.runner.recipe.loading import load_recipe


@pytest.mark.parametrize("is_slippery", [False, True])
@pytest.mark.parametrize("map_name", ["4x4", "8x8"])
def test_transitions_match_gymnasium(map_name, is_slippery):
    expected = gym.make("FrozenLake-v1", map_name=map_name, is_slippery=is_slippery).unwrapped.P
    lake = make_batched("lake", 600, map_name=map_name, is_slippery=is_slippery)
    lake.reset(lake.all_ids, range(600))
    for state, by_action in expected.items():
        for action, outcomes in by_action.items():
            probabilities, actual = Counter(), Counter()
            for probability, *outcome in outcomes:
                probabilities[tuple(outcome)] += probability
            for k, probability in enumerate(lake.mdp.probabilities):
                next_state = lake.mdp.destinations[4 * state + action, k]
                terminated = lake.mdp.is_goal[next_state] or lake.mdp.is_failure[next_state]
                actual[next_state, lake.mdp.rewards[4 * state + action, k], terminated] += (
                    probability
                )
            assert actual == pytest.approx(probabilities)

            lake.states[:] = state
            step = lake.step(np.full(600, action), lake.all_ids)
            counts = Counter(zip(step.observations, step.rewards, step.terminated, strict=True))
            assert {key: count / 600 for key, count in counts.items()} == pytest.approx(
                probabilities, abs=0.085
            )


def test_rng_matches_splitmix64_reference():
    # The first outputs for seed 0, from Vigna's reference implementation.
    rng_state = np.zeros(1, np.uint64)
    for bits in 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F:
        assert sample_uniform(rng_state, 0) == (bits >> 11) / 2**53


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(200, [0.002, 0.583, 0.786]), (100, [0.002, 0.23, 0.48]), (10**6, [0.002, 0.71, 0.90])],
)
def test_rule_success_rates_match_reference_values(limit, expected):
    rows = compare_rules(overrides={"env.max_episode_steps": limit}, progress=False)
    for row, mean in zip(rows, expected, strict=True):
        # Three standard errors of a difference of two such means, and the reference's rounding.
        deviation = (row.high_rate - row.low_rate) / 3.92
        rounding = 0.0005 if limit == 200 or mean < 0.01 else 0.005
        assert row.success_rate == pytest.approx(
            mean, abs=3 * deviation * (2 / 1000) ** 0.5 + rounding
        )
        assert (row.seeds, row.best_success_rate) == (1000, 1)


@pytest.mark.parametrize("rule", RULES)
def test_seed_distribution_matches_reference_implementation(rule):
    recipe = load_recipe("lake-q", {"agent.rule": rule})
    scores = evaluate_q_learning(recipe.env.make(1), recipe, 1000, 100)
    reference = [plain_lake.compute_success_rate(rule, seed) for seed in range(30)]
    assert stats.mannwhitneyu(scores.training_success, reference).pvalue > 0.01
    assert set(scores.q_values.flat) <= {-1, 0, 1}


def test_rules_penalize_expected_moves():
    lake = make_batched("lake", 1, desc=["SFF", "FHF", "FFG"])
    into_hole = {4 * 1 + 1, 4 * 3 + 2, 4 * 5 + 0, 4 * 7 + 3}
    for rule, penalty_count in zip(RULES, [0, 1, 4], strict=True):
        tables = QTables(lake.mdp, 0.0, range(50))
        settings = TabularSettings(rule=rule, learning_rate=1, gamma=1, epsilon=0)
        failed = ~tables.train(UpdateRule.from_settings(settings, None), 1)["success"][:, 0]
        assert failed.sum() > 25
        for table in tables.tables[failed]:
            assert (
                len(into_hole.intersection(np.flatnonzero(table))) == penalty_count == -table.sum()
            )


def test_training_is_independent_of_batching_and_chunking():
    lake, rule = (
        make_batched("lake", 1, is_slippery=True),
        UpdateRule.from_settings(TabularSettings(rule="hole-penalty"), 50),
    )
    batch, single = QTables(lake.mdp, 0.0, range(5)), QTables(lake.mdp, 0.0, [3])
    batch.train(rule, 3000, max_steps=3000)
    for steps in 1, 999, 2000:
        single.train(rule, steps, max_steps=steps)
    np.testing.assert_array_equal(single.tables[0], batch.tables[3])
    assert not np.array_equal(batch.tables[2], batch.tables[3])


def test_truncation_bootstraps_from_next_state():
    lake = make_batched("lake", 1, desc=["SFFG"])
    tables = QTables(lake.mdp, 1.0, [0])
    tables.train(UpdateRule.from_settings(TabularSettings(learning_rate=1, gamma=0.5), 1), 1)
    assert tables.tables.min() == 0.5


def test_value_iteration_matches_known_optima():
    slippery = [make_batched("lake", 1, map_name=m, is_slippery=True).mdp for m in ("4x4", "8x8")]
    # 14/17 is exact. The other two values are from comments in Gymnasium's registry.
    assert run_value_iteration(slippery[0], 10**5).success_rate == pytest.approx(14 / 17)
    assert run_value_iteration(slippery[0], 100).success_rate == pytest.approx(0.74, abs=0.005)
    assert run_value_iteration(slippery[1], 200).success_rate == pytest.approx(0.91, abs=0.005)
    deterministic = make_batched("lake", 1).mdp
    assert (run_value_iteration(deterministic, 13), run_value_iteration(deterministic, 14)) == (
        (0, 0),
        (1, 1),
    )


@pytest.mark.parametrize(("grade", "steps", "obstacle_cost"), [(1, 2, 1), (9, 4, 0)])
def test_optimal_route_depends_on_obstacle_cost(grade, steps, obstacle_cost, tmp_path):
    lake = {"desc": [f"S{grade}G", "FFF"]}
    overrides = {"env": lake, "agent.initial_value": 1}
    result = rlkit.train("lake-q", steps=2000, out=tmp_path, overrides=overrides, progress=False)
    optimum = 1 - (steps + obstacle_cost) / (6 + grade)
    assert (result.evaluation.mean_length, result.evaluation.mean_return) == (
        steps,
        pytest.approx(optimum),
    )
    assert run_value_iteration(
        make_batched("lake", 1, **lake).mdp, 200
    ).mean_return == pytest.approx(optimum)


@given(st.integers(2, 14), st.floats(0, 0.35), st.floats(0, 1), st.integers(0, 99))
def test_generated_maps_are_deterministic_and_solvable(size, holes, obstacles, seed):
    settings = {
        "size": size,
        "hole_density": holes,
        "obstacle_density": obstacles,
        "map_seed": seed,
    }
    first, second = (make_batched("lake", 1, map_name="random", **settings) for _ in range(2))
    np.testing.assert_array_equal(first.cells, second.cells)
    optimum = run_value_iteration(first.mdp, size**2)
    assert optimum.success_rate == 1
    assert optimum.mean_return > 0


def test_lake_q_logs_episodes_and_scalars(cli, tmp_path):
    result = cli("train", "lake-q", "--out", "run", "--json").json
    assert (result["steps"], result["evaluation"]["success_rate"]) == (20_000, 1)
    episodes = pd.read_csv(tmp_path / "run/episodes.csv")
    assert episodes["step"].tolist() == episodes["length"].cumsum().tolist()
    curve = EventAccumulator(str(tmp_path / "run")).Reload().Scalars("rollout/success_rate")
    assert (curve[0].value, curve[-1].value) == (0, 1)
    assert cli("eval", "run", "--json").json == result["evaluation"]


def test_q_learning_solves_gymnasium_cliff_walking(tmp_path):
    recipe = {"env": {"id": "CliffWalking-v1"}, "agent": {"algorithm": "q", "learning_rate": 0.5}}
    result = rlkit.train(recipe, steps=20_000, out=tmp_path, progress=False)
    assert result.evaluation.mean_return == -13


def test_lake_command_compares_rules_and_dqn(cli, tmp_path):
    (tmp_path / "custom.txt").write_text("\ufeffs, f, f\r\n\r\nf, h, 3 \r\nf, f, g\r\n")
    flags = "--map", "custom.txt", "--rule", "hole-penalty", "--seeds", 5, "--json"
    table = cli("lake", *flags, "--map", "size=4,map_seed=1").json["table"]
    assert [row["map"] for row in table] == ["custom.txt", "size=4,map_seed=1"]
    table = cli("lake", *flags, "--dqn-seeds", 1, "--out", "figures").json["table"]
    assert [(row["rule"], row["seeds"]) for row in table] == [("hole-penalty", 5), ("dqn", 1)]
    assert table[0]["best_return"] == table[1]["best_return"] == pytest.approx(1 - 4 / 12)
    assert table[1]["final_return"] == pytest.approx(table[1]["best_return"])
    assert 0.5 < table[1]["success_rate"] < table[1]["final_success_rate"] == 1
    assert [Image.open(path).width for path in (tmp_path / "figures").iterdir()] == [1150] * 2


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("SF\nFFG", "--map m", "line 2: got 3 cells; expected 2"),
        ("SFX\nFFG", "--map m", "line 1: 'X' is not a valid cell"),
        ("FFG", "--map m", "has no start"),
        ("SHG", "--map m", "the goal is unreachable"),
        ("", "--map 9x9", "9x9: No such file"),
        ("", "--map size=30,hole_density=0.9", "Lower hole_density"),
        ("", "--map sise=3", "Did you mean 'env.size'?"),
        ("", "--rule penalty", "'hole-penalty'"),
        ("", "--seeds 0", "seeds = 0"),
    ],
)
def test_lake_command_rejects_invalid_input(text, arguments, message, cli, tmp_path):
    (tmp_path / "m").write_text(text)
    status, out, err = cli("lake", *arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_lake_q_trains_on_gymnasium_frozen_lake(tmp_path):
    overrides = {"env.id": "FrozenLake-v1", "env.is_slippery": False}
    result = rlkit.train("lake-q", steps=2000, out=tmp_path, overrides=overrides, progress=False)
    assert result.evaluation.mean_return == 1
    assert set(rlkit.load(result).q) == {-1, 0, 1}


def test_external_env_trains_one_step_per_collect():
    recipe = load_recipe("lake-q", {"env.id": "FrozenLake-v1"})
    learner = build_learner(recipe, recipe.env.make(1), {})
    learner.collect(next_log_step=1000)
    assert learner.steps == 1
