"""The code and libraries that determine a result. `rlkit.runs.inputs` covers the data files.

A fingerprint is a flat mapping, so that two can be compared key by key.
"""

import ast
import json
import pickle
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rlkit.registry import ALGORITHMS
from rlkit.runs import sources
from rlkit.runs.object_fingerprint import ObjectDigest, is_defined_in_main
from rlkit.runs.provenance import get_library_versions
from rlkit.runs.sources import hash_content, hash_file
from rlkit.settings import collect_strings, flattened, map_strings

Fingerprint = dict[str, str]
# Runs that differ only in these keys are seeds of one arm.
ARM_INDEPENDENT_KEYS = "seed", "description", "checkpoint_every", "threads", "device"
_KNOWN_PACKAGES = {"rlkit", "gymnasium", "numpy", "torch", "numba", "scipy", "stable_baselines3"}
# The spec of each loaded module, and its file's digest when first hashed. A reload resets both.
_loaded_modules: dict[str, tuple[object, str]] = {}


def find_referenced_specs(config: Mapping[str, object]) -> list[EnvSpec]:
    """Return the Gymnasium registrations of the environment ids in `config`."""
    ids = (text.rpartition(":")[2] for text in collect_strings(config).values())
    return [gym.registry[env_id] for env_id in dict.fromkeys(ids) if env_id in gym.registry]


def _iter_references(config: Mapping[str, object]) -> Iterator[str]:
    """Yield the "module:name" values of `config`, and those of its algorithm and environments."""
    for key, text in collect_strings(config).items():
        if key != "description" and sources.parse_module_name(text):
            yield text
        if key == "agent.algorithm" and text in ALGORITHMS:
            yield from (ALGORITHMS[text].settings, ALGORITHMS[text].learner)
    for spec in find_referenced_specs(config):
        entries = spec.entry_point, spec.vector_entry_point, spec.kwargs.get("task")
        for entry in filter(None, entries):
            module, name = (getattr(entry, part, "") for part in ("__module__", "__qualname__"))
            yield entry if isinstance(entry, str) else f"{module}:{name}"


def _find_referenced_modules(config: Mapping[str, object]) -> list[str]:
    return [reference.partition(":")[0] for reference in _iter_references(config)]


def find_module_files(config: Mapping[str, object], *modules: str) -> dict[str, Path]:
    """Return the files of the user modules that `config` and `modules` depend on, by name."""
    return sources.collect_sources([*_find_referenced_modules(config), *modules]).files


def find_main_references(config: Mapping[str, object]) -> list[str]:
    references = (reference.partition(":") for reference in _iter_references(config))
    return [name.partition(".")[0] for module, _, name in references if module == "__main__"]


def compute_fingerprint(config: Mapping[str, object], as_loaded: bool = False) -> Fingerprint:
    """Fingerprint the code that `config` references.

    With `as_loaded`, a module that was edited after this process imported it keeps its old digest.
    """
    fingerprint, modules = {}, _find_referenced_modules(config)
    if not sources.find_module_file("__main__"):
        for name in find_main_references(config):
            definition = ObjectDigest(getattr(sys.modules["__main__"], name, None))
            fingerprint[f"module.__main__:{name}"] = definition.digest
            modules += definition.modules
    for spec in find_referenced_specs(config):
        if spec.kwargs.keys() - {"task"}:
            kwargs = json.dumps(spec.kwargs, default=lambda value: type(value).__name__)
            fingerprint[f"registration.{spec.id}"] = hash_content(kwargs)
    return fingerprint | _fingerprint_modules(modules, as_loaded)


def compute_function_fingerprint(function: Callable[..., object]) -> Fingerprint:
    """Fingerprint the definition of `function` and its dependencies, but not its whole module."""
    if not sources.find_module_file("__main__") and is_defined_in_main(function):
        definition = ObjectDigest(function)
        return {"function": definition.digest} | _fingerprint_modules(definition.modules)
    digest = hash_content(pickle.dumps(function).replace(b"__mp_main__", b"__main__"))
    while isinstance(function, partial):
        function = function.func
    target = function if hasattr(function, "__qualname__") else type(function)
    if not (path := sources.find_module_file(target.__module__)):
        return {"function": digest}
    name = target.__qualname__.partition(".")[0]
    tree = sources.extract_definition(name, sources.parse_source(path))
    modules = list(sources.iter_imports(tree, target.__module__, path))
    return {"function": hash_content(digest + ast.dump(tree))} | _fingerprint_modules(modules)


def _fingerprint_modules(modules: list[str], as_loaded: bool = False) -> Fingerprint:
    files, packages = sources.collect_sources(modules)
    fingerprint = {"rlkit": sources.hash_rlkit_source()}
    for name, path in sorted(files.items()):
        digest = hash_file(path)
        if name in sys.modules:
            spec = sys.modules[name].__spec__
            if name not in _loaded_modules or _loaded_modules[name][0] is not spec:
                _loaded_modules[name] = spec, digest
            digest = _loaded_modules[name][1] if as_loaded else digest
        fingerprint[f"module.{name}"] = digest
    versions = get_library_versions() | _get_package_versions(frozenset(packages - _KNOWN_PACKAGES))
    return fingerprint | {f"library.{name}": version for name, version in versions.items()}


@cache
def _get_package_versions(packages: frozenset[str]) -> dict[str, str]:
    distributions = metadata.packages_distributions() if packages else {}
    names = (name for package in sorted(packages) for name in distributions.get(package, ()))
    return {name: metadata.version(name) for name in names}


def get_arm_settings(
    recipe: Mapping[str, object], file_keys: Container[str] = ()
) -> dict[str, object]:
    """Return the settings that define an arm, by dotted key, without the paths of `file_keys`."""
    settings = map_strings(recipe, lambda key, text: "a file" if key in file_keys else text)
    return {k: v for k, v in flattened(settings).items() if k not in ARM_INDEPENDENT_KEYS}


def describe_differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Return a phrase for each key in which two fingerprints or flat configs differ."""
    keys = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return [_describe_difference(key, old.get(key), new.get(key)) for key in keys]


def _describe_difference(key: str, old: object, new: object) -> str:
    category, _, name = key.partition(".")
    subject = {
        "rlkit": "rlkit's source",
        "function": "the function",
        "module": f"the module {name}",
        "registration": f"the registration of {name}",
    }.get(category)
    if subject:
        return f"{subject} has changed"
    return f"{name if category == 'library' else key} was {old} and is {new}"
