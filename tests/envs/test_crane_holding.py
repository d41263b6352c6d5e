"""The hold metrics, including on perturbed controllers that must fail them."""

import numpy as np
import pytest

import rlkit
from rlkit.envs.crane.control.adaptive import AdaptiveController
from rlkit.envs.crane.control.feedback import FeedbackController
from rlkit.registry import make_batched
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.rollout import run_episodes
from rlkit.runs.results import Run
from tests.support import ROOT


class PerturbedLqr:
    """`lqr` with `perturbation(step)` added to its commands."""

    def __init__(self, env, perturbation):
        self.env, self.lqr, self.perturbation = env, env.controllers["lqr"](env, None), perturbation

    def act(self, ids, deterministic=True):
        return self.lqr.act(ids) + self.perturbation(int(self.env.elapsed_steps[ids[0]]))


def evaluate_perturbed(perturbation, seed=3):
    env = make_batched("crane", 1)
    (outcome,) = run_episodes(env, PerturbedLqr(env, perturbation), [seed], measure=True)
    return outcome.length, outcome.measures


def test_stable_controller_settles_at_first_success():
    length, metrics = evaluate_perturbed(lambda step: 0)
    assert (metrics["held_rate"], metrics["settling_steps"], metrics["reversals"] < 1) == (
        1,
        length,
        True,
    )
    assert metrics["hold_command"] < 0.001


def test_leaving_tolerances_delays_or_fails_settling():
    length = evaluate_perturbed(lambda step: 0)[0]
    first, early = evaluate_perturbed(lambda step: 0.8 * (length + 5 <= step < length + 10))
    assert (first, early["held_rate"]) == (length, 1)
    assert length + 20 < early["settling_steps"] < length + 100
    for start in length + 105, length + 197:
        late = evaluate_perturbed(lambda step, start=start: 0.8 * (start <= step < start + 3))[1]
        assert (late["held_rate"], late["settling_steps"]) == (0, 1000)
        assert late["hold_command"] > 0.79
    diverged = evaluate_perturbed(lambda step: 100 * (step > length))[1]
    assert (diverged["held_rate"], diverged["settling_steps"]) == (0, 1000)


def test_chatter_within_tolerances_counts_reversals():
    length = evaluate_perturbed(lambda step: 0)[0]
    metrics = evaluate_perturbed(
        lambda step: np.array([0.04, 0]) * (-1) ** step * (step >= length + 100)
    )[1]
    assert metrics["held_rate"] == 1
    assert metrics["reversals"] == pytest.approx(99 / 2, abs=1)
    assert 0.02 < metrics["hold_command"] < 0.1


def test_recurrent_hidden_state_survives_other_episodes_ending(tiny_run):
    loose = {"env.success_radius": 7, "env.success_sway_deg": 12, "env.success_speed": 1}
    batched = rlkit.evaluate(tiny_run, episodes=6, overrides=loose)
    single = [rlkit.evaluate(tiny_run, episodes=1, seed=k, overrides=loose) for k in range(6)]
    commands = [item.task_scores["hold_command"] for item in single if item.success_rate]
    assert len({item.mean_length for item in single}) > 1
    assert batched.task_scores["hold_command"] == pytest.approx(np.mean(commands), rel=1e-3)


@pytest.mark.parametrize("name", ["pd", "adaptive", "mpc"])
def test_controllers_hold_without_chatter(name):
    metrics = rlkit.evaluate(controller=name, env="crane", episodes=8).task_scores
    assert (metrics["held_rate"], metrics["reversals"] < 3, metrics["hold_command"] < 0.02) == (
        1,
        True,
        True,
    )


def test_adaptive_estimates_unknown_length():
    blind = {"rope_length": (3, 30), "sling_length": (0, 3), "hook_share": (0.02, 0.2)}
    blind |= {"assumed_rope_length": 12, "command_delay": (0, 0.5), "sway_noise_deg": 0.1}
    env = make_batched("crane", 16, load_mass=5000, max_episode_steps=50, **blind)
    controller = env.controllers["adaptive"](env, None)
    list(run_episodes(env, controller, range(16)))
    true_lengths = env.dynamics.motion["trolley"][:, 2]
    errors = abs(controller.fits["estimated_length"] / true_lengths - 1)
    # With a short rope and long slings, the flutter is slow enough to bias the estimate.
    assert (np.median(errors) < 0.02, errors.max() < 0.3) == (True, True)


def test_legacy_settling_steps_migrates_to_first_touch_steps():
    evaluation = Run(ROOT / "tests/data/format-2/gail").evaluation
    assert ("settling_steps" in evaluation, "first_touch_steps" in evaluation) == (False, True)


