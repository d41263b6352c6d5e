"""Reading a user's text file, and the JSON or TOML in it."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlkit.errors import InputError

MAX_FILE_BYTES = 200_000_000
# Above the depth of any real file, and well below Python's recursion limit.
MAX_DEPTH = 64
_IMAGE_SUFFIXES = ".pgm", ".pbm", ".ppm", ".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff"


class NestingDepthError(InputError):
    pass


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes:,} bytes for such a file.")
        if path.suffix.lower() in _IMAGE_SUFFIXES:
            raise InputError(
                f"{path} is an image; expected text. For a map, write a character for "
                "each cell, and a line for each row."
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        # Text has no zero bytes, except in UTF-16 and UTF-32, which start with one of these.
        if b"\0" not in error.object or error.object.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    else:
        if "\0" not in text:
            return text
    raise InputError(f"{path} is a binary file, or is corrupt; expected UTF-8 text.")


def parse_json(text: str, source: object) -> Any:
    """Parse JSON. `source` names the input in error messages."""
    return _parse_text(json.loads, "JSON", text, source)


def parse_toml(text: str, source: object) -> dict[str, Any]:
    """Parse TOML. `source` names the input in error messages."""
    return dict(_parse_text(tomllib.loads, "TOML", text, source))


def _parse_text(loads: Callable[[str], Any], language: str, text: str, source: object) -> Any:
    try:
        content = loads(text)
    except RecursionError:
        raise _make_depth_error(source) from None
    # Also raised for a number of thousands of digits.
    except ValueError as error:
        raise InputError(f"{source} is not valid {language}: {error}.") from None
    check_depth(content, source)
    return content


def check_depth(content: object, source: object) -> None:
    """Reject nesting deeper than `MAX_DEPTH`. Each part of a dotted key counts as a level."""
    pending = [(content, 0)]
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _make_depth_error(source)
        if isinstance(value, dict):
            pending += [(item, depth + 1 + key.count(".")) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, depth + 1) for item in value if isinstance(item, dict | list)]


def _make_depth_error(source: object) -> NestingDepthError:
    return NestingDepthError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
