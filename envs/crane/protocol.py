"""The part of a crane environment that its controllers, metrics and renderer depend on."""

from typing import Protocol

from rlkit.arrays import Array
from rlkit.batched.rendering import RenderedEnv
from rlkit.envs.crane.dynamics import Dynamics
from rlkit.envs.crane.settings import CraneSettings


class CraneEnv(RenderedEnv, Protocol):
    settings: CraneSettings
    dynamics: Dynamics
    sensed: Array
    drive_names: tuple[str, str]
    num_envs: int
    elapsed_steps: Array
    max_episode_steps: int | None
