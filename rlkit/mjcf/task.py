"""The base class of a task on a MuJoCo model."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import mujoco
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from pydantic import Field

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.errors import InputError
from rlkit.mjcf.model_guard import ModelGuard
from rlkit.mjcf.physics import Physics
from rlkit.settings import FilePath, Settings

if TYPE_CHECKING:
    from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer


class MujocoSettings(Settings):
    """Each setting overrides the `MujocoTask` class attribute of the same name."""

    mjcf: FilePath | None = None
    frame_skip: int | None = Field(None, ge=1, le=10_000)


class MujocoTask(BatchedEnv):
    """Set `mjcf` and implement `reward`. Each hook takes `ids` and returns one row per id.

    Attributes:
        mjcf: The model's XML, or its path relative to the directory of the subclass's module.
        frame_skip: The number of model timesteps per action.
        reward_names: The name of each term that `reward` returns.
        physics: A `mujoco.batch.Batch` with one row per environment, as in `physics.qpos[ids]` or
            `physics.body("tip").xpos[ids]`. Positions, velocities and their sensors are those
            after the step. Forces and accelerations are those of its last substep.
    """

    mjcf: ClassVar[str | Path] = ""
    frame_skip: ClassVar[int] = 1
    settings_type: ClassVar[type[Settings]] = MujocoSettings
    render_modes = ("rgb_array",)
    # Render off screen after an OpenGL check, like Gymnasium's MuJoCo environments.
    needs_render_mode = True

    def __init__(self, settings: MujocoSettings, num_envs: int, threads: int = 1) -> None:
        super().__init__(settings, num_envs, threads)
        if not isinstance(settings, MujocoSettings):
            raise InputError(
                f"{self.name}.settings_type is {type(settings).__name__}; expected a subclass of "
                "MujocoSettings."
            )
        model = self.build_model()
        self.physics = Physics(model, num_envs, threads)
        self._model_guard = ModelGuard(model)
        self._substeps = settings.frame_skip or self.frame_skip
        self.step_seconds = self._substeps * model.opt.timestep
        self.defines_success = type(self).success is not MujocoTask.success
        self._defines_terminated = type(self).terminated is not MujocoTask.terminated
        self._renderer: MujocoRenderer | None = None
        if not hasattr(self, "action_space"):
            if not model.nu:
                raise InputError(
                    f"{self.name}'s model has no actuator. Add one, or define `action_space` and "
                    "`act`."
                )
            limited = model.actuator_ctrllimited[:, np.newaxis]
            bounds = np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf])
            self.action_space = spaces.Box(*bounds.T.astype(np.float32))
        self.prepare()
        if not hasattr(self, "observation_space"):
            # `observe` may sample noise before the first reset has seeded the generators.
            self.generators.update({i: np.random.default_rng(0) for i in range(num_envs)})
            shape = self._get_observations(self.all_ids).shape[1:]
            self.generators.clear()
            self.observation_space = spaces.Box(-np.inf, np.inf, shape)

    @property
    def model(self) -> mujoco.MjModel:
        """The nominal model, which is read-only. `physics.expand` changes a field."""
        return self.physics.model

    @model.setter
    def model(self, model: mujoco.MjModel) -> None:
        raise InputError("self.model cannot be assigned. Override build_model to return the model.")

    def build_model(self) -> mujoco.MjModel:
        """Compile `mjcf`. Override this to build or edit the model, such as with `MjSpec`."""
        source = str(self.settings.mjcf or self.mjcf)
        if not source:
            raise InputError(f"{self.name} has no model. Set its `mjcf`, or env.mjcf.")
        try:
            if source.lstrip().startswith("<"):
                return mujoco.MjModel.from_xml_string(source.strip())
            if not self.settings.mjcf:
                owner = next(cls for cls in type(self).__mro__ if "mjcf" in vars(cls))
                # A notebook has no file, so its paths are relative to the working directory.
                module_file = getattr(inspect.getmodule(owner), "__file__", "")
                source = str(Path(module_file).parent / source)
            return mujoco.MjModel.from_xml_path(source)
        except ValueError as error:
            raise InputError(f"{self.name}'s model failed to compile: {error}") from None

    def prepare(self) -> None:
        """Allocate custom arrays with `num_envs` rows. Called once, after `physics` is built."""

    def start(self, ids: Ids) -> None:
        """Set the initial state of `ids`, sampling from `self.generators[env_index]`."""

    def act(self, ids: Ids, actions: Array) -> None:
        self.physics.ctrl[... if ids is self.all_ids else ids] = actions

    def observe(self, ids: Ids) -> Array:
        qpos, qvel = self.physics.qpos, self.physics.qvel
        return np.concatenate((qpos, qvel) if ids is self.all_ids else (qpos[ids], qvel[ids]), 1)

    @abstractmethod
    def reward(self, ids: Ids, actions: Array) -> ArrayLike | Sequence[ArrayLike]:
        """Return one value per id, or a tuple of such arrays in the order of `reward_names`."""

    def terminated(self, ids: Ids) -> Bools:
        return np.zeros(len(ids), bool)

    def success(self, ids: Ids) -> Bools:
        """Return one flag per id. An episode succeeds if its flag is true at the last step."""
        return np.zeros(len(ids), bool)

    def _start(self, ids: Ids, options: Mapping[str, object]) -> Array:
        self.physics.reset(ids)
        self.start(ids)
        self.physics.forward(ids)
        observations = self._get_observations(ids)
        self._model_guard.check_unchanged()
        return observations

    def _advance(self, actions: Array, ids: Ids) -> Step:
        # Searching the bytes is several times faster than `all` on a small array.
        if 0 in np.isfinite(actions).tobytes():
            raise InputError("An action is NaN or infinite; expected finite values.")
        count = len(ids)
        self.act(ids, actions)
        self.physics.step(None if count == self.num_envs else ids, self._substeps)
        terms = self._stack_reward_terms(self.reward(ids, actions), count)
        terminated, success = np.zeros(count, bool), np.zeros(count, bool)
        if self._defines_terminated:
            terminated = self._validate_flags("terminated", self.terminated(ids), count)
        if self.defines_success:
            success = self._validate_flags("success", self.success(ids), count)
        step = Step(self._get_observations(ids), terms, terminated, np.zeros(count, bool), success)
        self._model_guard.check_unchanged()
        return step

    def _get_observations(self, ids: Ids) -> Array:
        rows = np.array(self.observe(ids), np.float32)
        if rows.ndim < 2 or len(rows) != len(ids):
            raise self._make_shape_error("observe", rows.shape, f"({len(ids)}, ...)")
        return rows

    def _validate_flags(self, method: str, values: ArrayLike, count: int) -> Bools:
        flags = np.array(values, bool)
        if flags.shape != (count,):
            raise self._make_shape_error(method, flags.shape, f"({count},)")
        return flags

    def _stack_reward_terms(self, reward: ArrayLike | Sequence[ArrayLike], count: int) -> Floats:
        columns = reward if isinstance(reward, (tuple, list)) else (reward,)
        if len(columns) != len(self.reward_names):
            raise InputError(
                f"{self.name}.reward returned {len(columns)} term(s); expected one for each of "
                f"reward_names={self.reward_names}."
            )
        terms = np.empty((count, len(columns)))
        for index, column in enumerate(columns):
            shape = column.shape if type(column) is np.ndarray else np.shape(column)
            if shape and shape != (count,):
                raise self._make_shape_error("reward", shape, f"({count},) for each term")
            terms[:, index] = column
        return terms

    def _make_shape_error(self, method: str, actual: tuple[int, ...], expected: str) -> InputError:
        return InputError(
            f"{self.name}.{method} returned shape {actual}; expected {expected}, one row per id."
        )

    def frame(self, env_index: int) -> Array:
        """Render the environment's own model with OpenGL, from its first camera if it has one."""
        model = self.physics.get_env_model(env_index)
        if self._renderer is None or self._renderer.model is not model:
            # Gymnasium's renderer selects the OpenGL backend now, and MuJoCo's did so on import.
            from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

            self._close_renderer()
            view, camera = model.vis.global_, 0 if model.ncam else -1
            size = {"width": view.offwidth, "height": view.offheight}
            self._renderer = MujocoRenderer(model, mujoco.MjData(model), **size, camera_id=camera)
        data, components = self._renderer.data, mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_setState(model, data, self.physics.state[env_index], components)
        mujoco.mj_forward(model, data)
        return np.array(self._renderer.render("rgb_array"))

    def _close_renderer(self) -> None:
        if self._renderer is not None:
            self._renderer.close()  # type: ignore[no-untyped-call]
            self._renderer = None

    def close(self) -> None:
        self._close_renderer()
