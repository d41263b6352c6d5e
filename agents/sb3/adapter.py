"""The adapter that runs any SB3 algorithm's own `learn` under rlkit's training loop."""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Literal

from greenlet import getcurrent, greenlet
from gymnasium.vector import AutoresetMode
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from torch.optim import Optimizer

from rlkit.agents.autograd.kernel_patches import enable_fused_optimizer, patch_module_kernels
from rlkit.agents.sb3.learner import SB3ModelLearner
from rlkit.agents.sb3.settings import SB3Settings, get_algorithm_class
from rlkit.agents.settings import ACTIVATIONS
from rlkit.batched import BatchedEnv
from rlkit.errors import InputError
from rlkit.learner import LearnerOptions
from rlkit.progress import log_message

_LIBRARY_MODULES = "stable_baselines3", "sb3_contrib"
_MODELESS_LAYERS = (
    *(nn.Linear, nn.Conv2d, nn.Flatten, nn.Sequential, nn.ModuleDict, nn.Identity),
    *(getattr(nn, name) for name in ACTIVATIONS.values()),
)
# The part of `learn` that runs next.
type _Phase = Literal["collect", "update"]


class _Coroutine(greenlet):  # type: ignore[misc]
    """Runs a model's `learn`. The model yields to `parent` before and after each rollout."""

    phase: _Phase | None = None


class _YieldingMixin(BaseAlgorithm):
    def collect_rollouts(self, *args: object, **kwargs: object) -> object:
        _yield_before("collect")
        result = super().collect_rollouts(*args, **kwargs)  # type: ignore[misc]
        # On-policy algorithms return this flag itself.
        if getattr(result, "continue_training", result):
            _yield_before("update")
        return result


def _yield_before(phase: _Phase) -> None:
    if isinstance(coroutine := getcurrent(), _Coroutine) and coroutine.parent is not None:
        coroutine.phase = phase
        coroutine.parent.switch()


