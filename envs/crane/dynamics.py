"""Batched crane dynamics on `mujoco.batch`, driven by speed commands.

MuJoCo's Euler step is a leapfrog scheme: its velocities lag its positions by half a substep.
Initializing, driving and reading it that way gives second-order accuracy at no cost.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rlkit.adapters.mujoco_install import check_mujoco_install
from rlkit.arrays import Array, Floats, Ids
from rlkit.envs.crane.settings import GRAVITY, CraneSettings
from rlkit.envs.crane.state import MOTION
from rlkit.errors import InputError, NumericalError
from rlkit.jit.decorators import jit, jit_no_alloc
from rlkit.jit.rng import sample_normal

with check_mujoco_install():
    import mujoco

    from rlkit.envs.crane.model import (
        FIRST_ROPE_DOF,
        MIN_SLING_LENGTH,
        build_model,
        compute_drive_inertia,
        compute_substep_count,
        update_model_parameters,
    )
    from rlkit.mjcf.simulations import Simulations

_HOIST_ACCELERATION = 0.5
# Command changes below this magnitude do not count as reversals.
_MIN_REVERSAL = 0.01


class Dynamics:
    """`motion` holds each environment's true state, and `commands` its history, newest first."""

    def __init__(
        self, config: CraneSettings, params_array: Array, num_envs: int, threads: int
    ) -> None:
        self.motion = np.zeros(num_envs, MOTION)
        self.commands = np.zeros(
            (num_envs, max(config.max_delay_steps + 1, config.commands_seen), 2)
        )
        self._config, self._params_array, self._threads = config, params_array, threads
        self._build_batch()

    def _build_batch(self) -> None:
        config, params_array, num_envs = self._config, self._params_array, len(self.motion)
        model = build_model(config)
        self.batch, stages = Simulations(model, num_envs, self._threads), mujoco.mjtStage
        self._stage = (stages.mjSTAGE_VEL if self.batch.persistent else stages.mjSTAGE_POS).value
        masses = config.load_mass, config.hook_mass, config.hook_share
        spans = config.rope_length, config.sling_length, *masses
        self._randomizes_model = tuple in map(type, spans)
        self._rest_state = self.batch.state[0].copy()
        self._substeps = compute_substep_count(config)
        self._substep: float = model.opt.timestep
        self._qpos, self._qvel = self.batch.qpos, self.batch.qvel
        self._sites = self.batch.site_xpos
        self._warnings = self.batch.warning.reshape(num_envs, -1)
        forces = self.batch.qfrc_applied, self.batch.xfrc_applied[:, -1]
        timing = compute_drive_inertia(config), self._substep, self._substeps
        kinematics = self._qpos, self._qvel
        self._drives = self.motion, self.commands, params_array, *kinematics, *forces, timing

    def __getstate__(self) -> tuple[dict[str, object], Floats, Array]:
        """Return the state without `batch` and its views, which cannot be copied."""
        attributes = "motion", "commands", "_config", "_params_array", "_threads"
        return {name: getattr(self, name) for name in attributes}, self.batch.state, self._warnings

    def __setstate__(self, saved: tuple[dict[str, object], Floats, Array]) -> None:
        attributes, physics, warnings = saved
        vars(self).update(attributes)
        self._build_batch()
        initialized = np.flatnonzero(self.motion["rope_length"])
        if self._randomizes_model and len(initialized):
            update_model_parameters(self.batch, self._config, initialized, self.motion[initialized])
        self.batch.state[:], self._warnings[:] = physics, warnings

    def reset_envs(self, ids: Ids, initial_rows: Array) -> None:
        """Reset the environments in `ids` to a stationary trolley and a straight rope at rest."""
        self.batch.state[ids], self._warnings[ids] = self._rest_state, 0
        self.commands[ids] = 0
        _initialize_motion(
            ids,
            initial_rows,
            self.motion,
            self._params_array,
            self._substep,
            self._qpos,
            self._qvel,
        )
        if self._randomizes_model:
            update_model_parameters(self.batch, self._config, ids, self.motion[ids])
        self.batch.forward(ids, self._stage)
        _copy_site_positions(ids, self.motion, self._sites)

    @contextmanager
    def preserve_state(self, ids: Ids) -> Iterator[None]:
        """Save the simulation state of the environments in `ids`, and restore it on exit."""
        arrays = self.batch.state, self._warnings, self.motion, self.commands
        saved_rows = [array[ids] for array in arrays]
        yield
        for array, rows in zip(arrays, saved_rows, strict=True):
            array[ids] = rows
        self.batch.forward(ids, self._stage)

    def advance(self, ids: Ids, commands: Floats, as_speeds: bool = False) -> None:
        """Apply actions in [-1, 1] for one control step. With `as_speeds` they are speeds."""
        motion, substep = self.motion, self._substep
        for remaining in range(self._substeps, 0, -1):
            if not _apply_drive_forces(ids, commands, as_speeds, remaining, *self._drives):
                raise InputError("A speed command is NaN or infinite; expected finite values.")
            self.batch.advance(ids, 1, self._stage)
            if not _read_motion(ids, motion, self._qpos, self._sites, self._warnings, substep):
                raise NumericalError(
                    "The crane simulation is unstable. Call reset() when an episode terminates: "
                    "the rope model supports a sway of at most 60 degrees."
                )


