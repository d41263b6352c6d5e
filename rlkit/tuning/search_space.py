"""Search spaces: the recipe fields that a search varies, and their distributions."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from rlkit.errors import InputError
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.schema import Recipe
from rlkit.settings import flattened

SearchSpace = dict[str, BaseDistribution]
# Search keys that together define `agent.net_arch`.
LAYERS, NEURONS = "layers", "neurons"


def get_default_ranges(recipe: Recipe, overrides: Mapping[str, object]) -> dict[str, object]:
    """Return the algorithm's default search ranges, except for the keys that `overrides` sets."""
    fixed_keys = set(flattened(overrides))
    if "agent.net_arch" in fixed_keys:
        fixed_keys |= {LAYERS, NEURONS}
    return {key: text for key, text in recipe.agent.search_ranges.items() if key not in fixed_keys}


def parse_search_space(ranges: Mapping[str, object], recipe: Mapping[str, object]) -> SearchSpace:
    """Convert `ranges` to distributions, validating each limit and choice against `recipe`."""
    if not ranges:
        raise InputError("The search space is empty; expected --search KEY=LOW..HIGH.")
    space = {}
    for key, spec in ranges.items():
        if key in ("seed", "steps") or key.endswith("env.id"):
            raise InputError(f"--search {key}: this key must be equal in all trials. Use --set.")
        space[key], test_values = _parse_distribution(key, spec, flattened(recipe).get(key))
        for value in test_values:
            overrides = make_overrides({key: value}, space, recipe)
            try:
                load_recipe(recipe, overrides)
            except InputError as error:
                # A conflict with another field may disappear once that field is sampled too.
                if any(name in str(error) for name in overrides):
                    raise
    return space


def _parse_distribution(
    key: str, spec: object, recipe_value: object
) -> tuple[BaseDistribution, Sequence[object]]:
    """Return the distribution that `spec` describes, and its choices or limits."""
    if isinstance(spec, list | tuple) and spec:
        # Choices are encoded as JSON, because Optuna cannot store lists.
        choices = [json.dumps(choice) for choice in spec]
        return CategoricalDistribution(choices), choices
    try:
        match = re.fullmatch(r"(.+?)\.\.(.+?)(:\s*log)?", str(spec).strip())
        if not match:
            raise ValueError("expected LOW..HIGH, LOW..HIGH:log or [a, b, c]")
        low, high, log = float(match[1]), float(match[2]), bool(match[3])
        if key in (LAYERS, NEURONS) or isinstance(recipe_value, int):
            if not (low.is_integer() and high.is_integer()):
                raise ValueError("expected integer limits")
            return IntDistribution(int(low), int(high), log), [int(low), int(high)]
        return FloatDistribution(low, high, log), [low, high]
    except ValueError as error:
        raise InputError(f"--search {key}={spec}: {error}.") from None


def decode_params(params: Mapping[str, object], space: SearchSpace) -> dict[str, Any]:
    """Return a trial's `params` in the order of `space`, with JSON-encoded choices decoded."""
    return {
        key: json.loads(str(params[key]))
        if isinstance(distribution, CategoricalDistribution)
        else params[key]
        for key, distribution in space.items()
        if key in params
    }


def make_overrides(
    params: Mapping[str, object], space: SearchSpace, recipe: Mapping[str, object]
) -> dict[str, object]:
    """Convert a trial's `params` to overrides of `recipe`."""
    overrides = decode_params(params, space)
    if overrides.keys() & {LAYERS, NEURONS}:
        fields = flattened(recipe)
        widths = fields.get("agent.net_arch") or fields.get("agent.net_arch.pi") or [1]
        neurons, layers = overrides.pop(NEURONS, widths[0]), overrides.pop(LAYERS, len(widths))
        # Bound the list's size. Recipe validation rejects 100 layers.
        overrides["agent.net_arch"] = [neurons] * min(int(layers), 100)
    return overrides
