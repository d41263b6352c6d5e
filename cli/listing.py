"""`rlkit list`: the built-in recipes, algorithms, environments and controllers."""

from typing import Any

from rlkit.files.toml import read_toml
from rlkit.registry import ALGORITHMS, SHORT_NAMES, find_spec, get_task_class
from rlkit.runner.recipe.loading import list_builtin_recipes


def list_builtins() -> dict[str, list[dict[str, Any]]]:
    recipes = [
        {"name": name, "description": read_toml(path)["description"]}
        for name, path in list_builtin_recipes().items()
    ]
    environments = [
        {"name": name, "id": env_id, "controllers": list(task.controllers)}
        for name, env_id in SHORT_NAMES.items()
        if (task := get_task_class(find_spec(env_id)))
    ]
    algorithms = [{"name": name} for name in ALGORITHMS]
    return {"recipes": recipes, "algorithms": algorithms, "environments": environments}
