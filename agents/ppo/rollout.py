"""The data of one PPO update: the rollout, its advantages and its minibatches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from rlkit.agents.nn.array_ops import ArrayOrTensor, take_rows, to_device
from rlkit.agents.ppo.network import HiddenState
from rlkit.arrays import Bools, Floats, Ids
from rlkit.jit.decorators import jit_no_alloc

# oneDNN compiles a kernel per shape and CUDA captures a graph per shape, so sizes are rounded:
# extra LSTM columns up to a multiple of 4, and valid rows down to a multiple of batch_size / 32.
_COLUMN_MULTIPLE, _MAX_BATCH_SHAPES = 4, 32


@dataclass(frozen=True)
class Rollout:
    """The fields that the network reads are on `device`, flattened to `steps * num_envs` rows.

    The others have the leading axes (steps, num_envs), and values a last axis of heads. With a
    tensor environment, `observations`, `values` and `next_values` are on `device` too.
    """

    device: torch.device
    # One array per step. Images are large, and most updates never need them concatenated.
    observations: Sequence[ArrayOrTensor]
    inputs: ArrayOrTensor
    actions: ArrayOrTensor
    log_probs: ArrayOrTensor
    rewards: Floats
    # Also True at a reset step, since the next step starts an episode.
    dones: Bools
    values: ArrayOrTensor
    # The value of each step's next state: 0 after termination, bootstrapped after truncation.
    next_values: ArrayOrTensor
    # The hidden state at the start of each sequence: (towers, sequences * num_envs, width).
    hidden_states: HiddenState
    action_masks: ArrayOrTensor | None
    # False at reset steps, which are not transitions. None if the rollout has no reset step.
    valid_mask: Bools | None

    def select_valid_rows(self, rows: ArrayOrTensor) -> ArrayOrTensor:
        """Drop the reset steps from flattened `rows`."""
        if self.valid_mask is None:
            return rows
        indices = np.flatnonzero(self.valid_mask)
        return take_rows(rows, indices if isinstance(rows, np.ndarray) else self.upload(indices))

    def upload(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Return `values` on `device`."""
        return to_device(values, self.device) if isinstance(values, np.ndarray) else values

    @property
    def valid_rows(self) -> slice | Ids:
        """The index of the transitions among the flattened rows."""
        return slice(None) if self.valid_mask is None else np.flatnonzero(self.valid_mask)


class Minibatch(NamedTuple):
    inputs: ArrayOrTensor
    hidden_state: HiddenState
    # The rows of `inputs` that are not padding, or None for all. The fields below have only these.
    valid_rows: ArrayOrTensor | None
    actions: ArrayOrTensor
    log_probs: ArrayOrTensor
    advantages: ArrayOrTensor
    returns: ArrayOrTensor
    action_masks: ArrayOrTensor | None = None
    # The values at collection time. Only `clip_range_vf` needs them.
    values: ArrayOrTensor | None = None

    def drop_padding(self, rows: ArrayOrTensor) -> ArrayOrTensor:
        return rows if self.valid_rows is None else take_rows(rows, self.valid_rows)


def estimate_advantages(
    rollout: Rollout, rewards: Floats, gamma: float, gae_lambda: float
) -> ArrayOrTensor:
    """Compute generalized advantage estimates, separately for each value head."""
    discounts = np.float32(gamma * gae_lambda) * ~rollout.dones
    is_on_host = isinstance(rollout.values, np.ndarray)
    step_rewards = rewards if is_on_host else rollout.upload(rewards)
    advantages = step_rewards + gamma * rollout.next_values - rollout.values
    if isinstance(advantages, np.ndarray):
        _accumulate_advantages(advantages, discounts)
        return advantages
    steps, weights = advantages.unbind(), torch.as_tensor(rollout.upload(discounts[..., None]))
    for step in range(len(steps) - 2, -1, -1):
        steps[step].addcmul_(weights[step], steps[step + 1])
    return advantages


@jit_no_alloc
def _accumulate_advantages(advantages: Floats, discounts: Floats) -> None:
    step_count, num_envs, head_count = advantages.shape
    for step in range(step_count - 2, -1, -1):
        for env in range(num_envs):
            for head in range(head_count):
                next_advantage = advantages[step + 1, env, head]
                advantages[step, env, head] += discounts[step, env] * next_advantage


@jit_no_alloc
def accumulate_discounted_returns(
    rewards: Floats, dones: Bools, gamma: float, running_returns: Floats
) -> None:
    """Replace each reward in place with its episode's discounted sum up to that step.

    `running_returns` carries the sums from one rollout to the next.
    """
    for step in range(len(rewards)):
        for env in range(len(running_returns)):
            rewards[step, env] += np.float32(gamma) * running_returns[env]
            running_returns[env] = 0 if dones[step, env] else rewards[step, env]


