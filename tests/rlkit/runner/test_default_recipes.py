"""`rlkit train ID`: choosing a built-in recipe from an environment's spaces."""

import gymnasium as gym
import pytest

import rlkit
from rlkit.experiments.default_recipes import RECIPES_BY_ID, RECIPES_BY_KIND
from rlkit.importing import replace_objects_with_names
from rlkit.registry import find_spec
from rlkit.runner.recipe.loading import load_recipe
from rlkit.settings import flattened
from tests.support import edge_case_envs, sb3_runs, tensor_envs

INTEGER_ACTIONS = f"{edge_case_envs.__name__}:IntegerActions"
REACH = f"{tensor_envs.__name__}:Reach"


@pytest.mark.parametrize(
    ("env_id", "kind"),
    [
        ("MountainCarContinuous-v0", "bounded"),
        (INTEGER_ACTIONS, "unbounded"),
        ("tests.support.goal_env:GoalPoint", "structured"),
        ("Acrobot-v1", "discrete"),
        ("Blackjack-v1", "discrete"),
        ("gymnasium:FrozenLake-v1", "tabular"),
        ("lake", "tabular"),
        (replace_objects_with_names(sb3_runs.SPOT["env.id"]), "image"),
        (REACH, "CPU tensor"),
    ],
)
def test_choice_follows_spaces_and_is_reported(env_id, kind, capsys):
    recipe, (name, overrides, reason) = load_recipe(env_id), RECIPES_BY_KIND[kind]
    assert f"Recipe for {recipe.env.id}: {name}, because {reason}." in capsys.readouterr().err
    assert find_spec(recipe.env.id).id == find_spec(env_id).id
    assert recipe.agent.algorithm == load_recipe(name).agent.algorithm
    assert overrides.items() <= flattened(recipe.to_dict()).items()


def test_every_entry_is_a_valid_recipe():
    for name, overrides, _ in RECIPES_BY_KIND.values():
        assert overrides.items() <= flattened(load_recipe(name, overrides).to_dict()).items()
    for env_id, name in RECIPES_BY_ID.items():
        actual, expected = load_recipe(env_id), load_recipe(name)
        assert actual == expected.model_copy(update={"description": actual.description})


def test_overrides_take_precedence():
    assert load_recipe("Acrobot-v1", {"agent.algorithm": "dqn"}).agent.algorithm == "dqn"
    agent = load_recipe(REACH, {"agent.num_envs": 10, "agent.n_steps": 8}).agent
    assert (agent.num_envs, agent.batch_size) == (10, 20)
    flatten = {"env.wrappers": ["gymnasium.wrappers:FlattenObservation"]}
    assert load_recipe("FrozenLake-v1", flatten).agent.algorithm == "ppo"


def test_names_and_files_take_precedence_and_construct_no_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(gym.registry, "cartpole-dqn", gym.spec("Pendulum-v1"))
    monkeypatch.setattr("rlkit.runner.recipe.schema.make_batched", None)
    (tmp_path / "Pendulum-v1").write_text('base = "lake-dqn"')
    assert load_recipe("cartpole-dqn").env.id == "CartPole-v1"
    assert load_recipe("Pendulum-v1").env.id == "rlkit/FrozenLake-v0"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Acrobat-v1", "Did you mean 'Acrobot-v1'?"),
        ("CartPole-v9", "Did you mean 'CartPole-v1'?"),
        ("crane-fsat", "Did you mean 'crane-fast'?"),
        ("xyzzy", "use module:id"),
        ("no_such.module:Task", "cannot import 'no_such.module'"),
        ("missing.toml", "missing.toml"),
    ],
)
def test_unknown_name_exits_2_with_a_suggestion(name, expected, cli):
    status, _, message = cli("train", name)
    assert status == 2
    assert expected in message


def test_train_accepts_a_class_and_names_the_run_after_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = {"agent.num_envs": 4, "eval_episodes": 1}
    result = rlkit.train(tensor_envs.Reach, steps=1, overrides=overrides, progress=False)
    assert "Reach-seed0" in result.run.name
    assert rlkit.Run(result.run).recipe["env"]["id"] == REACH
