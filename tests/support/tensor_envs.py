"""Tensor environments with known answers, in each supported interface."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

TIME_LIMIT = 5


class Counter:
    """rsl_rl's interface. Each step earns `env_index + 1`, and the observation counts the steps.

    Even environments terminate after 3 steps, and odd ones time out after 5. Like legged_gym, it
    overwrites its output tensors and its actions.
    """

    num_actions, max_episode_length = 2, TIME_LIMIT

    def __init__(self, num_envs, device="cpu", form="groups", reports_final=False):
        self.num_envs, self.form, self.reports_final = num_envs, form, reports_final
        indices = torch.arange(num_envs).to(device)
        self.is_odd, self.step_rewards = indices % 2 == 1, indices + 1.0
        self.lengths = torch.where(self.is_odd, TIME_LIMIT, 3)
        self.buffer = torch.stack([0.0 * indices, 1.0 * self.is_odd], 1)
        self.rewards, self.dones = self.step_rewards.clone(), torch.zeros_like(indices)

    def pack(self, rows):
        return {"critic": -rows[:, :1], "policy": rows} if self.form == "groups" else rows

    def get_observations(self):
        return (self.buffer, {}) if self.form == "version 2" else self.pack(self.buffer)

    def advance(self, actions):
        actions.zero_()
        self.buffer[:, 0] += 1
        self.rewards.copy_(self.step_rewards)
        return self.buffer[:, 0] == self.lengths

    def step(self, actions):
        dones = self.advance(actions)
        log = {"/steps": self.buffer[:, 0].clone(), "total": self.rewards.sum(), "constant": 7}
        extras = {
            "time_outs": dones & self.is_odd,
            "log" if self.form == "groups" else "episode": log,
        }
        if self.reports_final:
            extras["final_obs"] = self.pack(self.buffer.clone())
        self.buffer[:, 0] *= ~dones
        privileged = [None] * (self.form == "version 1")
        return self.pack(self.buffer), *privileged, self.rewards, self.dones.copy_(dones), extras


class VectorCounter(gym.vector.VectorEnv):
    """`Counter` with Gymnasium's interface. In same-step mode it has ManiSkill's `info` keys."""

    single_observation_space = gym.spaces.Box(0, TIME_LIMIT, (2,))
    single_action_space = gym.spaces.Discrete(3)

    def __init__(self, num_envs, device="cpu", mode="SameStep", declares_mode=True):
        self.num_envs, self.mode = num_envs, AutoresetMode(mode)
        self.metadata = {"autoreset_mode": self.mode} if declares_mode else {}
        self.counter = Counter(num_envs, device)
        self.masks = torch.tensor([[False, True, True]] * num_envs).to(device)

    def reset(self, *, seed=None, options=None):
        self.counter.buffer[:, 0] = 0
        self.dones = torch.zeros_like(self.counter.is_odd)
        return self.counter.buffer, {"action_mask": self.masks}

    def step(self, actions):
        counter, resets = self.counter, self.dones
        # A masked action forfeits the reward.
        is_valid = actions != 0
        self.dones = dones = counter.advance(actions)
        rewards, info = counter.rewards * is_valid, {"success": dones & ~counter.is_odd}
        if self.mode is AutoresetMode.NEXT_STEP:
            rewards *= ~resets
        else:
            info, resets = {"final_observation": counter.buffer.clone(), "final_info": info}, dones
        counter.buffer[:, 0] *= ~resets
        info["action_mask"] = self.masks
        return counter.buffer, rewards, dones & ~counter.is_odd, dones & counter.is_odd, info


class Reach:
    """Move a point to the origin. It samples from the global generator, and has no `reset`."""

    num_actions = 2
    open_instances: ClassVar = set()

    def __init__(self, num_envs, device="cpu", max_episode_steps=20, is_exclusive=False):
        assert not (is_exclusive and self.open_instances), "another simulator is open"
        self.open_instances.update([self] * is_exclusive)
        self.num_envs, self.device, self.max_episode_length = num_envs, device, max_episode_steps
        self.positions = self.sample_positions()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long).to(device)

    def sample_positions(self):
        return (2 * torch.rand(self.num_envs, 2) - 1).to(self.device)

    def get_observations(self):
        return {"actor": self.positions}

    def step(self, actions):
        self.positions = self.positions + 0.2 * actions.clip(-1, 1)
        rewards = -self.positions.norm(dim=1)
        self.episode_length_buf += 1
        dones = self.episode_length_buf >= self.max_episode_length
        self.positions = torch.where(dones[:, None], self.sample_positions(), self.positions)
        self.episode_length_buf *= ~dones
        return self.get_observations(), rewards, dones, {"time_outs": dones}

    def close(self):
        self.open_instances.discard(self)


REACH_RECIPE = {"env.id": Reach, "env.is_exclusive": True, "steps": 20_480, "eval_episodes": 50}
REACH_RECIPE |= {"agent.num_envs": 128, "agent.n_steps": 8, "agent.batch_size": 256}
REACH_RECIPE |= {"agent.net_arch": [8], "agent.n_epochs": 4, "agent.learning_rate": 0.01}
REACH_RECIPE |= {"agent.gamma": 0.9, "agent.normalize_observations": True}


class TorchCartPole(gym.vector.VectorWrapper):
    def __init__(self, num_envs):
        super().__init__(gym.make_vec("CartPole-v1", num_envs))

    def reset(self, **kwargs):
        return torch.from_numpy(self.env.reset(**kwargs)[0]), {}

    def step(self, actions):
        return *map(torch.from_numpy, self.env.step(actions.numpy())[:4]), {}


def make_faulty_counter(num_envs, fault):
    env = Counter(num_envs + (fault == "num_envs"))
    step = env.step
    if fault in ("num_actions", "get_observations"):
        setattr(env, fault, None)
    elif fault == "groups":
        env.pack = lambda rows: {"joints": {"angles": rows}, "terrain": -rows}
    elif fault == "numpy":
        env.pack = np.asarray
    elif fault == "three items":
        env.step = lambda actions: step(actions)[:3]
    elif fault == "rewards":
        env.rewards = torch.zeros(2, num_envs)
    elif fault == "nan":
        env.step_rewards[0] = torch.nan
    return env
