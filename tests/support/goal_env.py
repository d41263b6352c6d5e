"""A goal environment. The stored HER runs in tests/data name it, so its path must not change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class GoalPoint(gym.Env):
    """A point on a line. The reward is 0 within 0.1 of the goal, and -1 elsewhere."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 1, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def get_observation(self):
        return {
            "observation": self.position.copy(),
            "achieved_goal": self.position.copy(),
            "desired_goal": self.goal.copy(),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return self.get_observation(), {}

    def compute_reward(self, achieved_goal, desired_goal, infos):
        return -1.0 * (abs(achieved_goal - desired_goal)[..., 0] > 0.1)

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        reward = float(self.compute_reward(self.position, self.goal, {}))
        return self.get_observation(), reward, False, False, {}