class SB3AdapterLearner(SB3ModelLearner):
    """A subclass may override `learn`, so it runs as a coroutine and is not reimplemented here."""

    def __init__(self, env: BatchedEnv, settings: SB3Settings, options: LearnerOptions) -> None:
        # `supports_reset_steps` is read before `features = "auto"` can be resolved.
        if settings.supports_reset_steps and getattr(env, "mode", None) is AutoresetMode.NEXT_STEP:
            raise InputError(
                f"agent.features = 'auto' selects a CNN for {env.name}, and SB3's code then cannot "
                "mask the reset steps of its VectorEnv. Set agent.features = 'cnn'."
            )
        cls = get_algorithm_class(settings.algorithm)
        super().__init__(env, settings, options, type(cls.__name__, (_YieldingMixin, cls), {}))
        self.resolved_settings = {**self.resolved_settings, "precision": "float32"}
        buffer = getattr(self.model, "replay_buffer", None)
        self.resume_warning = _get_resume_warning(cls, self.model, buffer)
        self._uses_her = isinstance(buffer, HerReplayBuffer)
        if self._uses_her:
            self._check_her_support()
        # SB3's own code reads only the `info` keys of the end of an episode, which are always set.
        has_custom_code = not _is_library_class(cls) or bool(
            buffer and not _is_library_class(type(buffer))
        )
        self._venv.gives_info |= has_custom_code or getattr(buffer, "copy_info_dict", False)

    def _optimize_model(self, model: BaseAlgorithm, precision: str) -> None:
        if not any(map(_depends_on_training_mode, model.policy.modules())):
            # SB3 walks every module to set the mode, up to three times per step.
            model.policy.set_training_mode = bool  # type: ignore[assignment]
        for name in model._get_torch_save_params()[0]:
            if isinstance(part := attrgetter(name)(model), nn.Module):
                patch_module_kernels(part)
            elif isinstance(part, Optimizer):
                enable_fused_optimizer(part)

    def _check_her_support(self) -> None:
        env, keys = self._env, getattr(self.model.observation_space, "spaces", {}).keys()
        if not (
            {"achieved_goal", "desired_goal"} <= keys and self._venv.has_attr("compute_reward")
        ):
            raise InputError(
                "agent.replay_buffer_class: HerReplayBuffer requires a Gymnasium environment with "
                "compute_reward and the observation keys achieved_goal and desired_goal; "
                f"got {env.name}."
            )
        if extra_rewards := env.reward_names[1:]:
            raise InputError(
                f"env.extra_rewards ({', '.join(extra_rewards)}) cannot be used with "
                "HerReplayBuffer, which takes relabelled rewards from compute_reward alone. "
                "Add the terms there."
            )

    @contextmanager
    def start_training(self, total_steps: int) -> Iterator[None]:
        model, self._total_steps = self.model, total_steps
        model.num_timesteps, remaining_steps = self.steps, total_steps - self.steps
        self._coroutine = _Coroutine(
            lambda: model.learn(
                remaining_steps, self._callback_runner, None, reset_num_timesteps=False
            )
        )
        # A greenlet otherwise starts with an empty context, without the caller's `np.errstate`.
        self._coroutine.gr_context = contextvars.copy_context()
        try:
            self._run_until("collect")
            has_masks = self._venv.action_masks() is not None
            if has_masks and not self.policy.supports_action_masks:
                log_message(f"{type(model).__name__} ignores {self._env.name}'s action masks.")
            if self.policy.supports_action_masks and not has_masks:
                raise InputError(
                    f"{type(model).__name__} requires action masks, but {self._env.name} has "
                    "neither info['action_mask'] nor an action_masks() method. Use 'ppo'."
                )
            yield
        finally:
            # If `learn` is suspended, run its `finally` blocks.
            with self._rng.activate():
                self._coroutine.throw()

    def collect(self, next_log_step: int) -> bool:
        self._run_until("update")
        if self._coroutine.dead and self.steps < self._total_steps:
            # A callback stopped training after a step that SB3 has not stored.
            self._restart_episodes()
        return not self._coroutine.dead

    def update(self) -> None:
        model = self.model
        is_first_her_update = (
            self._uses_her and not model._n_updates and self.steps > model.learning_starts
        )
        if is_first_her_update and not model.replay_buffer.ep_length.any():
            raise InputError(
                f"agent.learning_starts = {model.learning_starts} is too small: HerReplayBuffer "
                "needs a finished episode. Expected at least num_envs times the episode length."
            )
        self._run_until("collect" if self.steps < self._total_steps else None)

    def _run_until(self, phase: _Phase | None) -> None:
        """Resume `learn` until `phase` is next. With None, resume it until it returns."""
        coroutine = self._coroutine
        try:
            with self._rng.activate():
                while not coroutine.dead and (phase is None or coroutine.phase != phase):
                    coroutine.switch()
        except ValueError:
            # torch's distributions report a NaN as a `ValueError`.
            self._check_weights_finite()
            raise
        self.steps = self.model.num_timesteps


def _depends_on_training_mode(module: nn.Module) -> bool:
    """Return False only for classes that are known to ignore `training`, unlike dropout."""
    return not (
        type(module) in _MODELESS_LAYERS or type(module).__module__.startswith("stable_baselines3.")
    )


def _is_library_class(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARY_MODULES)


def _get_resume_warning(cls: type, model: BaseAlgorithm, buffer: object) -> str:
    if buffer is not None and not _is_library_class(type(buffer)):
        return f"Only the arrays of {type(buffer).__name__} are stored, so this is not exact."
    is_known = _is_library_class(cls) and not hasattr(model, "_last_lstm_states")
    if is_known or hasattr(cls, "checkpoint_attributes"):
        return ""
    return (
        f"{cls.__name__} has no checkpoint_attributes, so it resumes from its policy and the state "
        "of its SB3 base class. Other attributes are initialised again, so this may not be exact."
    )
