import tomllib
from pathlib import Path

import gymnasium as gym
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from rlkit import InputError
from rlkit.files.toml import parse_assignments
from rlkit.runner.recipe.loading import list_builtin_recipes, load_recipe
from rlkit.settings import flattened

CRANE_KEYS = list(flattened(load_recipe("crane-gail").to_dict()))


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_resolved_recipe_round_trips_through_toml(name):
    recipe = load_recipe(name)
    assert load_recipe(tomllib.loads(tomli_w.dumps(recipe.to_dict()))) == recipe


def test_crane_recipes_match_published_hyperparameters():
    ppo, gail = load_recipe("crane-ppo"), load_recipe("crane-gail")
    assert (ppo.agent, ppo.env, ppo.gail) == (gail.agent, gail.env, None)
    agent = gail.agent
    assert (agent.net_arch, agent.recurrent, agent.lstm_size) == ((256, 256), True, 64)
    assert (agent.steps_per_update, agent.batch_size, agent.n_epochs) == (10_240, 1024, 3)
    assert (gail.steps, gail.gail.weight, gail.gail.demo_episodes) == (3_000_000, 0.25, 90)


def test_nested_overrides_preserve_other_fields():
    assignments = (
        "steps=2e6",
        "env.reward.time = 0",
        "agent.net_arch=[8, 8]",
        "agent.recurrent=False",
    )
    recipe = load_recipe(
        "crane-ppo", parse_assignments([*assignments, "gail.demos=a b=c.safetensors"])
    )
    assert recipe.steps == 2_000_000
    assert recipe.env.reward == {
        "success": 1,
        "failure": 1,
        "near_goal": 0.1,
        "time": 0,
        "shaping": 0,
        "shaping_gamma": 0.99,
        **dict.fromkeys(("outside", "remaining", "roughness", "restlessness"), 0),
    }
    assert (recipe.agent.net_arch, recipe.agent.recurrent) == ((8, 8), False)
    assert (recipe.agent.n_epochs, recipe.gail.demos) == (
        3,
        str(Path("a b=c.safetensors").resolve()),
    )