@pytest.mark.parametrize("settings", [{"observation": "state", "commands_seen": 2}, {"history": 2}])
def test_interface_metadata_reproduces_observation(settings):
    env = make_batched("crane", 1, rope_length=7, max_speed=1.5, max_acceleration_y=0.4, **settings)
    env.reset(env.all_ids, [1])
    past = []
    for command in np.array([[1, -0.5], [0.3, 0.9], [-1, 0.2]]):
        observations, state = (
            env.step([command], env.all_ids).observations[0],
            env.dynamics.motion[0],
        )
        goal, offset = ((state[name] - state["trolley"])[:2] for name in ("goal", "hook"))
        rate = state["hook_velocity"][:2] / np.sqrt(9.81 * 7)
        quantities = {
            "goal": goal,
            "angle": offset / 7,
            "rate": rate,
            "swing": np.hypot(offset / 7, rate),
        }
        quantities |= {
            name: state[name].copy() for name in ("speed", "max_speed", "max_acceleration")
        }
        quantities |= {
            "speed_share": state["speed"] / 1.5,
            "load_to_goal": goal - offset,
            "command": command,
        }
        quantities |= {
            "sway_direction": offset / np.hypot(*offset),
            "sway": np.arcsin(np.hypot(*offset) / 7),
        }
        past.insert(0, quantities | {"rope_length": 7, "hoist_left": 0})
    for item, value in zip(env.describe_interface()["inputs"], observations, strict=True):
        quantity = past[item["steps_ago"] - (item["quantity"] == "command")][item["quantity"]]
        quantity = quantity if item["drive"] is None else quantity[item["drive"]]
        function = {"identity": float, "tanh": np.tanh, "log": np.log}[item["function"]]
        assert value == pytest.approx(function(quantity / item["scale"]), abs=1e-4), item


def test_state_observation_length_estimate_matches_adaptive():
    blind = {"rope_length": (3, 30), "assumed_rope_length": 12, "sway_noise_deg": 0.1}
    env = make_batched("crane", 8, observation="state", estimates_length=True, **blind)
    env.reset(env.all_ids, range(8))
    controller, get_index = env.controllers["adaptive"](env, None), env.observation_names.index
    for _ in range(40):
        observations = env.step(controller.act(env.all_ids), env.all_ids).observations
    controller.act(env.all_ids)
    lengths = 10 * np.exp(observations[:, get_index("log_rope_length")])
    np.testing.assert_allclose(lengths, controller.fits["estimated_length"], rtol=1e-5)
    np.testing.assert_allclose(lengths, env.dynamics.motion["rope_length"], rtol=0.05)
    assert "L0 = 12.0" in env.describe_interface()["length_rule"]


def test_run_on_seconds_truncates_after_first_success():
    def measure_lengths(**settings):
        env = make_batched("crane", 4, **settings)
        outcomes = list(run_episodes(env, env.controllers["lqr"](env, None), range(4)))
        return np.array([item.length for item in outcomes]), [item.terminated for item in outcomes]

    (success_lengths, _), (truncated_lengths, terminated) = (
        measure_lengths(),
        measure_lengths(ends_on_success=False, run_on_seconds=4),
    )
    assert ((truncated_lengths - success_lengths).tolist(), any(terminated)) == ([40] * 4, False)
    with pytest.raises(rlkit.InputError, match="needs ends_on_success = false"):
        measure_lengths(run_on_seconds=4)


def test_rope_angle_limit_fails_episode_with_small_load_sway():
    light = {"hook_share": 0.2, "sling_length": 8, "rope_length": 1, "max_start_sway_deg": 0}
    env = make_batched("crane", 1, max_acceleration=5, failure_sway_deg=5, **light)
    env.reset(env.all_ids, [0])
    while not (step := env.step([[1, 0]], env.all_ids)).terminated[0]:
        pass
    assert (step.success[0], np.degrees(env.dynamics.motion[0]["peak_sway"]) < 2) == (False, True)


def test_blind_recipe_baselines_use_tuning_and_assumed_values():
    env_config = load_recipe("crane-blind").to_dict()["env"]
    env = make_batched(env_config.pop("id"), 8, **env_config)
    env.reset(env.all_ids, range(8))
    assert {*env.sensed[["rope_length", "delay_steps"]].tolist()} == {(12, 2)}
    default_env = make_batched("crane", 8, **env_config | {"tuning": {}})
    default_env.reset(default_env.all_ids, range(8))
    for name in "pd", "lqr", "adaptive":
        tuned, untuned = (item.controllers[name](item, None) for item in (env, default_env))
        for _ in range(30):
            actions = [c.act(e.all_ids) for c, e in ((tuned, env), (untuned, default_env))]
            for item in env, default_env:
                item.step(actions[0], item.all_ids)
        assert not np.allclose(*actions, atol=0.01)
    with pytest.raises(rlkit.InputError, match="rows of 4 numbers"):
        make_batched("crane", 1, tuning={"pd": {"law": "pd", "table": [[10, 1]]}})


def test_adaptive_holds_flutter_that_destabilizes_plain_feedback():
    flutter_settings = {
        "rope_length": 4.4,
        "sling_length": 2.7,
        "hook_share": 0.17,
        "command_delay": 0.3,
    }
    holding = {"hold_seconds": 10, "max_episode_steps": 300, "action": "speed"}
    env = load_recipe("crane-blind", {"env": flutter_settings | holding}).make_env(6)
    tuning = env.settings.tuning.adaptive
    # The same gains at the true length, on unfiltered readings.
    plain = FeedbackController(env, tuning.model_copy(update={"rope_length": 7.1}))
    held = [
        sum(item.success for item in run_episodes(env, controller, range(6)))
        for controller in (AdaptiveController(env, tuning), plain)
    ]
    assert held[0] == 6 > held[1]
