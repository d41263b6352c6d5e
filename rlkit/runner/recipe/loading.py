"""Parsing a recipe, applying overrides and resolving defaults.

No environment is constructed, unless an environment id stands in for the recipe.
"""

import inspect
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from rlkit.adapters.mujoco_install import check_mujoco_install
from rlkit.errors import InputError, find_closest_match, format_suggestion
from rlkit.files.toml import read_toml
from rlkit.importing import import_object, replace_objects_with_names
from rlkit.progress import log_message
from rlkit.registry import (
    ALGORITHMS,
    RECIPE_PACKAGES,
    SHORT_NAMES,
    find_algorithm,
    find_spec,
    get_task_class,
)
from rlkit.runner.recipe.schema import DEFAULT_ALGORITHM, EnvConfig, Recipe, make_recipe_class
from rlkit.runner.recipe.step_limits import extend_inherited_limits
from rlkit.runner.recipe.trust import (
    Trust,
    check_trusted,
    find_code_references,
    find_untrusted_references,
)
from rlkit.runs.directory import RunDirectory
from rlkit.runs.inputs.stored import StoredInputs
from rlkit.runs.provenance import count_usable_cores
from rlkit.runs.sources import parse_module_name
from rlkit.settings import apply_overrides, flattened

RecipeSource = str | PathLike[str] | Mapping[str, object]
# Imported on first use, like a registry entry, since it names the built-in recipes.
_RECIPE_SELECTOR = "rlkit.experiments.default_recipes:choose_recipe"


def list_builtin_recipes() -> dict[str, Path]:
    directories = (Path(str(files(package))) / "recipes" for package in RECIPE_PACKAGES)
    return {path.stem: path for each in directories for path in sorted(each.glob("*.toml"))}


def load_recipe(
    source: RecipeSource, overrides: Mapping[str, object] | None = None, trust: Trust = False
) -> Recipe:
    """Load a built-in recipe, a TOML file or a mapping, and apply `overrides` by dotted key.

    For any value of `env.id` instead, a built-in recipe is chosen. A file in a run directory
    requires `trust` if it names user code.
    """
    with open_recipe(source, overrides, trust) as recipe:
        return recipe


@contextmanager
def open_recipe(
    source: RecipeSource, overrides: Mapping[str, object] | None, trust: Trust
) -> Iterator[Recipe]:
    """Like `load_recipe`, and keep a run's stored inputs active if `source` is its recipe."""
    overrides, builtins = replace_objects_with_names(overrides or {}), list_builtin_recipes()
    if "base" in overrides:
        raise InputError("'base' is valid only in a recipe file. Pass that recipe's name instead.")
    with ExitStack() as stack:
        if isinstance(source, Mapping):
            config = replace_objects_with_names(apply_overrides({}, source))
        elif source in builtins:
            config = {"base": source, "description": read_toml(builtins[source])["description"]}
        elif isinstance(source, str) and _is_env_id(source):
            config = _choose_config(source, overrides)
        elif Path(source).suffix or Path(source).is_file():
            config = _read_recipe_file(Path(source), overrides, trust, stack)
        else:
            # Of equally close ids, the later one has the higher version.
            names = [*builtins, *SHORT_NAMES, *reversed(gym.registry)]
            unversioned = re.sub(r"-v\d+$", "", str(source))
            match = find_closest_match(str(source), names) or find_closest_match(unversioned, names)
            hint = f"Did you mean '{match}'?" if match else f"Choose from: {', '.join(builtins)}."
            raise InputError(
                f"No recipe is named '{source}', and no environment has that id. {hint}"
                + " For an id that a package registers, use module:id." * (not match)
            )
        try:
            recipe = _resolve_recipe(config, overrides)
        except InputError as error:
            if isinstance(source, Mapping):
                raise
            raise InputError(f"{source}: {error}") from None
        yield recipe


def _is_env_id(name: str) -> bool:
    if name.endswith(".toml") or Path(name).is_file():
        return False
    return ":" in name or name in gym.registry or name.lower() in SHORT_NAMES


