"""The `state_dict` encoding, and the attribute fallback."""

import dataclasses
import enum
import itertools
import json
import random
import threading
import types
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import ClassVar, NamedTuple
from uuid import UUID

import numpy as np
import pytest
import torch

from rlkit.checkpoint.fallback import AttributeTracker
from rlkit.checkpoint.serialization import decode_state, encode_state
from rlkit.errors import InputError


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 1, -0.0, float("nan"), float("inf"), "text", b"\xff", 1j, 2**300, range(3)],
        {(1, "a"): {2: [], None: ()}, 0.5: frozenset({3}), np.int64(4): {1, 2}},
        [deque([1, 2], 5), OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1]), Path("a")],
        [date(2020, 2, 29), datetime(2020, 1, 2, 3, 4, 5, 6), timedelta(-1, 2, 3)],
        [Decimal("0.10"), Fraction(-1, 3), slice(None, 2)],
        [np.float32(0.1), np.float32(2)],
        [np.float32, bool, np.bool_, np.dtype(">i2")],
        [np.float64(0.1), 0.1, np.str_("a"), np.bool_(True)],
        [np.zeros((0, 2), "f2"), np.array(3), np.array(["ab"]), np.arange(9)[::-2]],
        np.ones(2, [("a", "f4", (2,)), ("b", "M8[s]")]),
        np.array([[1], "a", None], object),
        [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(2), torch.zeros(0)],
    ],
)
def test_round_trip_preserves_values_and_types(value):
    assert repr(decode_state(encode_state(value))) == repr(value)


def test_large_array_is_stored_as_bytes_in_its_memory_order():
    table = np.asfortranarray(np.random.default_rng(0).random((300, 300)))
    arrays = encode_state({"table": table})
    assert arrays["data"].nbytes == table.nbytes
    assert arrays["tree"].nbytes < 200
    restored = decode_state(arrays)["table"]
    assert np.array_equal(restored, table)
    assert restored.flags.f_contiguous


@pytest.mark.parametrize(
    ("rng", "sample"),
    [
        (np.random.default_rng(1), lambda rng: (rng.normal(), rng.spawn(1)[0].random())),
        (np.random.Generator(np.random.Philox(1)), lambda rng: rng.random()),
        (np.random.RandomState(1), lambda rng: rng.normal()),
        (random.Random(1), lambda rng: rng.gauss()),
        (torch.Generator().manual_seed(1), lambda rng: torch.rand(1, generator=rng).item()),
    ],
)
def test_round_trip_continues_random_sequence(rng, sample):
    sample(rng)
    restored = decode_state(encode_state(rng))
    assert sample(restored) == sample(rng)


def test_padding_of_structured_array_is_not_stored():
    dtype = np.dtype([("a", "u1"), ("b", "u4")], align=True)
    array = np.full(8, 255, np.uint8).view(dtype)
    assert encode_state(array)["data"].tolist() == [255, 0, 0, 0, 255, 255, 255, 255]


def test_round_trip_preserves_aliases_views_and_cycles():
    base, hidden, cycle = np.arange(6.0), np.zeros(4), []
    cycle.append(cycle)
    state = decode_state(encode_state([base[1::2], base, cycle, cycle, hidden[:3], hidden[2:]]))
    view, base, first, second, left, right = state
    base[3], left[2] = -1, 7
    assert (view.tolist(), right.tolist()) == ([1, -1, 5], [7, 0])
    assert first is second is first[0]


def test_unsupported_value_raises_input_error():
    with pytest.raises(InputError, match="value of type object"):
        encode_state({"a": [object()]})


class Phase(enum.Enum):
    EASY, HARD = 1, 2


class Pair(NamedTuple):
    left: int
    right: list


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: float


class Owner:
    default_level = 0

    def __init__(self, scale=1):
        self.scale, self.temporary = scale, 1
        self.levels = [{"visits": 0}, {"visits": 0}]
        self.current = self.levels[0]
        self.buffer = np.zeros(6)
        self.head = self.buffer[:2]
        self.child = types.SimpleNamespace(parent=self, scale=scale, records=[])
        self.counts = defaultdict(lambda: 5)
        self.lock, self.weights = threading.Lock(), torch.zeros(2)
        self.network = torch.nn.Linear(1, 1)
        calls = 0

        def count_calls():
            nonlocal calls
            calls += 1
            return calls

        self.count_calls = count_calls

    def get_scale(self):
        return self.scale