@jit
def _initialize_motion(
    ids: Ids,
    initial_rows: Array,
    motion: Array,
    params_array: Array,
    substep: float,
    qpos: Floats,
    qvel: Floats,
) -> None:
    for row, i in enumerate(ids):
        initial, state = initial_rows[row], motion[i]
        length, sway = initial["rope_length"], initial["sway"]
        sling = max(initial["sling_length"], MIN_SLING_LENGTH) * params_array[0]["has_slings"]
        state["trolley"][:] = initial["x"], initial["y"], length + sling
        state["sling_length"] = sling
        state["hook_mass"] = initial["hook_mass"] + initial["hook_share"] * initial["load_mass"]
        state["goal"][:] = initial["goal_x"], initial["goal_y"], initial["hoist"]
        state["rope_length"], state["load_mass"] = length, initial["load_mass"]
        state["hoist_left"], state["hoist_speed"] = initial["hoist"], 0.0
        speed, acceleration = initial["max_speed"], initial["max_acceleration"]
        state["max_speed"][:] = speed, initial["max_speed_y"] or speed
        state["max_acceleration"][:] = acceleration, initial["max_acceleration_y"] or acceleration
        lag = initial["drive_lag"]
        state["lag_gain"] = -math.expm1(-substep / lag) if lag else 0.0
        state["delay_steps"] = round(initial["delay"] / params_array[0]["step_seconds"])
        state["wind"][:] = initial["wind_x"], initial["wind_y"]
        state["gust"][:] = initial["gust_x"], initial["gust_y"]
        state["rng_state"][0] = initial["rng_state"]
        state["speed"][:] = 0
        state["hook_velocity"][:] = state["load_velocity"][:] = 0
        state["action"][:] = state["last_change"][:] = 0
        state["steps"] = state["hold_window_start"] = state["reversals"] = state["hold_command"] = 0
        state["heading"][:] = 1.0, 0.0
        state["command_changes"] = state["slew_rate"] = 0.0
        if params_array[0]["slews"]:
            state["radius"] = math.hypot(initial["x"], initial["y"])
            state["slew"] = math.atan2(initial["y"], initial["x"])
            _update_jib_frame(state, params_array[0])

        axis = math.sin(initial["direction"]), -math.cos(initial["direction"])
        half_step_rate = math.sqrt(GRAVITY / (length + sling)) ** 2 * substep / 2
        qpos[i, 2] = math.cos(sway / 2)
        for k in range(2):
            qpos[i, k] = state["trolley"][k]
            qpos[i, 3 + k] = math.sin(sway / 2) * axis[k]
            # The velocity is that of half a substep before release, which points outward.
            qvel[i, 2 + k] = half_step_rate * math.sin(sway) * axis[k]


