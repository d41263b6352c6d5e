"""The `rlkit/GantryCrane-v0` and `rlkit/SlewingCrane-v0` environments."""

from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.envs.crane import initial_state, metrics, task
from rlkit.envs.crane.control.controllers import CONTROLLERS
from rlkit.envs.crane.dynamics import Dynamics
from rlkit.envs.crane.interface import describe_interface
from rlkit.envs.crane.observations import build_observation_space, get_observation_names
from rlkit.envs.crane.renderer import CraneRenderer
from rlkit.envs.crane.settings import (
    CraneSettings,
    GantrySettings,
    SlewingSettings,
    StartOptions,
    compute_default_scales,
)
from rlkit.envs.crane.state import SENSED, pack_params
from rlkit.jit.decorators import make_record_dtype

_DEFAULT_OPTIONS = StartOptions()
_INITIAL_STATE = make_record_dtype(initial_state.FIELDS)


class Crane(BatchedEnv):
    """A controller may read only `sensed` and its own past commands."""

    render_modes = ("rgb_array",)
    renderer_type = CraneRenderer
    controllers = CONTROLLERS
    demonstrator = "operator"
    policy_settings = ("scales",)
    step_reward_scale = 0.01
    logs_info = False
    drive_names = "x", "y"
    settings: CraneSettings

    def __init__(self, settings: CraneSettings, num_envs: int, threads: int = 1) -> None:
        super().__init__(settings, num_envs, threads)
        self.observation_space = space = build_observation_space(settings)
        self.observation_names = get_observation_names(settings)
        self.action_space = spaces.Box(-1, 1, (2,))
        self.reward_names = task.get_reward_names(settings)
        self.step_seconds = settings.step_seconds
        params_array = pack_params(settings)
        self.dynamics = Dynamics(settings, params_array, num_envs, threads)
        self.sensed = np.zeros(num_envs, SENSED)
        self._observations = np.zeros((num_envs, *space.shape), np.float32)
        motion, commands = self.dynamics.motion, self.dynamics.commands
        self._task_state = motion, self.sensed, commands, self._observations, params_array
        self._bind_info_views()

    @classmethod
    def get_legacy_settings(
        cls, stored_format: int, trained_on: Mapping[str, object]
    ) -> dict[str, object]:
        return {"scales": compute_default_scales(trained_on)} if stored_format < 3 else {}

    def _bind_info_views(self) -> None:
        names = "trolley", "hook", "goal", *("load",) * self.settings.has_slings
        self._info_views = {name: self.dynamics.motion[name] for name in names}
        if self.settings.action == "acceleration":
            self._info_views["command"] = self.dynamics.commands[:, 0]

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        # Copying turns the views into independent arrays, which would not be updated.
        self._bind_info_views()

    def _start(self, ids: Ids, options: Mapping[str, object]) -> Array:
        start_options = StartOptions.validate_config(options) if options else _DEFAULT_OPTIONS
        initial_states = [
            initial_state.sample_initial_state(self.settings, self.generators[i], start_options)
            for i in ids.tolist()
        ]
        self.dynamics.reset_envs(ids, np.array(initial_states, _INITIAL_STATE))
        task.begin_episodes(ids, *self._task_state)
        return self._observations[ids]

    def _advance(self, actions: Array, ids: Ids) -> Step:
        self.dynamics.advance(ids, actions.astype(np.float64, "C"))
        count = len(ids)
        observations = np.empty((count, self._observations.shape[1]), np.float32)
        reward_terms = np.empty((count, len(self.reward_names)))
        flags = np.empty((3, count), bool)
        task.evaluate_step(ids, *self._task_state, observations, reward_terms, flags)
        return Step(observations, reward_terms, flags[0], flags[1], flags[2])

    def measure(
        self, ids: Ids, success: Bools, step_on: Callable[[Ids], Step]
    ) -> dict[str, Floats]:
        return metrics.compute_metrics(self, ids, success, step_on)

    def info(self, ids: Ids) -> dict[str, Array]:
        if len(ids) == self.num_envs:
            return {name: values.copy() for name, values in self._info_views.items()}
        return {name: values[ids] for name, values in self._info_views.items()}

    def describe_interface(self) -> dict[str, object]:
        return describe_interface(self.settings, self.observation_names, self.drive_names)

    def frame(self, env_index: int) -> Array:
        from rlkit.envs.crane.graphics.frames import render_frame

        state = self.dynamics.motion[env_index]
        return render_frame(
            self.settings, state["trolley"], state["hook"], state["load"], state["goal"]
        )


class GantryCrane(Crane):
    settings_type = GantrySettings


class SlewingCrane(Crane):
    settings_type = SlewingSettings
    drive_names = "trolley", "slew"
