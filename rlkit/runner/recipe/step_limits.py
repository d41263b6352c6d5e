"""Episode limits that follow the task, so that an inherited limit never makes it infeasible.

A task opts in with a `min_episode_steps` property on its settings class.
"""

from collections.abc import Iterable, Mapping

from rlkit.progress import log_message
from rlkit.registry import find_spec, get_task_class
from rlkit.runner.recipe.schema import EnvConfig, Recipe
from rlkit.settings import flattened

_LIMIT = "max_episode_steps"


def extend_inherited_limits(
    recipe: Recipe, user_config: Mapping[str, object], overrides: Mapping[str, object]
) -> Recipe:
    """Raise the evaluation and training limits to `min_episode_steps`, unless the user set them.

    Args:
        recipe: The recipe, with `env` resolved.
        user_config: The user's recipe before `base` is applied. A built-in name sets no limit.
        overrides: The overrides that were applied to it.
    """
    explicit, overridden = flattened(user_config), flattened(overrides)
    # A stored recipe lists the registered default, which overrides of its task may outgrow.
    is_default = explicit.get(f"env.{_LIMIT}") == find_spec(recipe.env.id).max_episode_steps
    if is_default and any(key.startswith("env.") for key in overridden):
        explicit.pop(f"env.{_LIMIT}", None)
    explicit |= overridden
    if f"env.{_LIMIT}" in explicit:
        return recipe
    if limit := _compute_longer_limit("env", recipe.env.max_episode_steps, [recipe.env]):
        recipe = recipe.model_copy(update={"env": recipe.env.model_copy(update={_LIMIT: limit})})
    if f"training_env.{_LIMIT}" in explicit:
        return recipe
    training_env = recipe.training_env or {}
    current = training_env.get(_LIMIT, recipe.env.max_episode_steps)
    stages = map(recipe.get_training_env_config, range(1 + len(recipe.curriculum or ())))
    if limit := _compute_longer_limit("training_env", current, stages):
        recipe = recipe.model_copy(update={"training_env": training_env | {_LIMIT: limit}})
    return recipe


def _compute_longer_limit(
    section: str, current: int | None, configs: Iterable[EnvConfig]
) -> int | None:
    """Return and log the limit that `configs` require, or None if `current` suffices."""
    required = 0
    for config in configs:
        task = get_task_class(find_spec(config.id))
        if task and hasattr(task.settings_type, "min_episode_steps"):
            settings = task.settings_type.validate_config(config.model_extra or {})
            required = max(required, settings.min_episode_steps)
    if current is None or required <= current:
        return None
    log_message(
        f"{section}.{_LIMIT} is raised from the inherited {current:,} to {required:,}, which this "
        "task's longest episodes need. Set it to choose another limit."
    )
    return required