def iter_minibatches(
    rollout: Rollout,
    advantages: ArrayOrTensor,
    batch_size: int,
    sequence_length: int,
    rng: np.random.Generator,
    with_values: bool = False,
) -> Iterator[Minibatch]:
    """Yield one shuffled epoch of transitions, in sequences if the policy is recurrent."""
    inputs = rollout.inputs
    columns = [
        rollout.actions,
        rollout.log_probs,
        rollout.upload(advantages.sum(2).ravel()),
        rollout.upload((advantages + rollout.values).reshape(len(inputs), -1)),
        rollout.action_masks,
        rollout.upload(rollout.values.reshape(len(inputs), -1)) if with_values else None,
    ]
    if rollout.hidden_states:
        batches = _iter_sequence_batches(rollout, batch_size, sequence_length, rng)
    else:
        batches = _iter_row_batches(rollout, batch_size, rng)
    for input_rows, hidden_state, valid_rows in batches:
        rows = input_rows if valid_rows is None else take_rows(input_rows, valid_rows)
        fields = (None if column is None else take_rows(column, rows) for column in columns)
        yield Minibatch(take_rows(inputs, input_rows), hidden_state, valid_rows, *fields)  # type: ignore[arg-type]


# The rollout's row for each input, and a `Minibatch`'s `hidden_state` and `valid_rows`.
type _BatchIndices = tuple[ArrayOrTensor, HiddenState, ArrayOrTensor | None]


def _get_row_multiple(batch_size: int, row_count: int) -> int:
    multiple = batch_size // _MAX_BATCH_SHAPES
    return multiple if 0 < multiple <= row_count else 1


def _iter_row_batches(
    rollout: Rollout, batch_size: int, rng: np.random.Generator
) -> Iterator[_BatchIndices]:
    if rollout.valid_mask is None:
        order = rng.permutation(len(rollout.inputs))
        stops = [*range(batch_size, len(order), batch_size), len(order)]
    else:
        # Spread the rows evenly: a last minibatch of a few rows would give a noisy step. Each
        # epoch omits fewer than `multiple` random rows.
        order = rng.permutation(np.flatnonzero(rollout.valid_mask))
        count, multiple = -(-len(order) // batch_size), _get_row_multiple(batch_size, len(order))
        stops = [len(order) // multiple * k // count * multiple for k in range(1, count + 1)]
    rows = to_device(order, rollout.device)
    for start, stop in pairwise([0, *stops]):
        yield rows[start:stop], (), None


def _iter_sequence_batches(
    rollout: Rollout, batch_size: int, length: int, rng: np.random.Generator
) -> Iterator[_BatchIndices]:
    """Arrange sequences in columns for a single fused LSTM call, which cannot reset its state.

    If an episode starts inside a sequence, the remaining steps move to an extra column with a zero
    hidden state. Reset steps become padding.
    """
    num_envs, valid_mask, device = rollout.dones.shape[1], rollout.valid_mask, rollout.device
    order = rng.permutation(len(rollout.inputs) // length)
    offsets = np.arange(length)[:, np.newaxis]
    for start in range(0, len(order), batch_size // length):
        sequences = order[start : start + batch_size // length]
        blocks, env_ids = np.divmod(sequences, num_envs)
        steps = (blocks * length + offsets) * num_envs + env_ids
        is_valid = np.ones(steps.shape, bool) if valid_mask is None else valid_mask.ravel()[steps]
        if not is_valid.any():
            continue
        is_start = np.zeros(steps.shape, bool)
        is_start[1:] = rollout.dones.ravel()[steps[:-1]] & is_valid[1:]

        start_count = int(is_start.sum())
        extra_columns = -(-start_count // _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
        width = len(sequences) + extra_columns
        columns = np.broadcast_to(np.arange(len(sequences)), steps.shape).copy()
        columns[is_start] = len(sequences) + np.arange(start_count)
        # Later episodes have higher columns, so a running maximum gives each step's column.
        columns = np.maximum.accumulate(columns)
        positions = offsets - np.maximum.accumulate(offsets * is_start)
        valid_rows = (positions * width + columns)[is_valid]

        # Padding repeats a real transition, because an extractor's BatchNorm also receives it.
        input_rows = np.full(length * width, 0 if valid_mask is None else valid_mask.argmax())
        input_rows[valid_rows] = steps[is_valid]
        if valid_mask is not None:
            surplus = len(valid_rows) % _get_row_multiple(batch_size, len(valid_rows))
            valid_rows = rng.permutation(valid_rows)[surplus:]
        indices = torch.as_tensor(to_device(sequences, device))
        hidden_state = tuple(
            torch.nn.functional.pad(part.index_select(1, indices), (0, 0, 0, extra_columns))
            for part in rollout.hidden_states
        )
        yield to_device(input_rows, device), hidden_state, to_device(valid_rows, device)