def transfer_state(source, mutate, target, **options):
    tracker = AttributeTracker(source, **options)
    mutate(source)
    return AttributeTracker(target, **options).load_state_dict(tracker.state_dict())


def test_fallback_restores_changes_and_keeps_edited_constants():
    def mutate(owner):
        del owner.temporary
        owner.current, owner.default_level, owner.tail = owner.levels[1], 3, owner.buffer[1:]
        owner.current["visits"] += 1
        owner.buffer += 2
        owner.weights += 1
        owner.child.records += [Record(0.5), Phase.HARD, Pair(1, owner.levels), owner.get_scale]
        owner.counts["a"] += owner.count_calls()

    source, target = Owner(), Owner(scale=7)
    assert transfer_state(source, mutate, target) == []
    assert (target.scale, target.child.scale, target.default_level) == (7, 7, 3)
    assert not hasattr(target, "temporary")
    assert target.current is target.levels[1]
    assert target.levels == [{"visits": 0}, {"visits": 1}]
    assert target.child.records == [Record(0.5), Phase.HARD, (1, target.levels), target.get_scale]
    assert target.child.records[2].right is target.levels
    assert (target.counts["a"], target.counts["b"], target.count_calls()) == (6, 5, 2)
    assert target.weights.tolist() == [1, 1]
    assert target.network.weight == source.network.weight
    target.buffer[1] = 9
    assert (target.head.tolist(), target.tail[0]) == ([2, 9], 9)


def test_fallback_reverts_changes_made_after_the_state():
    owner = Owner()
    tracker = AttributeTracker(owner)
    state = tracker.state_dict()
    owner.scale, owner.extra, owner.buffer[0], owner.current["visits"] = 2, 1, 1, 1
    assert tracker.load_state_dict(state) == []
    assert (owner.scale, owner.buffer[0], owner.current["visits"]) == (1, 0, 0)
    assert not hasattr(owner, "extra")


def test_fallback_restores_class_attributes():
    class Shared:
        goals: ClassVar = []
        count = 0

    tracker = AttributeTracker(Shared())
    Shared.count = 2
    Shared.goals.append(1)
    state = tracker.state_dict()
    Shared.count = 0
    Shared.goals.clear()
    assert tracker.load_state_dict(state) == []
    assert (Shared.count, Shared.goals) == (2, [1])


def test_fallback_names_each_attribute_that_it_cannot_serialize():
    def build_owner():
        iterators = {"goals": itertools.count(), "used": iter([1, 2]), "unused": iter([1, 2])}
        return types.SimpleNamespace(**iterators, history=[], count=0, skipped=None)

    def mutate(owner):
        owner.count, owner.skipped, owner.function = next(owner.used), object(), lambda: 0
        owner.history.append(UUID(int=1))

    target = build_owner()
    exclude = {"SimpleNamespace": ["skipped"]}
    assert transfer_state(build_owner(), mutate, target, exclude=exclude) == [
        "SimpleNamespace.function (function)",
        "SimpleNamespace.goals (count)",
        "SimpleNamespace.used (list_iterator)",
        "SimpleNamespace.history (UUID)",
    ]
    assert target.count == 1


@pytest.mark.parametrize(
    "node", [["global", "os:getcwd"], ["object", "threading:Timer", ["items"], ["items"]]]
)
def test_fallback_rejects_library_code_named_by_a_checkpoint(node):
    owner = Owner()
    tree = json.dumps([[["Owner", "scale", "attribute", node]], []]).encode()
    state = {"tree": np.frombuffer(tree, np.uint8), "data": np.zeros(0, np.uint8)}
    assert AttributeTracker(owner).load_state_dict(state) == ["Owner.scale"]
    assert owner.scale == 1


def test_fallback_keeps_loaded_changes_of_a_reused_object():
    owner = types.SimpleNamespace(best=0, history=[])
    tracker = AttributeTracker(owner)
    owner.best = 5
    owner.history.append(5)
    reused = AttributeTracker(owner)
    reused.load_state_dict(tracker.state_dict())
    fresh = types.SimpleNamespace(best=0, history=[])
    AttributeTracker(fresh).load_state_dict(reused.state_dict())
    assert fresh == owner
