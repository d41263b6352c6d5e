"""Private states for the global generators of NumPy, Python and torch, for code that uses them."""

import ctypes
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypedDict

import numpy as np

from rlkit.arrays import Array

_CHECK_INTERVAL = 1000
_LCG_MULTIPLIER, _LCG_INCREMENT = 1_664_525, 1_013_904_223
# 624 words and the index of the next one.
_MT19937_STATE_BYTES = 625 * 4
_np_random: Any = np.random


class _Source(NamedTuple):
    """One global generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]
    # Returns a value that changes with every sample.
    get_position: Callable[[], object]


def _get_numpy_position() -> object:
    bits = _np_random.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return repr(bits.state)
    # `state` takes 100 times as long, because it copies the 624 words one by one.
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_STATE_BYTES)


# NumPy's state is the bit generator itself, which is faster to exchange than to copy.
_NUMPY = _Source(
    _np_random.get_bit_generator, _np_random.set_bit_generator, _np_random.seed, _get_numpy_position
)
# A copy also holds the cached normal sample, which an exchange discards.
_NUMPY_COPY = _NUMPY._replace(
    get_state=partial(_np_random.get_state, legacy=False), set_state=_np_random.set_state
)
_PYTHON = _Source(random.getstate, random.setstate, random.seed, random.getstate)


def _make_torch_source(generator: Any) -> _Source:
    get_state = generator.get_state
    return _Source(
        get_state, generator.set_state, generator.manual_seed, lambda: get_state().numpy().tobytes()
    )


def _find_sources(numpy_source: _Source = _NUMPY) -> dict[str, _Source]:
    # Code that samples from torch has imported it.
    torch = sys.modules.get("torch")
    sources = {"numpy": numpy_source, "python": _PYTHON}
    return sources | {"torch": _make_torch_source(torch.default_generator)} if torch else sources


def seed_global_rng(seed: int) -> None:
    for source in _find_sources().values():
        source.seed(seed % 2**32)


class GlobalRngTracker:
    """Saves and loads the global generators that have been sampled since its construction."""

    def __init__(self) -> None:
        self._sources = _find_sources(_NUMPY_COPY)
        self._positions = {name: source.get_position() for name, source in self._sources.items()}

    def state_dict(self) -> dict[str, object]:
        return {
            name: source.get_state()
            for name, source in self._sources.items()
            if source.get_position() != self._positions[name]
        }

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        for name, value in state.items():
            self._sources[name].set_state(value)


class IsolatedGlobalRng:
    """A seeded state of NumPy's global generator, and of torch's if torch is loaded."""

    def __init__(self, seed: int, device: str = "cpu") -> None:
        self._sources: list[_Source] = [_NUMPY]
        self._states: list[Any] = [np.random.MT19937(seed)]
        if torch := sys.modules.get("torch"):
            generators = [torch.default_generator]
            if device == "cuda":
                # This initializes CUDA, which has no generators until then.
                index = torch.cuda.current_device()
                generators.append(torch.cuda.default_generators[index])
            self._sources += map(_make_torch_source, generators)
            self._states += (
                torch.Generator(each.device).manual_seed(seed).get_state() for each in generators
            )

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Swap this state with the global one. A nested call reactivates the caller's state."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, source in enumerate(self._sources):
            state, self._states[index] = self._states[index], source.get_state()
            source.set_state(state)

    def state_dict(self) -> dict[str, Array]:
        """Return the state, which must not be active. Torch's generators are "0" and "1"."""
        numpy_bits, *torch_states = self._states
        return numpy_bits.state["state"] | {str(k): s.numpy() for k, s in enumerate(torch_states)}  # type: ignore[no-any-return]

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Load the generators in `state`. A resumed run may have more, if it moved to CUDA."""
        if state:
            words = {"key": state["key"], "pos": int(state["pos"])}
            self._states[0].state = {"bit_generator": "MT19937", "state": words}
        for index, current in enumerate(self._states[1:]):
            if str(index) in state:
                self._states[index + 1] = current.new_tensor(state[str(index)])


class _GlobalRngFork:
    """Not a generator function, whose cleanup would run when an unclosed environment is freed."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        # The caller's bit generator is restored first, and then its cached normal sample.
        sources = _NUMPY, *_find_sources(_NUMPY_COPY).values()
        self._states = [(source, source.get_state()) for source in sources]
        _NUMPY.set_state(np.random.MT19937(0))
        seed_global_rng(self._seed)

    def __exit__(self, *exception: object) -> None:
        for source, state in self._states:
            source.set_state(state)


