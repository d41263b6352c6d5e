"""Step slow Gymnasium environments in worker processes, with the same episodes as in one."""

import os
import pickle
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import pairwise
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from threadpoolctl import threadpool_limits

from rlkit.adapters.from_gymnasium.sync import MAX_GYMNASIUM_ENVS, GymnasiumBatchedEnv, stack_infos
from rlkit.adapters.from_gymnasium.worker_process import WorkerProcess
from rlkit.adapters.mujoco_install import REPORTED_WARNINGS, check_mujoco_install
from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.action_selection import RandomController
from rlkit.batched.env import GymEnv, Info, ResetOptions, Seeds
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.progress import log_message
from rlkit.runs.inputs.manifest import Redirects, active_redirects, redirect_inputs

# Takes the environment's index in the batch.
type EnvFactory = Callable[[int], GymEnv]

# The cost of one request to a worker. Workers are used only if they save more than this per step.
_ROUND_TRIP_SECONDS = 3e-4
_TRIAL_STEPS, _TRIAL_SECONDS = 9, 0.05


class _Trial(NamedTuple):
    """A few seeded steps of one environment, to time it and to compare it between processes."""

    step_seconds: float
    # The bytes of each step's observation and reward.
    outputs: list[bytes]
    # Whether the environment imported torch, or sampled from its global generator.
    uses_torch: bool

    def has_same_outputs(self, other: "_Trial") -> bool:
        return all(map(bytes.__eq__, self.outputs, other.outputs))


def _run_trial(name: str, make_env: EnvFactory) -> _Trial:
    durations: list[float] = []
    outputs, had_torch = [], "torch" in sys.modules
    with closing(GymnasiumBatchedEnv(name, make_env, 1, exact=True)) as env:
        env.reset(env.all_ids, [0])
        controller, space = RandomController(env), env.envs[0].observation_space
        while len(durations) < _TRIAL_STEPS and sum(durations) < _TRIAL_SECONDS:
            action, start_time = controller.act(env.all_ids)[0], time.perf_counter()
            observation, reward, terminated, truncated, env.infos[0] = env.envs[0].step(action)
            durations.append(time.perf_counter() - start_time)
            # The batch reports a malformed observation at its first step.
            with suppress(ValueError, LookupError, TypeError):
                values = gym.spaces.flatten(space, observation), reward
                outputs.append(b"".join(np.asarray(each).tobytes() for each in values))
            if terminated or truncated:
                env.reset(env.all_ids)
    assert env.global_rng
    uses_torch = "torch" in (env.global_rng.used if had_torch else sys.modules)
    return _Trial(statistics.median(durations), outputs, uses_torch)


def open_gymnasium_batch(
    name: str, make_env: EnvFactory, num_envs: int, exact: bool, threads: int
) -> BatchedEnv:
    """Return a batch in up to `threads` worker processes, or in this process if that is faster."""
    worker_count = min(threads, num_envs)
    if worker_count > 1 and os.name == "posix" and num_envs <= MAX_GYMNASIUM_ENVS:
        trial = _run_trial(name, make_env)
        overlapped_steps = num_envs - -(-num_envs // worker_count)
        if trial.step_seconds * overlapped_steps > _ROUND_TRIP_SECONDS:
            with ExitStack() as stack:
                try:
                    env = SubprocessBatchedEnv(
                        name, make_env, num_envs, exact, worker_count, trial.uses_torch
                    )
                    stack.callback(env.close)
                    # A worker imports modules again, so it lacks changes made to them at run time.
                    # If two local trials differ too, the environment is just nondeterministic.
                    if trial.has_same_outputs(env.run_trial()) or not trial.has_same_outputs(
                        _run_trial(name, make_env)
                    ):
                        stack.pop_all()
                        return env
                    reason = "it behaves differently there; pass its settings as env.* keys"
                except Exception as error:
                    reason = f"{type(error).__name__}: {error}"
            log_message(
                f"{name} cannot run in worker processes ({reason}), so it runs in this one."
            )
    return GymnasiumBatchedEnv(name, make_env, num_envs, exact)


def resolve_main_entry_points(spec: EnvSpec) -> EnvSpec:
    """Replace each "__main__:Name" entry point with its object, which a worker cannot import."""
    objects: dict[str, Any] = {
        key: load_env_creator(value)
        for key in ("entry_point", "vector_entry_point")
        if str(value := getattr(spec, key)).startswith(("__main__:", "__mp_main__:"))
    }
    return replace(spec, **objects) if objects else spec


def _serialize_registry() -> dict[str, bytes]:
    """Pickle each Gymnasium spec separately, so that an unpicklable one does not block the rest."""
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):
            specs[env_id] = cloudpickle.dumps(resolve_main_entry_points(spec))
    return specs


