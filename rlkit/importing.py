"""Importing the classes and functions that a recipe references as "module:Name"."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Annotated, Any

import pydantic

from rlkit.adapters.mujoco_install import check_mujoco_install
from rlkit.errors import InputError, find_closest_match, get_install_command
from rlkit.runs.sources import is_user_module, parse_module_name
from rlkit.settings import Settings, map_strings


def import_user_module(module: str, context: str) -> ModuleType:
    """Import `module`. `context` is the recipe key and value, for the error message."""
    # A console script's path omits the working directory. Appending it shadows no package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{context}: cannot import '{module}', which is not a valid module name.")
    try:
        with check_mujoco_install(allow_mujoco_3=True):
            return import_module(module)
    except ImportError as error:
        hint = " Omit the .py suffix." * module.endswith(".py")
        if error.name == "sb3_contrib":
            hint = f" Install it with: {get_install_command('contrib')}"
        raise InputError(f"{context}: cannot import '{module}' ({error}).{hint}") from None


def import_object(name: str, key: str) -> Any:
    """Import the class or function `name`, which is the value of the recipe's `key`."""
    context, (module, _, attribute) = f"{key} = '{name}'", name.partition(":")
    if not (module and attribute):
        raise InputError(f"{context}: expected module:Name, such as my_file:{name.split('.')[-1]}.")
    loaded = import_user_module(module, context)
    try:
        target = attrgetter(attribute)(loaded)
    except AttributeError:
        candidates = [each for each, value in vars(loaded).items() if callable(value)]
        match = find_closest_match(attribute, candidates)
        hint = f" Did you mean '{match}'?" if match else ""
        raise InputError(f"{context}: '{module}' has no '{attribute}'.{hint}") from None
    if not callable(target):
        raise InputError(
            f"{context}: expected a class or a function, got a {type(target).__name__}."
        )
    return target


def replace_objects_with_names(value: Any) -> Any:
    """Return a copy of `value` with each class and function replaced by its "module:Name"."""
    if isinstance(value, Mapping):
        return {key: replace_objects_with_names(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(replace_objects_with_names, value))
    if not callable(value):
        return value
    name = getattr(value, "__qualname__", "<")
    if "<" in name:
        raise InputError(
            f"A recipe cannot store {value!r}. Pass a class or a function that is defined at the "
            "top level of a module, script or notebook."
        )
    # A worker process imports its parent's script as `__mp_main__`.
    return f"{value.__module__.replace('__mp_main__', '__main__')}:{name}"


def replace_names_with_objects(config: object, key: str) -> Any:
    """Return a copy of `config` with each "module:Name" replaced by the imported object."""

    def import_reference(name: str, text: str) -> Any:
        return import_object(text, name) if parse_module_name(text) else text

    return map_strings(config, import_reference, key)


def is_raised_by_user_code(error: BaseException) -> bool:
    """Return whether the traceback of `error` has a frame in a user module."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return any(is_user_module(frame.f_globals.get("__name__", "")) for frame in frames)


@contextmanager
def convert_to_input_error(subject: str) -> Iterator[None]:
    """Convert a library's validation error to `InputError`. Errors in user code propagate."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, AssertionError, NotImplementedError, RuntimeError) as error:
        if is_raised_by_user_code(error):
            raise
        raise InputError(f"{subject}: {str(error).strip() or type(error).__name__}") from None


class Call(Settings):
    """A reference `id` to a class or function. Extra fields are its keyword arguments."""

    model_config = pydantic.ConfigDict(extra="allow")

    id: str

    def bind(self, key: str) -> Callable[..., object]:
        """Return a function that calls the target with the keyword arguments."""
        target = import_object(self.id, key)
        keywords = replace_names_with_objects(self.model_extra or {}, key)

        def call_target(*arguments: object) -> object:
            with convert_to_input_error(f"{key} = '{self.id}'"):
                return target(*arguments, **keywords)

        return call_target


def _to_list(value: object) -> object:
    return [value] if isinstance(value, str | Mapping) else value


def _to_call(value: object) -> object:
    return {"id": value} if isinstance(value, str) else value


def _serialize_call(call: Call, dump: Callable[[Call], object]) -> object:
    return dump(call) if call.model_extra else call.id


# A single name is accepted as a list of one.
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_to_list)]
_NamedCall = Annotated[
    Call, pydantic.BeforeValidator(_to_call), pydantic.WrapSerializer(_serialize_call)
]
Calls = Annotated[tuple[_NamedCall, ...], pydantic.BeforeValidator(_to_list)]