@jit_no_alloc
def _apply_drive_forces(
    ids: Ids,
    actions: Floats,
    as_speeds: bool,
    substeps_left: int,
    motion: Array,
    commands: Floats,
    params_array: Array,
    qpos: Floats,
    qvel: Floats,
    forces: Floats,
    load_forces: Floats,
    timing: tuple[float, float, int],
) -> bool:
    """Set the forces that reach the commanded speed at the step's end, within the drive limits.

    Return False, and change nothing, if an action is not finite.
    """
    for command in actions.flat:
        if not math.isfinite(command):
            return False
    params, (inertia, substep, substeps) = params_array[0], timing
    for row, i in enumerate(ids):
        state = motion[i]
        if substeps_left == substeps:
            _enqueue_command(state, commands[i], actions[row], params, as_speeds)
            if params["drag"]:
                _apply_wind_force(state, params, load_forces[i])
        command, speed = commands[i, state["delay_steps"]], state["speed"]
        limits, max_delta = state["max_speed"], state["max_acceleration"][0] * substep
        delta = _compute_delta_v(state, speed[0], limits[0] * command[0], max_delta, substeps_left)
        mean_x = speed[0] + delta / 2
        speed[0] += delta
        if params["slews"]:
            target = params["max_slew"] * command[1]
            max_delta = params["slew_acceleration"] * substep
            delta = _compute_delta_v(state, state["slew_rate"], target, max_delta, substeps_left)
            state["radius"] += mean_x * substep
            state["slew"] += (state["slew_rate"] + delta / 2) * substep
            state["slew_rate"] += delta
            _update_jib_frame(state, params)
            mean_x = (state["radius"] * state["heading"][0] - qpos[i, 0]) / substep
            mean_y = (state["radius"] * state["heading"][1] - qpos[i, 1]) / substep
        else:
            max_delta = state["max_acceleration"][1] * substep
            delta = _compute_delta_v(
                state, speed[1], limits[1] * command[1], max_delta, substeps_left
            )
            mean_y = speed[1] + delta / 2
            speed[1] += delta
        forces[i, 0] = inertia * (mean_x - qvel[i, 0]) / substep
        forces[i, 1] = inertia * (mean_y - qvel[i, 1]) / substep

        if params["hoist_joints"]:
            _step_hoist(state, params, substep)
            for dof in range(FIRST_ROPE_DOF, FIRST_ROPE_DOF + 3 * int(params["hoist_joints"]), 3):
                joint_speed = state["hoist_speed"] / params["hoist_joints"]
                forces[i, dof] = inertia * (joint_speed - qvel[i, dof]) / substep
    return True


@jit_no_alloc
def _compute_delta_v(
    state: np.void, speed: float, target: float, max_delta: float, substeps_left: int
) -> float:
    gap = target - speed
    requested = gap * state["lag_gain"] if state["lag_gain"] else gap / substeps_left
    return float(min(max(requested, -max_delta), max_delta))


@jit_no_alloc
def _enqueue_command(
    state: np.void, history: Floats, actions: Floats, params: np.void, as_speeds: bool
) -> None:
    state["steps"] += 1
    state["roughness"] = 0.0
    for k in range(2):
        command = action = min(max(actions[k], -1.0), 1.0)
        state["roughness"] += (action - state["action"][k]) ** 2
        state["action"][k] = action
        if params["accelerates"] and not as_speeds:
            ramp = state["max_acceleration"][k] * params["step_seconds"] / state["max_speed"][k]
            command = min(max(history[0, k] + action * ramp, -1.0), 1.0)

        change, previous = command - history[0, k], state["last_change"][k]
        state["command_changes"] += abs(change) / 2
        is_reversal = change * previous < 0 and min(abs(change), abs(previous)) > _MIN_REVERSAL
        state["reversals"] += is_reversal / 2
        state["last_change"][k] = change
        if state["steps"] > state["hold_window_start"]:
            state["hold_command"] = max(state["hold_command"], abs(command))
        for age in range(len(history) - 1, 0, -1):
            history[age, k] = history[age - 1, k]
        history[0, k] = command


