"""Detection of writes to a task's MjModel, which the batch has copied and would ignore."""

import ctypes
import zlib
from operator import attrgetter

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from rlkit.errors import InputError

# Larger arrays, such as meshes and textures, are too slow to compare at every step.
_MAX_COMPARED_BYTES = 16_384
# MuJoCo aligns the arrays of a model's buffer to this many bytes.
_ALIGNMENT = 64


class ModelGuard:
    """Compares the model's memory with a snapshot, which detects writes through any view."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model = model
        arrays = {
            name: values
            for name in dir(model)
            if isinstance(values := getattr(model, name), np.ndarray) and not name.startswith("_")
        }
        self._field_names = sorted(MODEL_FIELDS | arrays.keys())
        self._checksums = self._compute_checksums()
        # The mjModel struct up to the end of `stat`, which follows `opt` and `vis`.
        center = model.stat.center
        ranges = [[model._address, center.ctypes.data + center.nbytes]]
        for start, size in sorted((array.ctypes.data, array.nbytes) for array in arrays.values()):
            if 0 < size <= _MAX_COMPARED_BYTES:
                if not 0 <= start - ranges[-1][1] < _ALIGNMENT:
                    ranges.append([start, start])
                ranges[-1][1] = start + size
        views = [(ctypes.c_char * (end - start)).from_address(start) for start, end in ranges]
        self._views, self._snapshots = views, list(map(bytearray, views))
        self._check_count, self._next_full_check = 0, 1

    def check_unchanged(self) -> None:
        """Raise `InputError` if the model changed. Large arrays are checked ever less often."""
        self._check_count += 1
        is_equal = self._snapshots == self._views
        if is_equal and self._check_count < self._next_full_check:
            return
        self._next_full_check = 8 * self._check_count - 6
        checksums = self._compute_checksums()
        changed = [name for name in checksums if checksums[name] != self._checksums[name]]
        if is_equal and not changed:
            return
        name = changed[0] if changed else "vis or self.model.stat"
        per_env = (
            f'write self.physics.expand("{name}")[ids]'
            if name in MODEL_FIELDS
            else "pass separate models to self.physics.set_models"
        )
        raise InputError(
            f"self.model.{name} was modified, which has no effect on the simulation. To change it "
            f"per environment, {per_env}. To change it for all environments, override build_model."
        )

    def _compute_checksums(self) -> dict[str, int]:
        return {
            name: zlib.crc32(np.ascontiguousarray(attrgetter(name)(self._model)))
            for name in self._field_names
        }