def fork_global_rng(seed: int) -> AbstractContextManager[None]:
    """Return a context that seeds all global generators, and restores the caller's on exit."""
    return _GlobalRngFork(seed)


class EnvRngState(TypedDict):
    seed: int
    # This environment's share of `PerEnvGlobalRng.step_count`.
    step_count: float
    # The state of each generator that is in use, by name. None if it has not been seeded yet.
    states: dict[str, object]


class PerEnvGlobalRng:
    """Gives each environment its own global generators, which are seeded for every episode.

    An episode then depends only on its seed and actions. Swapping costs more than a small
    environment's step, so after the first steps only the generators in use are swapped, and the
    others are checked periodically. Use this inside `fork_global_rng`.
    """

    def __init__(self, num_envs: int) -> None:
        self._seeds = [0] * num_envs
        self.step_count = 0
        self.used: set[str] = set()
        # By generator name, then by environment index.
        self._states: dict[str, dict[int, object]] = defaultdict(dict)
        self._select_swapped()

    def _select_swapped(self) -> None:
        self._sources = _find_sources()
        self.swapped, self._positions = [], {}
        for name, source in self._sources.items():
            if name in self.used or self.step_count < _CHECK_INTERVAL:
                self.swapped.append((name, source, self._states[name]))
            else:
                self._states[name].clear()
                self._positions[name] = source.get_position()

    def count_steps(self, count: int) -> None:
        self.step_count += count
        if self.step_count % _CHECK_INTERVAL < count:
            for name, position in self._positions.items():
                if position != self._sources[name].get_position():
                    self.used.add(name)
            is_current = self._positions.keys() == self._sources.keys() - self.used
            if not is_current or self._has_new_source():
                self._select_swapped()

    def _has_new_source(self) -> bool:
        """The learner, or the environment's own methods, may have imported torch."""
        return "torch" not in self._sources and "torch" in sys.modules

    def start_episode(self, env_index: int, seed: int | None) -> None:
        """Set the episode's seed. With None, it follows from the previous one by an LCG."""
        if self._has_new_source():
            self._select_swapped()
        next_seed = _LCG_MULTIPLIER * self._seeds[env_index] + _LCG_INCREMENT
        self._seeds[env_index] = int(next_seed if seed is None else seed) % 2**32

    def call[**Parameters, Result](
        self,
        env_index: int,
        reseed: bool,
        function: Callable[Parameters, Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Call `function` with the environment's generators, after seeding them if `reseed`."""
        outer_states, positions = [], {}
        for name, source, states in self.swapped:
            outer_states.append(source.get_state())
            if env_index in states:
                source.set_state(states[env_index])
            elif source is _NUMPY:
                source.set_state(np.random.MT19937())
            if reseed or env_index not in states:
                source.seed(self._seeds[env_index])
            if name not in self.used:
                positions[name] = source.get_position()
        try:
            return function(*args, **kwargs)
        finally:
            for (name, source, states), outer in zip(self.swapped, outer_states, strict=True):
                if name in positions and positions[name] != source.get_position():
                    self.used.add(name)
                states[env_index] = source.get_state()
                source.set_state(outer)

    def get_env_state(self, env_index: int) -> EnvRngState:
        states = {name: self._states[name].get(env_index) for name in sorted(self.used)}
        if isinstance(bits := states.get("numpy"), np.random.MT19937):
            states["numpy"] = bits.state
        step_count = self.step_count / len(self._seeds)
        return {"seed": self._seeds[env_index], "step_count": step_count, "states": states}

    def load_env_state(self, env_index: int, state: EnvRngState) -> None:
        self._seeds[env_index] = state["seed"]
        for name in {*self._states, *state["states"]}:
            states = self._states[name]
            states.pop(env_index, None)
            if (stored := state["states"].get(name)) is not None:
                states[env_index] = stored
                if name == "numpy":
                    states[env_index] = bits = np.random.MT19937()
                    bits.state = stored  # type: ignore[assignment]

    def state_dicts(self) -> list[EnvRngState]:
        """Return one state for each environment. They may be loaded into other batch sizes."""
        return list(map(self.get_env_state, range(len(self._seeds))))

    def load_state_dicts(self, states: Sequence[EnvRngState]) -> None:
        for env_index, state in enumerate(states):
            self.load_env_state(env_index, state)
        self.step_count = round(sum(state["step_count"] for state in states))
        self.used = {name for state in states for name in state["states"]}
        self._select_swapped()


def get_previous_seed(seed: int) -> int:
    """Return the seed from which `start_episode` derives `seed`."""
    return (seed - _LCG_INCREMENT) * pow(_LCG_MULTIPLIER, -1, 2**32) % 2**32
