"""`rlkit/ShipHelm-v0`."""

import numpy as np
from gymnasium import spaces

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.envs.ship.base_env import BaseShipEnv
from rlkit.envs.ship.helm import observation, orders, step
from rlkit.envs.ship.helm.sbmpc import ScenarioBasedMpc
from rlkit.envs.ship.planning.controllers import HoldCourse
from rlkit.envs.ship.settings import HelmSettings


class ShipHelm(BaseShipEnv):
    settings_type = HelmSettings
    controllers = {"hold-course": HoldCourse, "sbmpc": ScenarioBasedMpc}  # noqa: RUF012
    demonstrator = "sbmpc"
    settings: HelmSettings
    _write_observations = staticmethod(step.write_observations)
    _step_envs = staticmethod(step.step_envs)

    def __init__(self, settings: HelmSettings, num_envs: int, threads: int = 1) -> None:
        self.reward_names, self.observation_names = step.TERM._fields, observation.FEATURE_NAMES
        self.action_space = spaces.Discrete(orders.ORDER_COUNT)
        super().__init__(settings, num_envs, threads)

    def _add_grounding_penalty(self, env_index: int, terms: Floats) -> None:
        if not self.state.episodes[env_index].has_failed:
            terms[step.TERM.failure] = -self.settings.penalties.failure

    def get_action_masks(self, ids: Ids) -> Bools:
        masks = np.empty((len(ids), orders.ORDER_COUNT), bool)
        orders.write_action_masks(self.state_arrays, ids, masks)
        return masks

    def info(self, ids: Ids) -> dict[str, Array]:
        return super().info(ids) | {"action_mask": self.get_action_masks(ids)}
