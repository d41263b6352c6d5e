"""The imports and output of the installed command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RLKIT = Path(sys.executable).with_name("rlkit")


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "list",
        "eval --controller pd --env crane",
        "train crane-gial",
        "train lake-q",
        "route zones12 --from E --to G",
        "lake --seeds 2",
    ],
)
def test_light_commands_never_import_torch(arguments, tmp_path):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(
        [RLKIT, *arguments.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (2 if "gial" in arguments else 0)
    assert "gymnasium" in imported
    assert "torch" not in imported
    assert "Traceback" not in result.stderr


CUSTOM_ENV_SOURCE = """
import gymnasium as gym

class Guess(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

    def __init__(self, prize=1):
        print("chatter")
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(3))
        return self.answer, {}

    def step(self, action):
        right = action == self.answer
        return 0, float(self.prize * right), True, False, {"is_success": right}

gym.register("Guess-v0", Guess)
"""


def test_cli_trains_custom_env(tmp_path):
    (tmp_path / "guess.py").write_text(CUSTOM_ENV_SOURCE)
    (tmp_path / "mine.toml").write_text('steps = 8000\n[env]\nid = "guess:Guess-v0"\nprize = 2')
    result = subprocess.run(
        [RLKIT, "train", "mine.toml", "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    evaluation = json.loads(result.stdout)["evaluation"]
    assert (evaluation["success_rate"], evaluation["mean_return"]) == (1, 2)
    for part in "chatter", "steps/s", "success", "left":
        assert part in result.stderr


def test_exit_prints_no_leak_warning(tmp_path):
    arguments = "train pendulum-sac --steps 1 --set eval_episodes=1 --set env.max_episode_steps=5"
    result = subprocess.run(
        [RLKIT, *arguments.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr


@pytest.mark.parametrize("recipe", ["crane-gail", "crane-bc"])
def test_missing_imitation_error_names_install_command(recipe, cli, monkeypatch, tmp_path):
    for name in "gail", "cloning", "imitation_library":
        monkeypatch.delitem(sys.modules, f"rlkit.agents.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "imitation.algorithms.adversarial.gail", None)
    status, _, message = cli("train", recipe)
    assert status == 2
    assert "pip install --no-deps imitation" in message
    assert not list(tmp_path.iterdir())


def test_list_names_recipes_environments_and_controllers(cli):
    listed = cli("list", "--json").json
    assert {"crane-ppo", "crane-gail"} <= {recipe["name"] for recipe in listed["recipes"]}
    assert "operator" in listed["environments"][0]["controllers"]
    assert "rlkit/GantryCrane-v0" in cli("list").out
