"""Callbacks that run when a third-party module is imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_CALLBACKS: dict[str, list[Callable[[ModuleType], None]]] = {}


def call_after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` after each import of `name`, and now if it is already imported.

    Registering the same callback again has no effect.
    """
    if not _CALLBACKS:
        sys.meta_path.insert(0, _HookFinder())
    callbacks = _CALLBACKS.setdefault(name, [])
    if callback not in callbacks:
        callbacks.append(callback)
        if module := sys.modules.get(name):
            callback(module)


class _HookFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CALLBACKS else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _HookLoader(name, spec.loader.path)
            return spec
        return None


class _HookLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for callback in _CALLBACKS[self.name]:
            callback(module)
