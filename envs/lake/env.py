"""`rlkit/FrozenLake-v0`."""

from typing import TYPE_CHECKING

import numpy as np

from rlkit.arrays import Array
from rlkit.envs.lake.maps import DIRECTIONS, get_obstacle_grades, load_map
from rlkit.envs.lake.settings import LakeSettings
from rlkit.tabular.env import TabularEnv
from rlkit.tabular.mdp import Mdp, build_mdp

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def resolve_step_cost(settings: LakeSettings, cells: Array) -> float:
    """Return `settings.step_cost`, or a default that is 0 on a map without obstacles.

    With obstacles, detours need a cost too. The default keeps the cost of any route below the goal
    reward, because the optimal policy would otherwise enter the nearest hole.
    """
    if settings.step_cost is not None:
        return settings.step_cost
    grades = get_obstacle_grades(cells)
    return 1 / float(cells.size + grades.sum()) if grades.any() else 0.0


def build_lake_mdp(settings: LakeSettings, cells: Array) -> Mdp:
    turns = np.array([0, -1, 1] if settings.is_slippery else [0])
    offsets = DIRECTIONS[(np.arange(4)[:, np.newaxis] + turns) % 4]
    positions = np.indices(cells.shape).reshape(2, -1, 1, 1)
    next_positions = positions + np.moveaxis(offsets, -1, 0)[:, np.newaxis]
    destinations = np.ravel_multi_index(tuple(next_positions), cells.shape, mode="clip")

    letters = cells.ravel()
    costs = resolve_step_cost(settings, cells) * (1 + get_obstacle_grades(letters))
    rewards = ((letters == b"G") - costs)[destinations]
    terminal = np.flatnonzero((letters == b"G") | (letters == b"H"))
    destinations[terminal], rewards[terminal] = terminal[:, np.newaxis, np.newaxis], 0
    return build_mdp(
        cells.size,
        np.arange(cells.size).repeat(4),
        destinations,
        rewards,
        probabilities=[1 / len(turns)] * len(turns),
        starts=np.flatnonzero(letters == b"S"),
        goals=np.flatnonzero(letters == b"G"),
        failures=np.flatnonzero(letters == b"H"),
    )


class FrozenLake(TabularEnv):
    settings_type = LakeSettings

    def __init__(self, settings: LakeSettings, num_envs: int, threads: int = 1) -> None:
        self.cells = load_map(settings)
        super().__init__(settings, num_envs, threads, build_lake_mdp(settings, self.cells))

    def plot_states(self, states: Array, title: str) -> "Figure":
        from rlkit.envs.lake.plots import plot_path

        return plot_path(self.cells, states, title)
