"""Valid values of SB3's keywords. SB3 checks few of them, and would train on invalid ones."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from rlkit.agents.settings import Widths, make_net_arch_validator
from rlkit.settings import Settings

_MAX_BATCH_SIZE, _MAX_N_STEPS = 2**20, 1000


class NetArch(Settings):
    """Separate layer widths for the actor (`pi`) and the value (`vf`) or Q (`qf`) networks."""

    pi: Widths
    vf: Widths | None = None
    qf: Widths | None = None


NetArchValue = Annotated[Widths | NetArch, make_net_arch_validator(NetArch)]

# These also apply inside `policy_kwargs` and `replay_buffer_kwargs`.
_CONSTRAINTS: dict[str, Any] = {
    name: constraint
    for names, constraint in (
        (
            "learning_rate max_grad_norm clip_range clip_range_vf target_kl rms_prop_eps "
            "exploration_fraction batch_norm_eps",
            Annotated[float, Field(gt=0)],
        ),
        (
            "vf_coef ent_coef target_policy_noise target_noise_clip cg_damping clip_mean",
            Annotated[float, Field(ge=0)],
        ),
        (
            "gamma gae_lambda exploration_initial_eps exploration_final_eps batch_norm_momentum",
            Annotated[float, Field(ge=0, le=1)],
        ),
        (
            "buffer_size n_steps n_epochs policy_delay target_update_interval train_freq "
            "cg_max_steps line_search_max_iter n_critic_updates sub_sampling_factor",
            Annotated[int, Field(ge=1)],
        ),
        (
            "learning_starts top_quantiles_to_drop_per_net n_sampled_goal renorm_warmup_steps",
            Annotated[int, Field(ge=0)],
        ),
        ("gradient_steps sde_sample_freq", Annotated[int, Field(ge=-1)]),
        ("n_quantiles lstm_hidden_size", Annotated[int, Field(ge=1, le=4096)]),
        ("n_critics n_lstm_layers", Annotated[int, Field(ge=1, le=100)]),
        ("batch_size", Annotated[int, Field(ge=1, le=_MAX_BATCH_SIZE)]),
        ("tau", Annotated[float, Field(gt=0, le=1)]),
        ("line_search_shrinking_factor", Annotated[float, Field(gt=0, lt=1)]),
        ("target_entropy log_std_init", pydantic.FiniteFloat),
        ("goal_selection_strategy", Literal["future", "final", "episode"]),
        ("net_arch", NetArchValue),
        (
            "share_features_extractor normalize_images ortho_init squash_output full_std use_expln "
            "batch_norm shared_lstm enable_critic_lstm copy_info_dict handle_timeout_termination",
            pydantic.StrictBool,
        ),
    )
    for name in names.split()
}


@cache
def _get_validator(name: str) -> pydantic.TypeAdapter[object]:
    return pydantic.TypeAdapter(_CONSTRAINTS[name], config={"allow_inf_nan": False})


def check_keyword(name: str, value: object) -> None:
    """Raise `ValueError` if `value` is invalid for the constructor keyword `name`."""
    if name.endswith("_kwargs") and isinstance(value, Mapping):
        is_checked = name in ("policy_kwargs", "replay_buffer_kwargs")
        for key, item in value.items() if is_checked else ():
            try:
                check_keyword(key, item)
            except ValueError as error:
                raise ValueError(f"{key} = {item!r}: {error}") from None
        return
    match name, value:
        case "train_freq", (frequency, unit):
            if unit not in ("step", "episode"):
                raise ValueError("the unit should be 'step' or 'episode'")
            value = frequency
        case "gradient_steps", 0:
            raise ValueError("should be at least 1, or -1 for one per collected transition")
        case ("ent_coef" | "target_entropy", "auto") | (_, None):
            return
        case "ent_coef", str(text) if text.startswith("auto_"):
            name, value = "learning_rate", text.removeprefix("auto_")
        case "goal_selection_strategy", str(text):
            value = text.lower()
        case _, str(text) if ":" in text:
            return
    if name in _CONSTRAINTS:
        try:
            _get_validator(name).validate_python(value)
        except pydantic.ValidationError as error:
            message = error.errors()[0]["msg"]
            raise ValueError(message[0].lower() + message[1:]) from None


def check_keyword_combination(get: Callable[[str], Any], is_off_policy: bool) -> None:
    """Raise `ValueError` for conflicting values. `get` returns a key's value, or None."""
    num_envs = get("num_envs")
    n_steps = get("n_steps") or 1
    policy_kwargs = get("policy_kwargs") or {}
    train_freq, dropped_count = get("train_freq"), get("top_quantiles_to_drop_per_net") or 0
    quantile_count = policy_kwargs.get("n_quantiles", 25)
    if isinstance(train_freq, tuple) and train_freq[1] == "episode" and num_envs > 1:
        raise ValueError(f"train_freq = {list(train_freq)} requires num_envs = 1, not {num_envs}")
    if get("schedule") == "linear" and not isinstance(get("learning_rate"), int | float):
        raise ValueError(
            f"schedule = 'linear' requires a number, not learning_rate = {get('learning_rate')!r}"
        )
    if dropped_count >= quantile_count:
        raise ValueError(
            f"top_quantiles_to_drop_per_net = {dropped_count} drops every quantile; expected less "
            f"than policy_kwargs.n_quantiles = {quantile_count}"
        )
    if is_off_policy and n_steps > (1 if get("replay_buffer_class") else _MAX_N_STEPS):
        raise ValueError(
            f"n_steps = {n_steps} is out of range; expected at most {_MAX_N_STEPS}, or 1 with "
            "replay_buffer_class, where SB3 ignores it"
        )
    if get("optimize_memory_usage") and (get("buffer_size") or math.inf) < 2 * num_envs:
        raise ValueError(f"optimize_memory_usage requires buffer_size >= {2 * num_envs}")
    if not is_off_policy and get("normalize_advantage") and n_steps * num_envs == 1:
        raise ValueError("normalize_advantage requires n_steps * num_envs >= 2")
    if get("algorithm") in ("crossq", "sb3_contrib:CrossQ") and get("batch_size") == 1:
        raise ValueError("batch_size = 1 has no variance to normalize by; expected at least 2")
    if (factor := get("sub_sampling_factor")) and factor >= n_steps * num_envs:
        raise ValueError(
            f"sub_sampling_factor = {factor} leaves one sample; expected less than "
            f"n_steps * num_envs = {n_steps * num_envs}"
        )
    unused_key = "vf" if is_off_policy else "qf"
    for net_arch in get("net_arch"), policy_kwargs.get("net_arch"):
        if isinstance(net_arch, NetArch | Mapping) and get("exploration_fraction"):
            raise ValueError("net_arch should be a list, since this algorithm has no actor")
        if isinstance(net_arch, NetArch | Mapping) and dict(net_arch).get(unused_key) is not None:
            expected_key = "qf" if is_off_policy else "vf"
            raise ValueError(
                f"net_arch.{unused_key} is not used by this algorithm; expected {expected_key}"
            )
