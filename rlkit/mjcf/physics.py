"""`MujocoTask.physics`: a `mujoco.batch.Batch` whose fields always hold MuJoCo's values.

`Batch` leaves an output at 0 until the call after its first read, and never computes the fields
that MuJoCo computes on demand. `Physics` stores the state before each environment's last call, and
gets both by replaying that call on a scratch MjData. A read therefore never alters the simulation.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypedDict

import mujoco
import numpy as np
from mujoco.batch import Batch

from rlkit.arrays import Array, Floats, Ids
from rlkit.errors import InputError, NumericalError
from rlkit.mjcf.simulations import Simulations, has_hidden_state

_NONE, _VELOCITY, _ACCELERATION = (
    getattr(mujoco.mjtStage, f"mjSTAGE_{name}").value for name in ("NONE", "VEL", "ACC")
)
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION.value
_WARNING = mujoco.mjtWarning
# After these warnings MuJoCo continues, without the excess contacts or constraints.
_OVERFLOW = [_WARNING.mjWARN_CONTACTFULL.value, _WARNING.mjWARN_CNSTRFULL.value]
# After these it continues from the rest pose, or with zero controls.
_UNSTABLE = slice(_WARNING.mjWARN_BADQPOS.value, _WARNING.mjWARN_BADCTRL.value + 1)
_MEMORY_HINT = 'Increase the arena in the model, such as <size memory="100M"/>.'

_DataFunction = Callable[[mujoco.MjModel, mujoco.MjData], None]
# The functions that compute each on-demand field, from the forces of the last substep...
_FROM_LAST_SUBSTEP: dict[str, tuple[_DataFunction, ...]] = {
    **dict.fromkeys(("cacc", "cfrc_int", "cfrc_ext"), (mujoco.mj_rnePostConstraint,)),
    "qacc_smooth": (mujoco.mj_fwdAcceleration,),
}
# ...or from the state after it.
_FROM_NEW_STATE: dict[str, tuple[_DataFunction, ...]] = {
    **dict.fromkeys(("subtree_linvel", "subtree_angmom"), (mujoco.mj_subtreeVel,)),
    "energy": (mujoco.mj_energyPos, mujoco.mj_energyVel),
    "qfrc_inverse": (mujoco.mj_forward, mujoco.mj_inverse),
    "solver_fwdinv": (mujoco.mj_forward, mujoco.mj_compareFwdInv),
}


class PhysicsState(TypedDict):
    state: Floats
    previous_state: Floats
    substep_counts: Array
    model_fields: dict[str, Array]


class _CachedView:
    """A named body, site or other element. Slicing a field costs more than a small model's step."""

    _view: Any

    def __init__(self, view: object) -> None:
        vars(self)["_view"] = view

    def __getattr__(self, name: str) -> Array:
        values: Array = getattr(self._view, name)
        # Only MjData slices are cached. An MjModel field is reallocated when it is expanded.
        if hasattr(self._view._data_view, name):
            vars(self)[name] = values
        return values

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._view, name, value)


def _make_cached_accessor(element: str) -> Callable[["Physics", int | str], _CachedView]:
    def get_view(physics: "Physics", key: int | str) -> _CachedView:
        if (element, key) not in physics._views:
            physics._views[element, key] = _CachedView(getattr(Batch, element)(physics, key))
        return physics._views[element, key]

    return get_view


