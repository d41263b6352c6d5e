"""Typed, frozen settings, with error messages that name the invalid key."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import pydantic
from pydantic_core import ErrorDetails

from rlkit.errors import InputError, find_closest_match

# Resolved at validation, so that a saved recipe finds the file from any working directory.
FilePath = Annotated[
    str,
    pydantic.Field(min_length=1),
    pydantic.AfterValidator(lambda name: str(Path(name).resolve())),
]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and not {bool, Any} & {annotation, *get_args(annotation)}:
            raise ValueError("should not be a boolean")
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @classmethod
    def validate_config(
        cls, values: Mapping[str, Any], prefix: str = "", other_keys: Iterable[str] = ()
    ) -> Self:
        """Validate `values`, or raise an `InputError` that lists each invalid key under `prefix`.

        `other_keys` are valid in other sections, and may be suggested for an unknown key.
        """
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            known = [*cls.iter_dotted_keys(prefix), *other_keys]
            messages = [
                _describe_validation_error(details, prefix, known) for details in error.errors()
            ]
            raise InputError("\n".join(messages)) from None

    @classmethod
    def iter_dotted_keys(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield prefix + name
            for annotation in (field.annotation, *get_args(field.annotation)):
                if isinstance(annotation, type) and issubclass(annotation, Settings):
                    yield from annotation.iter_dotted_keys(f"{prefix}{name}.")


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested mapping as one dict with dotted keys."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def describe_unknown_key(key: str, known: list[str]) -> str:
    section, _, name = key.lower().rpartition(".")
    sibling_keys = [each for each in known if each.rpartition(".")[0] == section]
    by_name = {each.rpartition(".")[2]: each for each in reversed(known)}
    # A correct name in the wrong section is a more likely mistake than a misspelling.
    if name in by_name:
        match = by_name[name], find_closest_match(key, sibling_keys)
        suggestions = [each for each in dict.fromkeys(match) if each]
    elif guess := find_closest_match(key, known) or (
        not section and by_name.get(find_closest_match(name, by_name) or "")
    ):
        suggestions = [guess]
    else:
        choices = ", ".join(dict.fromkeys(sibling_keys or known)) or "none"
        return f"Unknown key '{key}'. Choose from: {choices}."
    return f"Unknown key '{key}'. Did you mean {' or '.join(map(repr, suggestions))}?"


def _describe_validation_error(details: ErrorDetails, prefix: str, known: list[str]) -> str:
    key = (prefix + ".".join(str(part) for part in details["loc"])).rstrip(".")
    value = details["input"]
    if details["type"] == "extra_forbidden":
        return describe_unknown_key(next(iter(flattened({key: value}))), known)
    if details["type"] == "missing":
        return f"The key '{key}' is missing."
    reason = details["msg"].removeprefix("Value error, ")
    if details["type"] == "model_type":
        reason = "should be a table of settings"
    if isinstance(value, Mapping):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key} = {value!r}: {reason[0].lower()}{reason[1:]}."


def apply_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy with `overrides` applied. Keys may be dotted, and mappings are merged."""
    result = copy.deepcopy(dict(config))
    for key, value in overrides.items():
        name, dot, rest = key.partition(".")
        if dot:
            value = {rest: value}
        if isinstance(value, Mapping):
            current = result.get(name)
            value = apply_overrides(current if isinstance(current, Mapping) else {}, value)
        result[name] = value
    return result


def map_strings(config: Any, transform: Callable[[str, str], str], key: str = "") -> Any:
    """Return a copy with each string or path replaced by `transform(dotted_key, string)`."""
    if isinstance(config, Mapping):
        return {k: map_strings(v, transform, f"{key}.{k}".lstrip(".")) for k, v in config.items()}
    if isinstance(config, list | tuple):
        return type(config)(map_strings(v, transform, f"{key}.{k}") for k, v in enumerate(config))
    return transform(key, os.fspath(config)) if isinstance(config, str | os.PathLike) else config


def collect_strings(config: Mapping[str, Any]) -> dict[str, str]:
    strings: dict[str, str] = {}
    map_strings(config, strings.setdefault)
    return strings
