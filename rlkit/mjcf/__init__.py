"""Batched tasks on custom MuJoCo models."""

from rlkit.adapters.mujoco_install import check_mujoco_install

with check_mujoco_install():
    from rlkit.mjcf.task import MujocoSettings, MujocoTask

__all__ = ["MujocoSettings", "MujocoTask"]
