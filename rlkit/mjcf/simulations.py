"""`mujoco.batch.Batch` with a faster step."""

import ctypes
from pathlib import Path

import mujoco
from mujoco.batch import Batch

from rlkit.arrays import Ids

_LIBRARY = ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("*mujoco.*"))))
# The profiler's clock callback. MuJoCo's Python package enables the profiler, which takes a third
# of a small model's step. Only a null pointer disables it, which `set_mjcb_time` cannot set.
CLOCK = ctypes.c_void_p.in_dll(_LIBRARY, "mjcb_time")
# A persistent batch reuses each step's last stages in the next step, but keeps one MjData per
# environment. Above this count they no longer fit in the CPU cache.
_MAX_PERSISTENT_ENVS = 128
_STATEFUL_FLAGS = mujoco.mjtEnableBit.mjENBL_SLEEP.value | mujoco.mjtEnableBit.mjENBL_IPC.value


def has_hidden_state(model: mujoco.MjModel) -> bool:
    """Return whether sleep, IPC or a plugin may keep state in MjData outside the state vector."""
    return bool(model.opt.enableflags & _STATEFUL_FLAGS or model.flex_ipc.any() or model.nplugin)


class Simulations(Batch):  # type: ignore[misc]
    def __init__(self, model: mujoco.MjModel, num_envs: int, threads: int) -> None:
        persistent = num_envs <= _MAX_PERSISTENT_ENVS or has_hidden_state(model)
        super().__init__(model, num_envs, threads, persistent)
        self._num_envs = num_envs

    def advance(self, ids: Ids | None, substeps: int, stage: int) -> None:
        """Step without the profiler, then compute the derived fields up to `stage`."""
        if ids is not None and len(ids) == self._num_envs:
            ids = None
        clock, CLOCK.value = CLOCK.value, None
        try:
            Batch.step(self, ids, substeps, stage)
        finally:
            CLOCK.value = clock
