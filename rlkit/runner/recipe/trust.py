"""Finding the code references in a recipe, and deciding which ones a stored run may import."""

import re
from collections.abc import Collection, Mapping

from rlkit.errors import InputError
from rlkit.importing import replace_objects_with_names
from rlkit.settings import apply_overrides, collect_strings

# True trusts every reference. A collection trusts only its members, such as a study's references.
Trust = bool | Collection[str]

_CODE_KEYS = re.compile(
    r"agent\..*|callbacks.*|\w+\.controller"
    r"|(env|training_env|curriculum\.\w+\.env)\.(id|(wrappers|extra_rewards|extra_observations).*)",
    re.DOTALL,
)
# Library classes without side effects. Classes that write files or open windows are excluded.
_ALLOWLIST = re.compile(
    r"(gymnasium\.wrappers(\.(common|(stateful|transform)_\w+))?|torch\.nn(\.modules\.activation)?"
    r"|torch\.optim(\.\w+)?|(stable_baselines3|sb3_contrib)(\.(?!common)\w+\.\w+)?"
    r"|stable_baselines3\.common\.(atari_wrappers|torch_layers)"
    r"|rlkit\.experiments\.tools\.(target_encoder|gain_scheduler)):(?!RecordVideo|Human)[A-Z]\w*"
)


def find_code_references(config: Mapping[str, object]) -> dict[str, str]:
    """Return each "module:Name" that loading `config` would import, by dotted key."""
    strings = collect_strings(replace_objects_with_names(config)).items()
    return {key: text for key, text in strings if ":" in text and _CODE_KEYS.fullmatch(key)}


def find_untrusted_references(
    config: Mapping[str, object], overrides: Mapping[str, object], trust: Trust
) -> dict[str, str]:
    """Return the references of `config` that are neither in `trust` nor repeated in `overrides`."""
    if trust is True:
        return {}
    trusted = {*(trust or ()), *find_code_references(overrides).values()}
    references = find_code_references(config).items()
    return {
        key: name for key, name in references if not (name in trusted or _ALLOWLIST.fullmatch(name))
    }


def check_trusted(
    source: object, config: Mapping[str, object], overrides: Mapping[str, object], trust: Trust
) -> None:
    """Raise `InputError` if `config`, with `overrides` applied, would import untrusted code."""
    references = find_untrusted_references(apply_overrides(config, overrides), overrides, trust)
    if references:
        key, name = next(iter(references.items()))
        modules = ", ".join(dict.fromkeys(f"'{n.partition(':')[0]}'" for n in references.values()))
        can_override = len(references) == 1 and not re.search(r"\.\d", key)
        alternative = f"--set {key}={name} or " if can_override else ""
        raise InputError(
            f"{source} names the module {modules}, and importing it would run its code. If "
            f"you trust it, add {alternative}--trust (trust=True in Python)."
        )
