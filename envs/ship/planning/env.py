"""`rlkit/ShipEncounter-v0`."""

from collections.abc import Mapping

from gymnasium import spaces

from rlkit.arrays import Floats
from rlkit.envs.ship.base_env import BaseShipEnv
from rlkit.envs.ship.planning import reward, step
from rlkit.envs.ship.planning.controllers import HoldCourse, VelocityObstacles
from rlkit.envs.ship.planning.observation import FEATURE, STUDY_FEATURE_COUNT
from rlkit.envs.ship.settings import ShipSettings

_SETTINGS_BEFORE_FORMAT_3: dict[str, object] = {
    "planner": "nearest",
    "roles": "bearing",
    "release": "stage",
    "own_ship": "drawn",
    "max_intercept_deg": 90.0,
}


class ShipEncounter(BaseShipEnv):
    settings_type = ShipSettings
    controllers = {"hold-course": HoldCourse, "vo": VelocityObstacles}  # noqa: RUF012
    demonstrator = "vo"
    policy_settings = "planner", "roles", "release"
    settings: ShipSettings
    _write_observations = staticmethod(step.write_observations)
    _step_envs = staticmethod(step.step_envs)

    def __init__(self, settings: ShipSettings, num_envs: int, threads: int = 1) -> None:
        is_study = settings.rules == "study"
        self.reward_names = reward.TERM._fields[: reward.STUDY_TERM_COUNT if is_study else None]
        self.reward_names += ("grounded",) * settings.has_shore
        self.observation_names = FEATURE._fields[: STUDY_FEATURE_COUNT if is_study else None]
        self.action_space = spaces.Discrete(3)
        super().__init__(settings, num_envs, threads)

    @classmethod
    def get_legacy_settings(
        cls, stored_format: int, trained_on: Mapping[str, object]
    ) -> dict[str, object]:
        return dict(_SETTINGS_BEFORE_FORMAT_3) if stored_format < 3 else {}

    def _add_grounding_penalty(self, env_index: int, terms: Floats) -> None:
        terms[-1] = -self.settings.penalties.grounded
