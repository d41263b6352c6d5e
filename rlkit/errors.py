"""The errors that the command prints as one message, with no traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher

# imitation pins old releases of Gymnasium and SB3 that it does not need.
IMITATION_INSTALL = "pip install --no-deps imitation==1.0.1"


class InputError(ValueError):
    """A user's input is invalid. The message names the input and the fix."""


class NumericalError(RuntimeError):
    """A simulation or a loss produced a NaN or infinite value."""


def get_install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in a clone of rlkit'


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import of an optional dependency to an `InputError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the {error.name} package. "
            f"Install it with: {get_install_command(extra)}"
        ) from None


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest match for `word`, or else lists `choices`."""
    choices = list(dict.fromkeys(choices))
    if match := find_closest_match(word, choices):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(choices) or 'none'}."


def find_closest_match(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice most similar to `word`, among those it could be a typo for."""
    word = word.lower()
    likely = [choice for choice in choices if _is_plausible_typo(word, choice.lower())]
    return max(likely, key=lambda choice: _compute_similarity(word, choice.lower()), default=None)


def _is_plausible_typo(typed: str, choice: str) -> bool:
    """Compare the two without their shared words, such as the prefix "agent."."""
    input_words, choice_words = (re.findall(r"[^\W_]+", each) for each in (typed, choice))
    typed = "".join(word for word in input_words if word not in choice_words)
    choice = "".join(word for word in choice_words if word not in input_words)
    # A word was omitted, abbreviated or expanded.
    if input_words and (choice.startswith(typed) or (choice and typed.startswith(choice))):
        return True
    # One typo in three characters leaves a similarity of 2/3.
    return _compute_similarity(typed, choice) >= (0.66 if len(typed) == len(choice) == 3 else 0.75)


def _compute_similarity(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()


def check_size(quantity: str, size: float, limit: int, remedy: str) -> None:
    if size > limit:
        raise InputError(f"{quantity} would be {size:,.0f}, over the limit of {limit:,}. {remedy}")
