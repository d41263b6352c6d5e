"""`rlkit/Warehouse-v0`: reach a goal location at minimum total move cost."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ConfigDict, Field, field_validator
from scipy.sparse import coo_array, csgraph

from rlkit.arrays import Array, Bools, Ids
from rlkit.envs.warehouse.files import ZONE_LAYOUT, load_floor
from rlkit.errors import InputError
from rlkit.settings import Settings
from rlkit.tabular.env import TabularEnv

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class StartOptions(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    # If None, sample from the locations that can reach the goal.
    start: str | None = None


class WarehouseSettings(StartOptions):
    layout: str = Field(ZONE_LAYOUT, min_length=1)
    goal: str = "G"
    diagonal: bool = False
    aisles: str | None = Field(None, min_length=1)
    avoid: tuple[str, ...] = ()

    @field_validator("layout", "aisles")
    @classmethod
    def _resolve_path(cls, name: str | None) -> str | None:
        return name if name is None or name.lower() == ZONE_LAYOUT else str(Path(name).absolute())


class Warehouse(TabularEnv):
    """Action `a` selects a location's `a`-th outgoing move, in order of destination index."""

    settings_type = WarehouseSettings

    def __init__(self, settings: WarehouseSettings, num_envs: int, threads: int = 1) -> None:
        floor = load_floor(settings.layout, settings.diagonal, settings.aisles, settings.avoid)
        self.floor, self.goal = floor, floor.find_location(settings.goal, "goal")
        moves = np.ones(len(floor.costs)), (floor.destinations, floor.origins)
        reverse_graph = coo_array(moves, shape=(len(floor.locations),) * 2)
        ancestors = csgraph.breadth_first_order(reverse_graph, self.goal, return_predecessors=False)
        self._possible_starts = np.sort(ancestors[1:])
        if not len(self._possible_starts):
            raise InputError(f"The goal {settings.goal} is unreachable: no move leads to it.")
        start = settings.start
        starts = self._possible_starts if start is None else [self._find_valid_start(start)]
        # Remove the moves to locations that cannot reach the goal.
        costs = np.where(np.isin(floor.destinations, ancestors), floor.costs, np.inf)
        mdp = floor.replace_costs(costs).to_mdp(starts, [self.goal])
        super().__init__(settings, num_envs, threads, mdp)

    def _find_valid_start(self, name: str) -> int:
        start = self.floor.find_location(name, "start")
        if start == self.goal:
            raise InputError(f"start = '{name}' equals the goal; expected a different location.")
        if start not in self._possible_starts:
            raise InputError(f"The goal {self.settings.goal} is unreachable from {name}.")
        return start

    def _get_fixed_start(self, options: Mapping[str, object]) -> int | None:
        name = StartOptions.validate_config(options).start if options else None
        return None if name is None else self._find_valid_start(name)

    @cached_property
    def state_masks(self) -> Bools:  # type: ignore[override]
        return self._actions < self._action_counts[:, np.newaxis]

    def info(self, ids: Ids) -> dict[str, Array]:
        return {"action_mask": self.action_mask(ids)}

    def plot_states(self, states: Array, title: str) -> "Figure":
        from rlkit.envs.warehouse.plots import plot_route

        return plot_route(self.floor, states.tolist(), [states[0], self.goal], title)
