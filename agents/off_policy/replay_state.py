"""Checkpoint state of any replay buffer with SB3's layout: rlkit's, SB3's or a subclass."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers

from rlkit.agents.nn.array_ops import ArrayOrTensor, to_array
from rlkit.arrays import Array
from rlkit.checkpoint.serialization import UnsupportedValueError, decode_state, encode_state
from rlkit.checkpoint.state_dict import GroupAccessor
from rlkit.errors import InputError
from rlkit.settings import flattened

# Observations are compared, and copied to a device, in chunks of about this many values.
_CHUNK_SIZE = 2**20
# `next_observations` is stored sparsely if at most this fraction differs from the next position's
# `observations`. This bounds the memory that saving allocates.
_MAX_SPARSE_FRACTION = 0.25


def describe_replay_state(buffer: buffers.ReplayBuffer) -> GroupAccessor:
    return GroupAccessor(
        lambda: capture_buffer(buffer), lambda arrays: restore_buffer(buffer, arrays)
    )


def describe_her_infos(buffer: HerReplayBuffer, unrestored: list[str]) -> GroupAccessor:
    """Describe the `info` dicts that the buffer passes to `compute_reward`.

    Keys whose values cannot be serialized are dropped, and appended to `unrestored` on loading.
    """

    def get_arrays() -> dict[str, Array]:
        # "episode" holds a wall-clock time, which would make checkpoints irreproducible.
        infos = [
            {key: value for key, value in info.items() if key != "episode"}
            for info in buffer.infos[: buffer.size()].flat
        ]
        try:
            return encode_state((infos, []))
        except UnsupportedValueError:
            keys = {k for info in infos for k, value in info.items() if not _is_serializable(value)}
            infos = [{k: value for k, value in info.items() if k not in keys} for info in infos]
            return encode_state((infos, sorted(keys, key=str)))

    def load_arrays(arrays: dict[str, Array]) -> None:
        infos, dropped_keys = decode_state(arrays) if arrays else ([], [])
        buffer.infos.reshape(-1)[: len(infos)] = infos
        unrestored.extend(f"HerReplayBuffer.infos[{key!r}]" for key in dropped_keys)

    return GroupAccessor(get_arrays, load_arrays)


def _is_serializable(value: object) -> bool:
    try:
        return bool(encode_state(value))
    except UnsupportedValueError:
        return False


def check_replay_settings(saved: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Reject a resume whose `current` agent settings need another layout than the `saved` ones."""
    for key in "buffer_size", "replay_buffer_class", "optimize_memory_usage":
        if saved.get(key) != current.get(key):
            raise InputError(
                f"agent.{key} = {current.get(key)!r} cannot be set on resume; the stored replay "
                f"buffer has {saved.get(key)!r}. Start a new run with --set init_from=RUN"
            )


def truncate_episodes(buffer: object) -> None:
    """Mark unfinished episodes as truncated, so that no n-step return or goal crosses a reset."""
    if hasattr(buffer, "truncate_last_trajectory"):
        with warnings.catch_warnings(action="ignore"):
            buffer.truncate_last_trajectory()
    elif (
        isinstance(buffer, buffers.ReplayBuffer)
        and buffer.size()
        and buffer.handle_timeout_termination
    ):
        unfinished = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, unfinished] = buffer.timeouts[buffer.pos - 1, unfinished] = 1


def _get_columns(buffer: buffers.ReplayBuffer) -> dict[str, Any]:
    return {
        name: value
        for name, value in flattened(vars(buffer)).items()
        if torch.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    }


def _iter_chunks(column: ArrayOrTensor) -> Iterator[slice]:
    step = max(_CHUNK_SIZE // max(np.prod(column.shape[1:], dtype=int), 1), 1)
    return (slice(start, min(start + step, len(column))) for start in range(0, len(column), step))


def capture_buffer(buffer: buffers.ReplayBuffer) -> dict[str, Array]:
    """Return views of the positions in use. `optimize_memory_usage` also writes position `pos`."""
    layout = buffer.buffer_size, buffer.n_envs
    length = buffer.buffer_size if buffer.full else buffer.pos + 1
    columns = {
        name: column[:length] if column.shape[:2] == layout else column
        for name, column in _get_columns(buffer).items()
    }
    if "next_observations" in columns:
        observations, next_observations = columns["observations"], columns["next_observations"]
        differs = np.ones((length, buffer.n_envs), bool)
        for chunk in _iter_chunks(observations[1:]):
            unequal = next_observations[chunk] != observations[1:][chunk]
            differs[chunk] = to_array(unequal.reshape(*unequal.shape[:2], -1).any(2))
        if differs.mean() <= _MAX_SPARSE_FRACTION:
            indices = columns["last_indices"] = np.flatnonzero(differs)
            transitions = columns.pop("next_observations").reshape(-1, *observations.shape[2:])
            columns["last_observations"] = transitions[indices]
    place = np.array([buffer.buffer_size, buffer.pos, buffer.full])
    return {name: to_array(column) for name, column in columns.items()} | {"place": place}


def restore_buffer(buffer: buffers.ReplayBuffer, arrays: dict[str, Array]) -> None:
    size, position, full = arrays["place"].tolist()
    if size != buffer.buffer_size or not 0 <= position < size:
        raise ValueError(
            f"has {size:,} positions per environment and pos={position}; "
            f"expected {buffer.buffer_size:,} positions"
        )
    buffer.pos, buffer.full = position, bool(full)
    for name in (name for name in arrays if name.startswith("flags.")):
        if not hasattr(buffer, "flags"):
            raise ValueError("has reset steps, which agent.replay_buffer_kwargs does not support")
        buffer.flags[name.removeprefix("flags.")] = np.zeros((size, *arrays[name].shape[1:]), bool)
    for name, column in _get_columns(buffer).items():
        if name != "next_observations" or name in arrays:
            _copy_rows(column if column.ndim else column[None], np.atleast_1d(arrays[name]))
    if "last_indices" in arrays:
        observations, next_observations = buffer.observations, buffer.next_observations
        length = len(arrays["observations"])
        next_observations[:length][:-1] = observations[1:length]
        next_observations[length - 1] = observations[0]
        transitions = next_observations.reshape(-1, *observations.shape[2:])
        _copy_rows(transitions, arrays["last_observations"], arrays["last_indices"])


def _copy_rows(column: ArrayOrTensor, array: Array, indices: Array | None = None) -> None:
    """Copy `array` to the rows `indices` of `column`, or to its first rows."""
    for chunk in _iter_chunks(array):
        rows = chunk if indices is None else indices[chunk].copy()
        if isinstance(column, np.ndarray):
            column[rows] = array[chunk]
        else:
            # `torch.tensor` copies, so it accepts a read-only array.
            column[rows] = torch.tensor(array[chunk], device=column.device)