class _Shard(GymnasiumBatchedEnv):
    """One worker's contiguous range of the environments."""

    def __init__(self, name: str, make_env: EnvFactory, env_indices: range, exact: bool) -> None:
        super().__init__(name, lambda row: make_env(env_indices[row]), len(env_indices), exact)
        self.run_trial = partial(_run_trial, name, make_env)

    def advance(self, ids: Ids, actions: Array) -> tuple[Step, bool]:
        return self.step(actions, ids), self.defines_success


class _ProcessState(NamedTuple):
    """The global state that a worker copies from its parent."""

    argv: list[str]
    specs: Mapping[str, bytes]
    redirects: Redirects
    mujoco_warnings: set[str]
    uses_torch: bool


@contextmanager
def _open_shard(parent: _ProcessState, make_shard: bytes) -> Iterator[GymnasiumBatchedEnv]:
    """Apply `parent` in a worker, and only then unpickle and call `make_shard`."""
    sys.argv[:] = parent.argv
    if parent.uses_torch:
        # Its global generator is seeded only if it is loaded before the environments are.
        import_module("torch")
    REPORTED_WARNINGS.update(parent.mujoco_warnings)
    # Importing an environment's module registers its ids again.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    with redirect_inputs(parent.redirects):
        with check_mujoco_install():
            for env_id in parent.specs.keys() - gym.registry.keys():
                with suppress(Exception):
                    gym.registry[env_id] = pickle.loads(parent.specs[env_id])
            shard = pickle.loads(make_shard)()
        with closing(shard), threadpool_limits(1):
            yield shard


