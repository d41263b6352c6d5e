"""Construct a batched task from its name and settings, for `make_batched` and for Gymnasium."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

from gymnasium.envs.registration import load_env_creator

from rlkit.batched.env import BatchedEnv, build_with_isolated_rng
from rlkit.errors import InputError, format_suggestion
from rlkit.importing import replace_objects_with_names
from rlkit.wrappers.extra_terms import ExtraTermsSettings

# The value of `max_episode_steps` that disables the limit, as in `gym.make`.
NO_STEP_LIMIT = -1


def build_task(
    task: str,
    num_envs: int,
    settings: Mapping[str, object],
    max_episode_steps: int | None = None,
    threads: int = 1,
    render_mode: str | None = None,
    exact: bool = False,
) -> BatchedEnv:
    """Construct the `BatchedEnv` subclass that `task` names as "module:Class"."""
    task_class = cast("type[BatchedEnv]", load_env_creator(task))
    if render_mode is not None and render_mode not in task_class.render_modes:
        hint = format_suggestion(render_mode, task_class.render_modes)
        raise InputError(f"render_mode = '{render_mode}' is not supported. {hint}")
    add_extra_terms, settings = split_extra_terms(settings)
    validated = task_class.settings_type.validate_config(settings)
    step_limit = validate_step_limit(max_episode_steps)

    def make_task(env_count: int) -> BatchedEnv:
        build = partial(task_class, validated, env_count, threads)
        env = build_with_isolated_rng(build) if exact else build()
        env.max_episode_steps = step_limit
        return env

    return add_extra_terms(make_task, num_envs)


def split_extra_terms(
    settings: Mapping[str, object],
) -> tuple[Callable[..., BatchedEnv], dict[str, object]]:
    """Return the function that adds extra rewards and observations, and the remaining settings."""
    remaining = dict(settings)
    terms = {key: remaining.pop(key) for key in ExtraTermsSettings.model_fields if key in remaining}
    config = replace_objects_with_names(terms)
    return ExtraTermsSettings.validate_config(config).build_env, remaining


def validate_step_limit(steps: int | None) -> int | None:
    if steps is None or steps == NO_STEP_LIMIT:
        return None
    if not 1 <= steps < 2**63:
        raise InputError(
            f"max_episode_steps = {steps}: should be from 1 to 2**63 - 1, or -1 for no limit."
        )
    return steps
