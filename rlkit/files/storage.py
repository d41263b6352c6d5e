"""Array files: safetensors with a JSON description, so that opening one runs no code."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from rlkit.arrays import Array
from rlkit.errors import InputError
from rlkit.files.atomic import create_file_atomically, write_bytes
from rlkit.files.text import parse_json, read_text

FORMAT_VERSION = 4
# The policy's member name in a zip that an SB3 callback saves during a run.
POLICY_IN_ZIP = "policy.safetensors"
# The limit for demonstrations and zipped policies. Checkpoints have none.
MAX_FILE_BYTES = 8 * 2**30


class CorruptFileError(InputError):
    pass


class ArrayArchive(NamedTuple):
    arrays: dict[str, Array]
    description: dict[str, Any]


def write_json(path: Path, content: Mapping[str, object]) -> None:
    write_bytes(path, json.dumps(content, indent=2, default=os.fspath).encode() + b"\n")


def normalize_json(content: Mapping[str, object]) -> dict[str, Any]:
    """Return `content` as `read_json` would after `write_json`."""
    return dict(json.loads(json.dumps(content, default=os.fspath)))


def read_json(path: Path) -> dict[str, Any]:
    content = parse_json(read_text(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not an rlkit file: expected a JSON object.")
    return content


def _write_archive(file: BinaryIO, kind: str, archive: ArrayArchive) -> None:
    """Write the safetensors format directly from the arrays' memory.

    The library's `save` makes two copies of the data. Its `save_file` ignores the umask, and does
    not raise `OSError` on a full disk.
    """
    description = {"kind": kind, "format": FORMAT_VERSION, **archive.description}
    header: dict[str, object] = {"__metadata__": {"rlkit": json.dumps(description)}}
    # The widest types come first, so that every array is aligned.
    arrays = sorted(archive.arrays.items(), key=lambda item: (-item[1].itemsize, item[0]))
    offset = 0
    for name, array in arrays:
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = offset, (offset := offset + array.nbytes)
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for _, array in arrays:
        if array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise TypeError(f"Cannot store an array of dtype={array.dtype}.")
        file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)


def serialize_archive(kind: str, archive: ArrayArchive) -> bytes:
    _write_archive(buffer := io.BytesIO(), kind, archive)
    return buffer.getvalue()


def save_arrays(
    path: Path, kind: str, archive: ArrayArchive, backup_path: Path | None = None
) -> None:
    with create_file_atomically(path, backup_path) as partial_path, partial_path.open("wb") as file:
        _write_archive(file, kind, archive)


def load_arrays(path: Path, kind: str, prefix: str = "") -> ArrayArchive:
    """Read the arrays whose names start with `prefix`. A file of any size can be read."""
    if not path.is_file():
        raise InputError(f"{path}: no such {kind} file.")
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            description = json.loads((file.metadata() or {}).get("rlkit", "{}"))
            check_format(description, kind, path)
            names = [name for name in file.offset_keys() if name.startswith(prefix)]
            return ArrayArchive({name: file.get_tensor(name) for name in names}, description)
    except (
        safetensors.SafetensorError,
        json.JSONDecodeError,
        RecursionError,
        OSError,
        TypeError,
    ) as error:
        raise CorruptFileError(
            f"{path} is not an rlkit {kind} file, or is truncated ({error})."
        ) from None


def check_format(description: object, kind: str, path: Path) -> None:
    if not isinstance(description, dict) or description.get("kind") != kind:
        raise InputError(f"{path} is not an rlkit {kind} file.")
    if description.get("format") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format={description.get('format')}; expected at most {FORMAT_VERSION}. "
            "Upgrade rlkit."
        )
