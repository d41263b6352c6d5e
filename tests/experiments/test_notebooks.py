"""A study whose task and reward have no source file, as in a notebook."""

import json
import subprocess
import sys

CELLS = """
import json
import gymnasium as gym
import rlkit
from rlkit.experiments.comparing import add_comparison
from rlkit.experiments.study import Arm
from rlkit.reports.report import Report

REWARD = 2

class Guess(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(3))
        return self.answer, {}

    def step(self, action):
        return 0, float(REWARD * (action == self.answer)), True, False, {}

gym.register("Guess-v0", Guess)

def compute_bonus(actions, info):
    return 0 * actions + 10

class Echo:
    def predict(self, observation):
        return observation, None

def run_study(lab):
    recipe = {"steps": 600, "eval_episodes": 9, "agent": {"algorithm": "q", "initial_value": 20}}
    runs = lab.train([
        Arm("by id", recipe, {"env.id": "Guess-v0"}),
        Arm("by class", recipe, {"env.id": Guess, "env.extra_rewards.bonus": compute_bonus}),
        Arm("echo", recipe, {"env.id": Guess}, controller=Echo),
    ], 1)
    print(json.dumps({name: run.evaluation["mean_return"] for name, (run,) in runs.items()}))
    return Report("Guessing")

for REWARD in 2, 2, 5:
    assert not rlkit.reproduce(run_study, workers=2, out="study", progress=False).failed
"""


def test_workers_receive_notebook_definitions_and_retrain_after_edit(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", CELLS], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    returns = [list(json.loads(line).values()) for line in result.stdout.splitlines()]
    assert returns == [[2, 12, 2], [2, 12, 2], [5, 15, 5]]
    assert len(list(tmp_path.rglob("run.json"))) == 4