@jit_no_alloc
def _update_jib_frame(state: np.void, params: np.void) -> None:
    """Update the heading, and the tangential speed and limits, which scale with the radius."""
    state["heading"][0], state["heading"][1] = math.cos(state["slew"]), math.sin(state["slew"])
    state["speed"][1] = state["radius"] * state["slew_rate"]
    radius = max(state["radius"], params["min_radius"])
    state["max_speed"][1] = radius * params["max_slew"]
    state["max_acceleration"][1] = radius * params["slew_acceleration"]


@jit_no_alloc
def _step_hoist(state: np.void, params: np.void, substep: float) -> None:
    remaining = abs(state["hoist_left"])
    accelerating = abs(state["hoist_speed"]) + _HOIST_ACCELERATION * substep
    braking = min(math.sqrt(2 * _HOIST_ACCELERATION * remaining), remaining / substep)
    speed = math.copysign(min(params["hoist_speed"], accelerating, braking), state["hoist_left"])
    state["hoist_speed"] = speed
    state["hoist_left"] -= speed * substep
    state["rope_length"] -= speed * substep


@jit_no_alloc
def _apply_wind_force(state: np.void, params: np.void, force: Floats) -> None:
    """Update the gust and the drag force. Ignore the load's velocity, so air adds no damping."""
    for k in range(2):
        noise = params["gust_noise"] * sample_normal(state["rng_state"], 0)
        state["gust"][k] = params["gust_decay"] * state["gust"][k] + noise
    x, y = state["wind"][0] + state["gust"][0], state["wind"][1] + state["gust"][1]
    pressure = params["drag"] * math.hypot(x, y)
    force[0], force[1] = pressure * x, pressure * y


@jit_no_alloc
def _copy_site_positions(ids: Ids, motion: Array, sites: Floats) -> None:
    for i in ids:
        for k in range(3):
            motion[i]["hook"][k], motion[i]["load"][k] = sites[i, 0, k], sites[i, -1, k]


@jit_no_alloc
def _read_motion(
    ids: Ids, motion: Array, qpos: Floats, sites: Floats, warnings: Array, substep: float
) -> bool:
    """Copy positions and velocities from MuJoCo. Return False if it raised a warning."""
    for i in ids:
        for count in warnings[i]:
            if count:
                return False
        state = motion[i]
        trolley, hook, velocity = state["trolley"], state["hook"], state["hook_velocity"]
        trolley[0], trolley[1] = qpos[i, 0], qpos[i, 1]
        _track_point(hook, velocity, sites[i, 0], trolley, state["rope_length"], substep)
        if state["sling_length"]:
            load, length = state["load"], state["sling_length"]
            _track_point(load, state["load_velocity"], sites[i, 1], hook, length, substep)
        else:
            for k in range(3):
                state["load"][k], state["load_velocity"][k] = hook[k], velocity[k]
    return True


@jit_no_alloc
def _track_point(
    position: Floats, velocity: Floats, site: Floats, pivot: Floats, length: float, substep: float
) -> None:
    """Move `position`, which hangs `length` below `pivot`, to `site`, and update `velocity`."""
    for k in range(3):
        velocity[k] = (site[k] - position[k]) / substep
        position[k] = site[k]
    # That is the mid-substep velocity. Add half a substep of tangential gravity.
    cos_angle = (pivot[2] - position[2]) / length
    for k in range(3):
        pull = cos_angle * (pivot[k] - position[k]) / length - (k == 2)
        velocity[k] += GRAVITY * pull * substep / 2
