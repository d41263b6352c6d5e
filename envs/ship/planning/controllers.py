"""Baseline controllers. They read the simulation state, so they work under both rule sets."""

import numpy as np

from rlkit.arrays import Array, Ids
from rlkit.envs.ship.base_env import BaseShipEnv
from rlkit.envs.ship.planning.orders import FOLLOW_ROUTE
from rlkit.envs.ship.planning.step import select_actions


class HoldCourse:
    def __init__(self, env: BaseShipEnv, generator: object) -> None:
        pass

    def act(self, ids: Ids, deterministic: bool = True) -> Array:
        return np.full(len(ids), FOLLOW_ROUTE)


class VelocityObstacles:
    """The `vo` controller: avoids if the route is unsafe and the own ship may act."""

    def __init__(self, env: BaseShipEnv, generator: object) -> None:
        self._env = env

    def act(self, ids: Ids, deterministic: bool = True) -> Array:
        select_actions(self._env.state_arrays, ids, actions := np.empty(len(ids), np.int64))
        return actions
