"""The scripted controllers by name. They read the crane's sensors, including any noise."""

from collections.abc import Callable

import numpy as np

from rlkit.arrays import Floats, Ids
from rlkit.envs.crane.control import feedback, shaping
from rlkit.envs.crane.control.adaptive import AdaptiveController
from rlkit.envs.crane.observations import HOOK_UNITS
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.episodes import Controller

_Factory = Callable[[CraneEnv, np.random.Generator], Controller]


class Operator:
    """A slow, noisy controller that takes about 550 steps, like the study's human operator."""

    GOAL_GAIN, SWAY_GAIN, NOISE = 0.06, 0.10, 0.1

    def __init__(self, env: CraneEnv, rng: np.random.Generator) -> None:
        self._env, self._rng = env, rng

    def act(self, ids: Ids, deterministic: bool = True) -> Floats:
        sensed = self._env.sensed[ids]
        hook_unit = sensed["rope_length"][:, np.newaxis] / HOOK_UNITS
        # Use the units and precision of an observation, so that a policy can reproduce it.
        command = sum(
            np.float32(gain * unit / sensed["max_speed"]) * np.float32(sensed[name] / unit)
            for name, gain, unit in (
                ("goal", self.GOAL_GAIN, self._env.settings.scales.goal),
                ("hook", self.SWAY_GAIN, hook_unit),
            )
        )
        noise = 0 if deterministic else self._rng.normal(0, self.NOISE, (len(ids), 2))
        commands: Floats = np.clip(command + noise, -1, 1).astype(np.float32)
        return commands


def _make_pd(env: CraneEnv) -> feedback.FeedbackController:
    return feedback.FeedbackController(env, env.settings.tuning.pd or feedback.PD_TUNING)


def _make_lqr(env: CraneEnv) -> feedback.FeedbackController:
    return feedback.FeedbackController(env, env.settings.tuning.lqr or feedback.LQR_TUNING)


def _make_mpc(env: CraneEnv, rng: np.random.Generator) -> Controller:
    from rlkit.envs.crane.planning import ModelPredictiveController

    return ModelPredictiveController(env, fallback=_make_lqr(env))


class _AccelerationAdapter:
    """Converts a controller's speed commands to actions for `action = "acceleration"`."""

    def __init__(self, env: CraneEnv, controller: Controller) -> None:
        self._env, self._controller = env, controller

    def act(self, ids: Ids, deterministic: bool = True) -> Floats:
        env, sensed = self._env, self._env.sensed[ids]
        change = self._controller.act(ids, deterministic) - env.dynamics.commands[ids, 0]
        ramp = sensed["max_acceleration"] * env.step_seconds / sensed["max_speed"]
        actions: Floats = (change / ramp).clip(-1, 1).astype(np.float32)
        return actions


def _adapt_to_action_type(factory: _Factory) -> _Factory:
    def make_controller(env: CraneEnv, rng: np.random.Generator) -> Controller:
        controller = factory(env, rng)
        return (
            _AccelerationAdapter(env, controller)
            if env.settings.action == "acceleration"
            else controller
        )

    return make_controller


_SPEED_CONTROLLERS: dict[str, _Factory] = {
    "operator": Operator,
    "pd": lambda env, _: _make_pd(env),
    "lqr": lambda env, _: _make_lqr(env),
    "adaptive": lambda env, _: AdaptiveController(
        env, env.settings.tuning.adaptive or feedback.PD_TUNING
    ),
    "zv": lambda env, _: shaping.InputShaper(env, shaping.ZV, fallback=_make_pd(env)),
    "zvd": lambda env, _: shaping.InputShaper(env, shaping.ZVD, fallback=_make_pd(env)),
    "mpc": _make_mpc,
}
CONTROLLERS = {name: _adapt_to_action_type(build) for name, build in _SPEED_CONTROLLERS.items()}
