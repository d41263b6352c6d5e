"""Environments whose later episodes depend on state that outlives an episode."""

import dataclasses
import itertools
import random
import zlib
from collections import Counter, defaultdict, deque
from ipaddress import IPv4Address

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rlkit.batched import BatchedEnv, Step
from rlkit.settings import Settings


class Point(gym.Env):
    """Moves on a line towards a goal, which changes every fifth episode."""

    observation_space, action_space = spaces.Box(-10, 10, (2,)), spaces.Box(-1, 1, (1,))
    episode_count, goal = 0, 0.1

    def compute_goal(self):
        return self.goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = 0.0, 0
        self.episode_count += 1
        if self.episode_count % 5 == 0:
            self.goal = self.compute_goal()
        return np.float32([self.position, self.goal]), {}

    def step(self, action):
        self.position += 0.2 * float(action[0])
        self.step_count += 1
        reward = -abs(self.position - self.goal)
        return np.float32([self.position, self.goal]), reward, False, self.step_count >= 17, {}


class ErrorHistory(Point):
    """A nested container that is updated in place sets later goals."""

    def __init__(self):
        self.history = {"errors": []}

    def compute_goal(self):
        return float(np.mean(self.history["errors"])) + 0.1

    def step(self, action):
        result = super().step(action)
        self.history["errors"].append(-result[1])
        return result


class LargeVisitTable(Point):
    """An array of 90,000 values sets later goals."""

    def __init__(self):
        self.visits = np.zeros((300, 300))

    def compute_goal(self):
        return float(self.visits.sum() / 100)

    def step(self, action):
        self.visits[self.step_count, 0] += 1
        return super().step(action)


class IteratorGoals(Point):
    def __init__(self):
        self.goals = (index / 10 for index in itertools.count())

    def compute_goal(self):
        return next(self.goals)