class SubprocessBatchedEnv(BatchedEnv):
    """Divides the environments among `worker_count` processes, which construct and step them."""

    evaluator_type = GymnasiumBatchedEnv.evaluator_type
    needs_32bit_seeds = needs_render_mode = True
    defines_success = False

    def __init__(
        self,
        name: str,
        make_env: EnvFactory,
        num_envs: int,
        exact: bool,
        worker_count: int,
        uses_torch: bool,
    ) -> None:
        super().__init__(None, num_envs, worker_count)
        self.name = name
        self._bounds = np.arange(worker_count + 1) * num_envs // worker_count
        shard_factories = [
            cloudpickle.dumps(partial(_Shard, name, make_env, range(*bounds), exact))
            for bounds in pairwise(self._bounds)
        ]
        state = _ProcessState(
            sys.argv, _serialize_registry(), active_redirects, REPORTED_WARNINGS, uses_torch
        )
        with ExitStack() as stack:
            self._workers = [
                stack.enter_context(closing(WorkerProcess(name))) for _ in shard_factories
            ]
            self._call(
                {k: partial(_open_shard, state, each) for k, each in enumerate(shard_factories)}
            )
            get_spaces = attrgetter("observation_space", "action_space", "structured_space")
            self.observation_space, self.action_space, self.structured_space = self._call(
                {0: get_spaces}
            )[0]
            self._exit_stack = stack.pop_all()

    def _call(
        self, requests: Mapping[int, Callable[..., object]], by_value: bool = False
    ) -> list[Any]:
        """Apply each function to the shard with that index, in parallel, and return the results.

        `by_value` selects the slower cloudpickle, for requests that may contain a user's objects.
        """
        serialize = cloudpickle.dumps if by_value else pickle.dumps
        messages = {index: serialize(request) for index, request in requests.items()}
        try:
            for index, message in messages.items():
                self._workers[index].send_request(message)
            replies = [self._workers[index].receive_reply() for index in requests]
        except BaseException:
            # Unread replies would be taken for the replies to later requests.
            for worker in self._workers:
                worker.kill()
            raise
        for _, error in replies:
            if error is not None:
                raise error
        return [result for result, _ in replies]

    def _split_ids(self, ids: Ids) -> dict[int, slice]:
        """Return the slice of `ids` in each shard, by shard index. Empty slices are omitted."""
        bounds = pairwise(np.searchsorted(ids, self._bounds).tolist())
        return {
            index: slice(start, end) for index, (start, end) in enumerate(bounds) if start < end
        }

    def _call_method(
        self, name: str, ids: Ids, *columns: Array | Sequence[object], **kwargs: object
    ) -> list[Any]:
        """Call a method of each shard with its local `ids`, its rows of `columns`, and `kwargs`."""
        requests = {
            index: methodcaller(
                name, ids[rows] - self._bounds[index], *(each[rows] for each in columns), **kwargs
            )
            for index, rows in self._split_ids(ids).items()
        }
        return self._call(requests, by_value=any(kwargs.values()))

    def run_trial(self) -> _Trial:
        trial: _Trial = self._call({0: methodcaller("run_trial")})[0]
        return trial

    def _call_start(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> Array:
        return np.concatenate(self._call_method("reset", ids, seeds, options=options))

    def _start(self, ids: Ids, options: ResetOptions) -> Array:
        return self._call_start(ids, [None] * len(ids), options)

    def _advance(self, actions: Array, ids: Ids) -> Step:
        steps, defines_success = zip(*self._call_method("advance", ids, actions), strict=True)
        self.defines_success |= any(defines_success)
        return Step(*map(np.concatenate, zip(*steps, strict=True)))

    def get_info_columns(self, ids: Ids) -> Mapping[str, Array]:
        return stack_infos(self.get_info_rows(ids))

    def get_info_scalars(self, ids: Ids) -> list[dict[str, float]]:
        return [row for rows in self._call_method("get_info_scalars", ids) for row in rows]

    def get_info_rows(self, ids: Ids) -> list[Info]:
        return [row for rows in self._call_method("get_info_rows", ids) for row in rows]

    def get_action_masks(self, ids: Ids) -> Bools | None:
        if isinstance(self.action_space, gym.spaces.Box):
            return None
        shard_masks = self._call_method("get_action_masks", ids)
        template = next((masks for masks in shard_masks if masks is not None), None)
        if template is None:
            return None
        all_masks = np.ones((len(ids), template.shape[1]), bool)
        for rows, masks in zip(self._split_ids(ids).values(), shard_masks, strict=True):
            all_masks[rows] = True if masks is None else masks
        return all_masks

    def get_episode_returns(self, ids: Ids, reward_sums: Floats) -> Floats:
        returns = self._call_method("get_episode_returns", ids, reward_sums)
        return np.concatenate(returns) if returns else reward_sums

    def map_gym_envs[Result](
        self, env_indices: Sequence[int], function: Callable[[GymEnv], Result]
    ) -> list[Result]:
        ids, rows = np.unique(np.array(env_indices, int) % self.num_envs, return_inverse=True)
        shard_results = self._call_method("map_gym_envs", ids, function=function)
        results = [result for each in shard_results for result in each]
        return [results[row] for row in rows]

    def track_state(self) -> None:
        self._call(dict.fromkeys(range(len(self._workers)), methodcaller("track_state")))

    def state_dict(self) -> StateDict:
        shards = self._call(dict.fromkeys(range(len(self._workers)), methodcaller("state_dict")))
        return {"envs": [state for shard in shards for state in shard["envs"]]}

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        requests = {
            index: methodcaller(
                "load_state_dict", {key: state[key][rows] for key in state.keys() & {"envs"}}
            )
            for index, rows in self._split_ids(self.all_ids).items()
        }
        for index, env_state in enumerate(state.get("envs", ())):
            self.generators.setdefault(index, np.random.default_rng(0))
            self.elapsed_steps[index] = env_state["elapsed_steps"]
            self.defines_success |= env_state.get("defines_success", False)
        return RestoreResult.merge(self._call(requests))

    def close(self) -> None:
        self._exit_stack.close()
