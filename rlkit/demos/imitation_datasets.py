"""Trajectories as imitation's `serialize.save` writes them: a directory of Arrow files."""

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlkit.arrays import Array
from rlkit.episodes import Episode
from rlkit.errors import InputError, check_size, require_extra
from rlkit.files.storage import MAX_FILE_BYTES, read_json
from rlkit.files.text import parse_json

if TYPE_CHECKING:
    from pyarrow import Array as ArrowArray
    from pyarrow import Table

PICKLED_SUFFIXES = ".pkl", ".pickle", ".npz"
_FLAGS = "is_success", "TimeLimit.truncated"


def make_pickle_error(path: Path) -> InputError:
    return InputError(
        f"{path} is in one of imitation's pickled formats, and opening it could run code. If you "
        "trust it, convert it where imitation is fully installed: python -c 'from imitation.data "
        'import serialize as s; import sys; s.save("converted", s.load(sys.argv[1]))\' FILE'
    )


def read_dataset(directory: Path) -> list[Episode]:
    with require_extra("datasets", "Reading imitation's datasets"):
        import pyarrow
        import pyarrow.ipc

    if not (directory / "state.json").is_file():
        raise InputError(
            f"{directory} is not a dataset that imitation saved: it has no state.json."
        )
    state = read_json(directory / "state.json")
    try:
        files = [directory / Path(entry["filename"]).name for entry in state["_data_files"]]
        size = sum(file.stat().st_size for file in files)
        check_size(f"The bytes in {directory}", size, MAX_FILE_BYTES, "Use fewer episodes.")
        table = pyarrow.concat_tables(pyarrow.ipc.open_stream(file).read_all() for file in files)
        return [_read_episode(table, row) for row in range(len(table))]
    except InputError:
        raise
    except (OSError, LookupError, ValueError, TypeError, pyarrow.ArrowException) as error:
        raise InputError(f"{directory} is corrupt, or holds no trajectories: {error}") from None


def _read_episode(table: "Table", row: int) -> Episode:
    observations, actions = (_to_dense_array(table[name][row].values) for name in ("obs", "acts"))
    rewards = np.full(len(actions), np.nan)
    if "rews" in table.column_names:
        rewards = _to_dense_array(table["rews"][row].values)
    # These are jsonpickle, which can run code. Read as plain JSON, they cannot.
    last_info = parse_json(table["infos"][row][-1].as_py(), f"The last info of episode {row}")
    objects = list(_iter_referenceable_objects(last_info))
    flags = {name: _decode_flag(last_info[name], objects) for name in _FLAGS if name in last_info}
    terminal = table["terminal"][row].as_py()
    return convert_trajectory(observations, actions, rewards, terminal, flags)


def _decode_flag(value: object, objects: list[object]) -> bool | None:
    """Decode a boolean. jsonpickle writes a NumPy scalar as an object with a value or bytes."""
    if isinstance(value, dict) and "py/id" in value:
        value = objects[value["py/id"]]
    match value:
        case {"py/reduce": [*_, {"py/tuple": [*_, {"py/b64": content}]}]}:
            # What follows a long double's ten bytes is padding.
            return any(base64.b64decode(content)[:10])
        case {"value": plain} | {"values": plain}:
            return bool(np.any(plain))
        case dict() | None:
            return None
    return bool(np.any(np.asarray(value)))


def _iter_referenceable_objects(value: object) -> Iterator[object]:
    """Yield the objects that jsonpickle's `py/id` references index, in order."""
    if isinstance(value, list):
        yield value
        for item in value:
            yield from _iter_referenceable_objects(item)
    elif isinstance(value, dict):
        if not value.keys() & {"py/tuple", "py/set", "py/b64", "py/id", "py/type", "py/function"}:
            yield value
        for key, part in value.items():
            # Under its own tags, and in an array's description, a list is only notation.
            is_notation = key.startswith("py/") or (
                key in ("shape", "strides") and "py/object" in value
            )
            for item in part if is_notation and isinstance(part, list) else [part]:
                yield from _iter_referenceable_objects(item)


def convert_trajectory(
    observations: Array,
    actions: Array,
    rewards: Array,
    terminal: bool,
    last_info: Mapping[str, object],
) -> Episode:
    success = last_info.get("is_success")
    # imitation's own rollouts call a timeout terminal.
    terminated = bool(terminal) and not last_info.get("TimeLimit.truncated")
    return Episode(
        observations, actions, rewards, terminated, None if success is None else bool(success)
    )


def _to_dense_array(values: "ArrowArray") -> Array:
    """Convert nested Arrow lists to one array, without creating a Python object per element."""
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        shape.append(len(values[0]))
        values = values.flatten()
    array: Array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"a column has dtype={array.dtype}; expected a numeric dtype")
    return array