def _choose_config(env_id: str, overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the config of the built-in recipe that suits the environment, and log the choice."""
    flat = flattened(overrides)
    env_overrides = {key: value for key, value in flat.items() if key.startswith("env.")}
    env = load_recipe({"env": {"id": env_id}}, env_overrides).env
    name, settings, reason = resolve_name(_RECIPE_SELECTOR)(env, flat)
    is_replaced = "agent.algorithm" in flat
    listed = ", ".join(
        f"{key} = {json.dumps(value)}"
        for key, value in settings.items()
        if key not in flat and not (is_replaced and key.startswith("agent."))
    )
    log_message(
        f"Recipe for {env.id}: {name}, because {reason}.{f' With {listed}.' * bool(listed)}"
    )
    config = {"base": name, "description": f"{name}, chosen because {reason}", "env.id": env_id}
    return apply_overrides({}, config | settings)


def _read_recipe_file(
    path: Path, overrides: Mapping[str, object], trust: Trust, stack: ExitStack
) -> dict[str, object]:
    config = apply_overrides({}, read_toml(path))
    # A symbolic link may lead into a run directory, or out of one.
    run_files = [each for each in (path.resolve(), path) if each.with_name("run.json").is_file()]
    if run_files:
        check_trusted(path, config, overrides, trust)
    for file in run_files:
        if file.name == "recipe.toml":
            inputs = StoredInputs(RunDirectory.open(file.parent), overrides)
            config = stack.enter_context(inputs.activate())
            inputs.log_copies()
            break
    return config


def _resolve_recipe(config: dict[str, object], overrides: Mapping[str, object]) -> Recipe:
    merged = _merge_configs(_apply_base(config), apply_overrides({}, overrides))
    recipe = validate_recipe(_resolve_init_from(merged))
    if substitute := recipe.agent.find_substitute():
        agent, message = substitute
        log_message(message)
        recipe = validate_recipe(recipe.model_dump(exclude_none=True) | {"agent": agent})
    threads = recipe.threads or min(count_usable_cores(), 256)
    recipe = recipe.model_copy(update={"env": recipe.env.resolve_defaults(), "threads": threads})
    for stage in range(1 + len(recipe.curriculum or ())):
        recipe.get_training_env_config(stage)
    for key, name in find_code_references(recipe.to_dict()).items():
        if not key.endswith("env.id") and parse_module_name(name):
            import_object(name, key)
    return extend_inherited_limits(recipe, config, overrides)


def _apply_base(config: Mapping[str, object]) -> dict[str, object]:
    if "base" not in config:
        return dict(config)
    base, builtins = str(config["base"]), list_builtin_recipes()
    if base not in builtins:
        suggestion = format_suggestion(base, builtins)
        raise InputError(f"base = '{base}': no such built-in recipe. {suggestion}")
    inherited = _apply_base(read_toml(builtins[base]))
    del inherited["description"]
    return _merge_configs(inherited, {key: config[key] for key in config if key != "base"})


def _resolve_init_from(config: dict[str, Any]) -> dict[str, object]:
    """Resolve `init_from` to a checkpoint file, and default to that policy's settings."""
    source, env, agent = config.get("init_from"), config.get("env"), config.get("agent", {})
    if not (source and isinstance(source, str | PathLike) and isinstance(env, Mapping)):
        return config
    path = Path(source)
    is_run_path = path.is_dir() or not path.suffix
    run = RunDirectory.open(path) if is_run_path else RunDirectory(path.parent.parent)
    config = config | {"init_from": run.last_path if path.is_dir() else path}
    if not (run.record_path.is_file() and "id" in env and isinstance(agent, Mapping)):
        return config
    stored, task = run.read_recipe(), get_task_class(find_spec(str(env["id"])))
    algorithm = str(agent.get("algorithm", DEFAULT_ALGORITHM))
    keys = {"env": task.policy_settings if task else ()}
    if stored["agent"].get("algorithm") == algorithm:
        keys["agent"] = resolve_name(find_algorithm(algorithm).settings).policy_keys
    inherited = {
        f"{section}.{name}": stored[section][name]
        for section, names in keys.items()
        for name in names
        if name in stored[section]
    }
    # The stored run is untrusted, so the user must name its modules again.
    trusted = {k: v for k, v in inherited.items() if not find_untrusted_references({k: v}, {}, ())}
    return apply_overrides(apply_overrides({}, trusted), config)


def _merge_configs(
    base: Mapping[str, object], overrides: Mapping[str, object]
) -> dict[str, object]:
    """Apply `overrides`, and drop the keys of `base` that they make inapplicable."""
    old, new = flattened(base), flattened(overrides)
    dropped = {key for key in old if key.removeprefix("training_") in new.keys() - {key}}
    if new.get("agent.algorithm") not in (None, old.get("agent.algorithm", DEFAULT_ALGORITHM)):
        dropped |= {key for key in old if key.startswith("agent.")}
    retained = {key: value for key, value in old.items() if key not in dropped}

    old_id, new_id = old.get("env.id"), new.get("env.id")
    is_new_id = isinstance(new_id, str) and new_id != old_id
    # An old id with a module is skipped, because it may come from an untrusted run.
    if is_new_id and isinstance(old_id, str) and ":" not in old_id:
        new_id = str(new_id)
        sections = (key.split(".") for key in old if key.startswith(("env.", "training_env.")))
        settings = {parts[1] for parts in sections} - EnvConfig.model_fields.keys()
        if _is_same_task(old_id, new_id, settings):
            limit = find_spec(old_id).max_episode_steps
            if limit and find_spec(new_id).id not in gym.registry:
                retained.setdefault("env.max_episode_steps", limit)
        else:
            training_keys = [key for key in retained if key.startswith("training_env.")]
            retained = {key: value for key, value in retained.items() if key not in training_keys}
            if keys := ", ".join(key for key in training_keys if key not in new):
                log_message(f"{new_id} is not the task {old_id}, so these are dropped: {keys}.")
    return apply_overrides(apply_overrides({}, retained), overrides)


def _is_same_task(old_id: str, new_id: str, settings: Collection[str]) -> bool:
    """Return whether `new_id` is a subclass of `old_id`, or a factory that accepts `settings`."""
    creators = []
    for spec in map(find_spec, (old_id, new_id)):
        with check_mujoco_install(allow_mujoco_3=True):
            entry = get_task_class(spec) or spec.entry_point or spec.vector_entry_point
            creators.append(load_env_creator(entry) if isinstance(entry, str) else entry)
    old, new = creators
    if isinstance(new, type) and not issubclass(new, gym.Wrapper):
        return isinstance(old, type) and issubclass(new, old)
    try:
        inspect.signature(new).bind_partial(**dict.fromkeys(settings))  # type: ignore[arg-type]
    except TypeError:
        return False
    return bool(settings)


def validate_recipe(config: Mapping[str, object]) -> Recipe:
    agent = config.get("agent", {})
    if not isinstance(agent, Mapping):
        raise InputError(f"agent = {agent!r}: should be a table of settings.")
    name = str(agent.get("algorithm", DEFAULT_ALGORITHM))
    algorithm, values = find_algorithm(name), dict(config)
    for other_name, other in ALGORITHMS.items():
        for key in other.tables.keys() & values.keys() - algorithm.tables.keys():
            if values.pop(key) is not None:
                raise InputError(f"{key} needs agent.algorithm = '{other_name}', not '{name}'.")
    agent_class = resolve_name(algorithm.settings).get_settings_class(name)
    recipe_class = make_recipe_class(agent_class, tuple(algorithm.tables.items()))
    values["agent"] = {**agent, "algorithm": name}
    return recipe_class.validate_config(values, other_keys=_iter_non_schema_keys(config))


def _iter_non_schema_keys(config: Mapping[str, object]) -> Iterator[str]:
    """Yield the valid keys that are not fields of `Recipe`, for spelling suggestions."""
    yield "base"
    env_id = flattened(config).get("env.id")
    if isinstance(env_id, str) and (task := get_task_class(find_spec(env_id))):
        yield from task.settings_type.iter_dotted_keys("env.")