class Physics(Simulations):
    """After every call, positions and velocities are current, and forces are the last substep's."""

    actuator, body, geom, joint, sensor, site, tendon = map(
        _make_cached_accessor, ("actuator", "body", "geom", "joint", "sensor", "site", "tendon")
    )

    def __init__(self, model: mujoco.MjModel, num_envs: int, threads: int) -> None:
        super().__init__(model, num_envs, threads)
        self._no_warnings = bytes(self.warning.nbytes)
        self._all_ids = np.arange(num_envs)
        self._views: dict[tuple[str, int | str], _CachedView] = {}
        # Writable views of the outputs that were read: those that `Batch` copies, and the others.
        self._outputs: dict[str, Array] = {}
        self._on_demand: dict[str, Array] = {}
        # The inputs of each environment's last call. `forward` has 0 substeps.
        self._previous_state = self.state.copy()
        self._substep_counts = np.zeros(num_envs, np.int64)
        self._previous_model_fields: dict[str, Array] = {}
        self._previous_data = [
            mujoco.MjData(model) for _ in range(num_envs * has_hidden_state(model))
        ]

    def __getattr__(self, name: str) -> Any:
        values = self.__dict__[name] = super().__getattr__(name)
        return values

    def bind(self, name: str) -> Array:
        """Return the live rows of the MjData field `name`, which are valid at the first read."""
        outputs = self._outputs
        if name in _FROM_LAST_SUBSTEP or name in _FROM_NEW_STATE:
            outputs = self._on_demand
            if name not in outputs:
                buffer = np.zeros((self.nsim, *getattr(self._data, name).shape))
                self._bound[name] = buffer.view()
                self._bound[name].flags.writeable = False
        values: Array = super().bind(name)
        if name in self._bound and name not in outputs:
            outputs[name] = values.view()
            outputs[name].flags.writeable = True
            # Model fields that were written since the last call must not affect its replay.
            current = {field: rows.copy() for field, rows in self._expanded.items()}
            self._set_model_fields(self._previous_model_fields)
            self._compute_outputs(None, {name: outputs[name]})
            self._set_model_fields(current)
        return values

    def expand(self, name: str) -> Array:
        """Return the per-environment rows of the MjModel field `name`.

        The next `step`, `forward` or `reset` recomputes the constants that derive from it.
        """
        values: Array = super().expand(name)
        if name not in self._previous_model_fields:
            self._previous_model_fields[name] = values.copy()
        return values

    def step(self, ids: Ids | None = None, nstep: int = 1, stage: int = _NONE) -> None:
        if ids is not None:
            ids = self._all_ids[ids]
        if self._expanded:
            self._update_constants(ids)
        if self._on_demand and nstep > 1:
            # Leave only one substep to replay.
            self.advance(ids, nstep - 1, _NONE)
            nstep = 1
        self._record_call(ids, nstep)
        self.advance(ids, nstep, _VELOCITY if self._outputs or self._previous_data else _NONE)
        if int(stage) == _ACCELERATION:
            self.forward(ids)
        elif self._on_demand:
            self._compute_outputs(ids, self._on_demand)

    def forward(self, ids: Ids | None = None, stage: int = _ACCELERATION) -> None:
        """Compute all stages, whatever `stage` is, so that no output is stale."""
        self._update_constants(ids)
        self._record_call(ids, 0)
        if self._outputs or self._previous_data:
            super().forward(ids)
        if self._on_demand:
            self._compute_outputs(ids, self._on_demand)

    def reset(self, ids: Ids | None = None, keyframe: int = -1, stage: int = _ACCELERATION) -> None:
        super().reset(ids, keyframe, _NONE)
        self.forward(ids)

    def get_data(self, sim: int, data: mujoco.MjData | None = None) -> mujoco.MjData:
        """Return environment `sim`'s MjData as `mj_step` leaves it, with its contact forces."""
        data = data or mujoco.MjData(self.model)
        model = self.get_env_model(sim)
        self._replay_call(sim, model, data)
        mujoco.mj_setState(model, data, self.state[sim], _STATE)
        return data

    def get_env_model(self, env_index: int) -> mujoco.MjModel:
        """Return the environment's model without copying assets. The next call overwrites it."""
        if self._expanded:
            return self.get_model(env_index, self._scratch_model)
        return self._model_of(env_index)

    def state_dict(self) -> PhysicsState:
        return {
            "state": self.state.copy(),
            "previous_state": self._previous_state.copy(),
            "substep_counts": self._substep_counts.copy(),
            "model_fields": {name: rows.copy() for name, rows in self._expanded.items()},
        }

    def load_state_dict(self, state: PhysicsState) -> None:
        self._set_model_fields(state["model_fields"])
        self._update_constants(None)
        self.state[:], self._previous_state[:] = state["state"], state["previous_state"]
        self._substep_counts[:] = state["substep_counts"]
        if outputs := self._outputs | self._on_demand:
            self._compute_outputs(None, outputs)

    @cached_property
    def _scratch_model(self) -> mujoco.MjModel:
        return self.get_model(0)

    @cached_property
    def _scratch_data(self) -> mujoco.MjData:
        return mujoco.MjData(self.model)

    def _set_model_fields(self, fields: Mapping[str, Array]) -> None:
        for name, rows in fields.items():
            self.expand(name)[...] = rows

    def _update_constants(self, ids: Ids | None) -> None:
        """Run `mj_setConst` in the environments of `ids` whose expanded model fields changed."""
        rows = self._all_ids if ids is None else self._all_ids[ids]
        changed = np.zeros(len(rows), bool)
        for name, previous in self._previous_model_fields.items():
            differs = self._expanded[name][rows] != previous[rows]
            changed |= differs.any(tuple(range(1, differs.ndim)))
        if len(rows := rows[changed]):
            self.set_const(rows)
            for name, previous in self._previous_model_fields.items():
                previous[rows] = self._expanded[name][rows]

    def _record_call(self, ids: Ids | None, substeps: int) -> None:
        rows = ... if ids is None else ids
        self._previous_state[rows] = self.state if ids is None else self.state[rows]
        self._substep_counts[rows] = substeps
        if self._previous_data:
            for env_index in self._all_ids[rows].tolist():
                super().get_data(env_index, self._previous_data[env_index])

    def _replay_call(self, env_index: int, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        if self._previous_data:
            mujoco.mj_copyData(data, model, self._previous_data[env_index])
        mujoco.mj_setState(model, data, self._previous_state[env_index], _STATE)
        if substeps := self._substep_counts[env_index]:
            mujoco.mj_step(model, data, substeps)
        else:
            mujoco.mj_forward(model, data)

    def _compute_outputs(self, ids: Ids | None, outputs: Mapping[str, Array]) -> None:
        """Write the rows `ids` of `outputs` by replaying each environment's last call."""
        data = self._scratch_data
        early = [name for name in outputs if name in _FROM_LAST_SUBSTEP]
        # On-demand fields are last, because their functions may overwrite other fields.
        late = sorted(outputs.keys() - early, key=lambda name: name in _FROM_NEW_STATE)
        for env_index in self._all_ids[... if ids is None else ids].tolist():
            model = self.get_env_model(env_index)
            self._replay_call(env_index, model, data)
            for names, functions in (early, _FROM_LAST_SUBSTEP), (late, _FROM_NEW_STATE):
                if names is late and late and self._substep_counts[env_index]:
                    mujoco.mj_step1(model, data)
                for name in names:
                    for function in functions.get(name, ()):
                        function(model, data)
                    outputs[name][env_index] = getattr(data, name)

    def _check(self, ids: Ids | None, nfail: int) -> None:
        """Raise on the errors and warnings of a call. `Batch` calls this after each one."""
        if not nfail and self.warning.tobytes() == self._no_warnings:
            return
        rows = ... if ids is None else ids
        if nfail:
            message = self.error(int(self._all_ids[rows][self.status[rows] != 0][0]))
            hint = _MEMORY_HINT if "memory" in message else ""
            raise InputError(f"MuJoCo failed in {nfail} environment(s): {message} {hint}".strip())
        warnings = self.warning[rows]
        if warnings[:, _OVERFLOW].any():
            raise InputError(
                f"MuJoCo's contacts or constraints overflow its arena of {self.model.narena:,} "
                f"bytes, so bodies would pass through each other. {_MEMORY_HINT}"
            )
        if warnings[:, _UNSTABLE].any():
            raise NumericalError(
                "The MuJoCo simulation is unstable: qpos, qvel, qacc or ctrl is NaN or too large. "
                "Decrease the model's timestep, or increase its damping or armature."
            )
