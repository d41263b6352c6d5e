"""The definitions and registrations that are sent with a job, because a worker cannot import them.

A notebook's cells have no file, and a registration may happen in any module.
"""

import sys
from collections.abc import Mapping
from typing import NamedTuple, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rlkit import registry
from rlkit.runs.fingerprint import find_main_references, find_referenced_specs
from rlkit.settings import collect_strings


class Definitions(NamedTuple):
    # Classes and functions of `__main__`, by name.
    main_objects: dict[str, object]
    specs: list[EnvSpec]
    short_names: dict[str, str]
    algorithms: dict[str, registry.Algorithm]

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        main, strings = vars(sys.modules["__main__"]), collect_strings(config).values()
        main_objects = {name: main[name] for name in find_main_references(config) if name in main}
        # A "module:id" is omitted, because the worker registers it by importing the module.
        specs = [spec for spec in find_referenced_specs(config) if spec.id in strings]
        return cls(main_objects, specs, dict(registry.SHORT_NAMES), dict(registry.ALGORITHMS))

    def install(self) -> None:
        main = vars(sys.modules["__main__"])
        # A local worker has imported the parent's script, if any, and keeps those definitions.
        imported = main if main["__name__"] == "__mp_main__" else {}
        main.update({k: v for k, v in self.main_objects.items() if k not in imported})
        gym.registry.update({spec.id: spec for spec in self.specs})
        registry.SHORT_NAMES.update(self.short_names)
        registry.ALGORITHMS.update(self.algorithms)