class PartialStateDict(IteratorGoals):
    """Its `state_dict` covers only what it adds to `Point`."""

    def state_dict(self):
        return {"episode_count": self.episode_count, "goal": self.goal}

    def load_state_dict(self, state):
        vars(self).update(state)
        self.goals = (index / 10 for index in itertools.count(self.episode_count // 5))


class SampledGoals(Point):
    """Samples from its class's space, and spawns generators."""

    def compute_goal(self):
        return float(self.action_space.sample()[0] + self.np_random.spawn(1)[0].random())


class OffsetWrapper(gym.wrappers.TimeAwareObservation):
    """A subclass of a library wrapper, with a counter of its own."""

    total_steps = 0

    def step(self, action):
        self.total_steps += 1
        return super().step(action + np.float32(self.total_steps % 7 / 10))


class IteratorWrapper(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.load_state_dict(0)

    def step(self, action):
        self.step_count = next(self.counter)
        return self.env.step(action * np.float32(self.step_count % 3))

    def state_dict(self):
        return self.step_count

    def load_state_dict(self, state):
        self.step_count, self.counter = state, itertools.count(state + 1)


class CountingTask(BatchedEnv):
    """Its initial states depend on an episode counter and on all three global generators."""

    observation_space, action_space = Point.observation_space, Point.action_space

    def __init__(self, settings, num_envs, threads=1):
        super().__init__(settings, num_envs, threads)
        self.episode_count, self.states = 0, np.zeros((num_envs, 2), np.float32)
        self.scale = np.random.random()  # noqa: NPY002

    def compute_goal(self):
        return self.episode_count / 100 + random.random() + torch.rand(()).item()

    def _start(self, ids, options):
        self.episode_count += len(ids)
        self.states[ids, 0] = np.random.normal(size=len(ids))  # noqa: NPY002
        self.states[ids, 1] = self.compute_goal()
        return self.states[ids]

    def _advance(self, actions, ids):
        noise = [self.generators[index].normal() for index in ids]
        self.states[ids, 0] += self.scale * actions[:, 0] + noise
        rewards = -abs(np.diff(self.states[ids])).astype(float)
        terminated, flags = self.elapsed_steps[ids] >= 9 + ids, np.zeros((2, len(ids)), bool)
        return Step(self.states[ids], rewards, terminated, *flags)


@dataclasses.dataclass
class Fields:
    left: object
    right: object


class Slots:
    __slots__ = ("left", "right")


class StateGraph:
    """A random graph of nested state, with random in-place updates.

    If `seed` is 4 modulo 5, the graph includes objects that a checkpoint cannot serialize.
    """

    def __init__(self, seed):
        rng = random.Random(seed)
        self.nodes = [np.zeros(rng.choice([6, 70_000]))]
        for _ in range(6):
            self.nodes.append(self.build_node(rng))
        if seed % 5 == 4:
            self.opaque = [iter(range(10**6)), itertools.count(), [IPv4Address(1)]][seed // 5 % 3]

    def build_node(self, rng):
        # Any existing node may be a child, which gives aliases and cycles.
        child, number = rng.choice(self.nodes), rng.random()
        slots = Slots()
        slots.left, slots.right = child, number
        builders = [
            lambda: [child, number],
            lambda: {"child": child, (1, 2): np.float32(number)},
            lambda: (child, 2**70),
            lambda: deque([child], 3),
            lambda: defaultdict(list),
            lambda: Counter(),
            lambda: {rng.randrange(9)},
            lambda: self.nodes[0][1:4],
            lambda: np.full((2, 2), number),
            lambda: torch.tensor([number]),
            lambda: np.random.default_rng(rng.randrange(99)),
            lambda: random.Random(number),
            lambda: Fields(child, number),
            lambda: slots,
        ]
        return rng.choice(builders)()

    def update(self, seed):
        rng = random.Random(seed)
        node, other = rng.choice(self.nodes), rng.choice(self.nodes)
        match node:
            case _ if rng.random() < 0.05:
                self.nodes[rng.randrange(1, len(self.nodes))] = self.build_node(rng)
            case list() | deque():
                node.append(rng.choice([other, seed, seed]))
            case Counter():
                node[seed % 3] += 1
            case defaultdict():
                node[seed % 3].append(seed)
            case dict():
                node[seed % 3] = other
            case set():
                node ^= {seed % 9}
            case np.ndarray() | torch.Tensor():
                node[0] += 1
                node[-1] += 1
            case np.random.Generator() | random.Random():
                node.random()
            case Fields() | Slots():
                node.left = other
            case _ if vars(self).pop("optional", None) is None:
                self.optional = other

    def compute_checksum(self):
        """Hash every reachable value, and advance the opaque state."""
        visited = {}

        def describe(value):
            if isinstance(value, int | float | np.generic):
                return repr(value)
            if id(value) in visited:
                return visited[id(value)]
            if not isinstance(value, tuple):
                visited[id(value)] = len(visited)
            match value:
                case dict():
                    return [(key, describe(item)) for key, item in value.items()]
                case list() | tuple() | deque():
                    return list(map(describe, value))
                case Fields() | Slots():
                    return describe(value.left), describe(value.right)
                case np.random.Generator() | random.Random():
                    return value.random()
            return sorted(value) if isinstance(value, set) else float(value.sum())

        opaque = getattr(self, "opaque", iter([0]))
        if isinstance(opaque, list):
            opaque[0] += 1
        count = opaque[0] if isinstance(opaque, list) else next(opaque)
        description = count, describe(self.nodes), describe(getattr(self, "optional", 0))
        return zlib.crc32(repr(description).encode()) / 2**32


class GeneratedEnv(Point):
    def __init__(self, graph_seed):
        self.graph = StateGraph(graph_seed)

    def compute_goal(self):
        return self.graph.compute_checksum()

    def step(self, action):
        self.graph.update(int(self.np_random.integers(10**6)))
        return super().step(action)


class GeneratedSettings(Settings):
    graph_seed: int


class GeneratedTask(CountingTask):
    settings_type = GeneratedSettings

    def __init__(self, settings, num_envs, threads=1):
        super().__init__(settings, num_envs, threads)
        self.graph = StateGraph(settings.graph_seed)

    def compute_goal(self):
        return self.graph.compute_checksum()

    def _advance(self, actions, ids):
        self.graph.update(int(self.generators[ids[0]].integers(10**6)))
        return super()._advance(actions, ids)