@given(st.sampled_from([name for name in CRANE_KEYS if len(name) > 9]), st.data())
def test_misspelled_key_suggests_correct_key(key, data):
    index = data.draw(st.integers(key.rfind(".") + 1, len(key) - 1))
    with pytest.raises(InputError, match=f"Did you mean ('\\w+' or )?'{key}'"):
        load_recipe("crane-gail", {key[:index] + key[index + 1 :]: 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("crane-gial", "Did you mean 'crane-gail'?"),
        ("missing.toml", "missing.toml: No such file"),
        (
            "crane-gail --set gail.wieght=1",
            "Unknown key 'gail.wieght'. Did you mean 'gail.weight'?",
        ),
        ("crane-gail --set gial.weight=1", "Did you mean 'gail.weight'?"),
        ("crane-gail --set env.rope_lenght=5", "Did you mean 'env.rope_length'?"),
        ("crane-gail --set rope_length=5", "Did you mean 'env.rope_length'?"),
        ("crane-gail --set env.num_envs=5", "Did you mean 'agent.num_envs'?"),
        ("crane-gail --set learning_rate=1", "Did you mean 'agent.learning_rate'?"),
        ("crane-gail --set gail.weight", "expected KEY=VALUE"),
        ("crane-gail --set gail.weight=-1", "gail.weight = -1"),
        ("crane-gail --set gail.weight=nan", "gail.weight = nan"),
        ("crane-gail --set gail.weight=0,5", "gail.weight = '0,5'"),
        ("crane-gail --set gail.weight=true", "gail.weight = True"),
        ("crane-gail --set gail.form=log", "'log_d'"),
        ("crane-gail --set gail.demos=nowhere", "nowhere: no such"),
        ("crane-gail --set agent=3", "agent = 3: should be a table"),
        ("crane-gail --set steps.x=3", "steps"),
        ("crane-gail --set env.rope_length=0", "env.rope_length = 0"),
        ("crane-gail --set env.load_mass=1", "env: the rope"),
        ("crane-gail --set agent.n_steps=81", "multiple of sequence_length"),
        ("crane-gail --set agent.num_envs=2", "batch_size (1024)"),
        ("crane-gail --set agent.num_envs=1000000", "agent.num_envs = 1000000"),
        ("crane-gail --set agent.n_steps=800000", "over the limit"),
        ("crane-gail --set env.id=CartPole-v1", "no scripted demonstrator"),
        ("crane-ppo --set env.id=CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("crane-ppo --set env.id=no_such_module:Task-v0", "cannot import 'no_such_module'"),
        ("crane-ppo --set env.id=tests.support.custom_envs:make_text_env", "Text space"),
        ("cartpole-ppo --set env.gravity=3", "gravity"),
        ("crane-ppo --set agent.algorithm=impala", "Choose from: ppo, dqn, q, sac"),
        ("crane-ppo --set agent.algorithm=dqn", "needs Discrete actions"),
        ("crane-ppo --set agent.algorithm=q", "needs Discrete observations"),
        ("lake-q --set gail.weight=1", "gail needs agent.algorithm = 'ppo'"),
        ("lake-q --set agent.epsilom=1", "Did you mean 'agent.epsilon'?"),
        ("lake-dqn --set agent.buffer_size=1e12", "over the limit"),
        ("ship-dqn --set training_env.rules=study", "does not match that of env"),
        ("ship-dqn --set env.start_range_nm=[90,99]", "No encounter fits"),
        ("crane-gail --steps 0", "steps = 0"),
        ("crane-gail --seed -1", "seed = -1"),
        ("crane-gail --device tpu", "device = 'tpu'"),
        ("lake-q --device cuda", "CPU only"),
    ],
)
def test_invalid_arguments_exit_2_and_create_no_files(arguments, message, cli, tmp_path):
    status, out, err = cli("train", *arguments.split(), "--json")
    assert (status, out) == (2, "")
    assert message in err
    assert not list(tmp_path.iterdir())


def test_recipe_file_accepts_bom_and_crlf(tmp_path):
    text = '# 크레인\n\nbase = "crane-gail"\n\n[env]\nrope_length = 12  \n\n'
    path = tmp_path / "Recipe.TOML"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(path) == load_recipe(
        "crane-gail", {"env.rope_length": 12, "description": ""}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"steps = 1\n[env\n", "line 2"),
        ('base = "crane-ppo"'.encode("utf-16"), "not UTF-8"),
        (b"", "'env' is missing"),
        (b'base = "crane"', "no such built-in recipe"),
        (b'base = "crane-ppo"\n[Agent]\nGamma = 0.9', "Did you mean 'agent.gamma'"),
        (b'bse = "crane-ppo"', "Did you mean 'base'"),
    ],
)
def test_invalid_recipe_file_error_names_path_and_cause(content, message, tmp_path):
    (tmp_path / "recipe.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"(?s)recipe.toml.*{message}"):
        load_recipe(tmp_path / "recipe.toml")


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        ("lake-q", "env.map_name"),
        ("warehouse-q", "env.layout"),
        ("warehouse-q", "env.aisles"),
        ("crane-gail", "gail.demos"),
    ],
)
def test_empty_path_error_names_key(recipe, key, cli):
    status, _, message = cli("train", recipe, "--set", f"{key}=")
    assert (status, key in message) == (2, True)


class UnconstructibleWrapper(gym.Wrapper):
    def __init__(self, **settings):
        raise AssertionError("Loading a recipe constructed an environment.")


def make_unconstructible_env():
    raise AssertionError("Loading a recipe constructed an environment.")


@pytest.mark.parametrize(
    ("factory", "is_same_task"), [(UnconstructibleWrapper, True), (make_unconstructible_env, False)]
)
def test_changing_env_id_constructs_no_environment(factory, is_same_task, capsys):
    recipe = load_recipe("ship-dqn", {"env.id": factory})
    assert recipe.training_env == (load_recipe("ship-dqn").training_env if is_same_task else None)
    assert ("dropped: training_env.starts" in capsys.readouterr().err) != is_same_task
    assert load_recipe("cartpole-ppo", {"env.id": factory}).env.max_episode_steps is None
