"""Load a run's policy or a controller, together with the environment that it acts in."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import wraps
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np

from rlkit.batched import BatchedEnv
from rlkit.episodes import Actor, Controller
from rlkit.errors import InputError, format_suggestion
from rlkit.files.storage import ArrayArchive
from rlkit.importing import (
    convert_to_input_error,
    import_object,
    is_raised_by_user_code,
    replace_objects_with_names,
)
from rlkit.learner import Learner, get_learner_class
from rlkit.policy import Policy
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.schema import EnvConfig, Recipe
from rlkit.runner.recipe.trust import (
    Trust,
    check_trusted,
    find_code_references,
    find_untrusted_references,
)
from rlkit.runs.directory import RunDirectory, read_policy
from rlkit.runs.inputs.stored import StoredInputs
from rlkit.seeds import derive_seed
from rlkit.settings import apply_overrides, flattened
from rlkit.spaces import Spaces

RunPath = str | PathLike[str]
# The recipe keys that a rollout needs. Modules that other keys name do not require trust.
_ROLLOUT_KEYS = "env", "threads"
_SCHEDULE_KEYS = "learning_rate", "clip_range", "clip_range_vf"
_MISSING_ACTOR_MESSAGE = "Expected either a run directory, or both --controller and --env."


class RolloutContext(NamedTuple):
    env: BatchedEnv
    actor: Actor | Controller
    env_config: EnvConfig
    # A description of the actor, for the provenance of demonstrations.
    source: str


class ActorSpec(NamedTuple):
    """The requested actor and environment. `controller` or `policy` replaces the run's policy."""

    run: RunPath | None = None
    best: bool = False
    controller: str | type | None = None
    policy: Actor | None = None
    env: str | Callable[..., object] | None = None
    trust: Trust = False

    def validate(self) -> "ActorSpec":
        """Require an explicit actor. Only recording defaults to the task's demonstrator."""
        if self.run is None and self.controller is None and self.policy is None:
            raise InputError(_MISSING_ACTOR_MESSAGE)
        return self


def load(
    run: RunPath,
    *,
    best: bool = False,
    seed: int = 0,
    trust: Trust = False,
    overrides: Mapping[str, object] | None = None,
) -> Policy:
    """Load a run's policy, which has SB3's `predict`.

    Args:
        run: A run directory, a checkpoint file, or a zip that a callback saved during a run.
        best: Whether to load the run's best policy instead of its last.
        seed: The seed for sampling actions when `deterministic` is false.
        trust: Whether to import the modules that the policy needs, such as its extractor's.
        overrides: The keys that name those modules, with their values. Only these are trusted.
    """
    for key in flattened(overrides or {}).keys() - _find_code_keys(overrides or {}):
        raise InputError(f"The override '{key}' cannot change a trained policy. Remove it.")
    return _load_policy(Path(run), best, seed, trust, overrides or {})[0]


def _load_policy(
    path: Path, best: bool, seed: int, trust: Trust, overrides: Mapping[str, object]
) -> tuple[Policy, type[Learner]]:
    arrays, description = (
        read_policy(path) if path.is_file() else RunDirectory.open(path).load_policy(best)
    )
    try:
        # Inference uses no custom loss and no schedule function, so those require no trust.
        agent = {
            key: value
            for key, value in description["agent"].items()
            if key != "losses" and not (key in _SCHEDULE_KEYS and isinstance(value, str))
        }
        agent_overrides = {
            k: v
            for k, v in flattened(replace_objects_with_names(overrides)).items()
            if k.startswith("agent.")
        }
        check_trusted(path, {"agent": agent}, agent_overrides, trust)
        description |= apply_overrides({"agent": agent}, agent_overrides)
        learner_class = get_learner_class(description["agent"]["algorithm"])
        return learner_class.load_policy(ArrayArchive(arrays, description), seed), learner_class
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        if is_raised_by_user_code(error):
            raise
        cause = (
            "is corrupt"
            if not find_code_references(description)
            else "does not fit the code that it names"
        )
        raise InputError(f"The checkpoint in {path} {cause}: {error}") from None


def _find_code_keys(overrides: Mapping[str, object]) -> set[str]:
    flat = flattened(overrides).items()
    return {
        key for key, value in flat if key.endswith("env.id") or find_code_references({key: value})
    }


@contextmanager
def open_actor(
    spec: ActorSpec, overrides: Mapping[str, object], episodes: int, seed: int
) -> Iterator[RolloutContext]:
    """Yield the environment and its actor. The default actor is the task's demonstrator."""
    run, best, controller, policy, env_name, trust = spec
    if (run is None) == (env_name is None) or (controller is not None and policy is not None):
        raise InputError(_MISSING_ACTOR_MESSAGE)
    if isinstance(env_name, gym.Env) or hasattr(env_name, "num_envs"):
        raise InputError(
            "env should be an id, a class, or a function that makes the environment, since "
            "evaluation constructs several instances. Pass its settings as overrides."
        )
    uses_run_policy = run is not None and controller is None and policy is None
    if best and not uses_run_policy:
        raise InputError(
            "--best selects a run's policy; expected a run directory and no controller or policy."
        )
    with ExitStack() as stack:
        if run is None:
            recipe = load_evaluation_recipe({"env": {"id": env_name}}, overrides)
        else:
            directory = RunDirectory.open(Path(run))
            inputs = StoredInputs(directory, overrides)
            saved_recipe = stack.enter_context(inputs.activate())
            recipe = _load_run_recipe(directory, saved_recipe, overrides, trust)
            if uses_run_policy:
                policy, learner_class = _load_policy(directory.path, best, seed, trust, overrides)
                stack.enter_context(learner_class.limit_threads(recipe.threads))
            inputs.log_changes()
        env = stack.enter_context(closing(recipe.make_env(episodes)))
        if policy is None:
            name = replace_objects_with_names(controller) or env.demonstrator
            yield RolloutContext(
                env,
                _build_controller(env, name, recipe.env.id, seed),
                recipe.env,
                f"scripted controller '{name}'",
            )
        else:
            name = Path(str(run)).resolve().name if uses_run_policy else type(policy).__name__
            _check_policy(policy, str(run) if uses_run_policy else name, env, recipe.env.id)
            yield RolloutContext(
                env, _attach_normalizer(policy), recipe.env, f"trained policy '{name}'"
            )


def _load_run_recipe(
    run: RunDirectory,
    saved_recipe: Mapping[str, object],
    overrides: Mapping[str, object],
    trust: Trust,
) -> Recipe:
    config = {key: saved_recipe[key] for key in _ROLLOUT_KEYS if key in saved_recipe}
    check_trusted(run.path, config, overrides, trust)
    if not find_untrusted_references(config, overrides, trust):
        # Resolve derived settings, such as observation scales, before applying the overrides.
        config = load_recipe(config).to_dict()
    return load_evaluation_recipe(config, overrides)


def load_evaluation_recipe(config: Mapping[str, object], overrides: Mapping[str, object]) -> Recipe:
    """Load `config` with `overrides`, and reject those that only affect training."""
    flat = flattened(overrides)
    accepted = {k: v for k, v in flat.items() if k.partition(".")[0] in _ROLLOUT_KEYS}
    recipe = load_recipe(config, accepted)
    for key in flat.keys() - accepted.keys() - _find_code_keys(flat):
        if not key.startswith("agent."):
            # This raises a more specific error if the key is misspelled.
            load_recipe(recipe.to_dict(), {key: flat[key]})
        raise InputError(f"'{key}' only affects training; expected an env.* key or threads.")
    return recipe


def _attach_normalizer(policy: Actor) -> Actor:
    """Apply an SB3 model's `VecNormalize` statistics, which its `predict` does not do."""
    normalizer = getattr(policy, "get_vec_normalize_env", lambda: None)()
    if normalizer is None:
        return policy

    @wraps(policy.predict)
    def predict(observation: object, **kwargs: Any) -> object:
        return policy.predict(normalizer.normalize_obs(observation), **kwargs)

    return cast(Actor, SimpleNamespace(predict=predict))


def _check_policy(policy: object, name: str, env: BatchedEnv, env_id: str) -> None:
    if isinstance(policy, Policy):
        policy.spaces.check_compatible(name, Spaces.from_env(env), env_id)
    elif isinstance(policy, type) or not callable(getattr(policy, "predict", None)):
        raise InputError(f"policy should be an object with SB3's predict, but is {policy!r}.")
    elif isinstance(action_space := getattr(policy, "action_space", None), gym.Space):
        Spaces(env.observation_space, action_space).check_compatible(
            name, Spaces(env.observation_space, env.action_space), env_id
        )


def _build_controller(env: BatchedEnv, name: object, env_id: str, seed: int) -> Actor | Controller:
    generator = np.random.default_rng(derive_seed(seed, "controller"))
    if name is None:
        raise InputError(
            f"{env_id} has no scripted demonstrator. Record a trained run with "
            "`rlkit demos record --run RUN --out FILE`, and set gail.demos to that file."
        )
    if not isinstance(name, str):
        raise InputError(
            f"controller should be a name or a class, but is {name!r}. Pass an instance as policy=."
        )
    if name in env.controllers:
        return env.evaluator.build_controller(lambda task: env.controllers[name](task, generator))
    if ":" not in name:
        raise InputError(
            f"{env_id} has no controller '{name}'. {format_suggestion(name, env.controllers)}"
        )
    factory = import_object(name, "controller")

    def build_actor(task: BatchedEnv) -> Actor | Controller:
        """Call `factory` with as many of `(task, generator)` as it requires."""
        parameters = inspect.signature(factory).parameters.values()
        required_count = sum(
            p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters
        )
        with convert_to_input_error(f"controller = '{name}'"):
            actor: Actor | Controller = factory(*(task, generator)[:required_count])
        if not (hasattr(actor, "act") or hasattr(actor, "predict")):
            raise InputError(f"controller = '{name}': it should have SB3's predict, or act(ids).")
        return actor

    # `act` reads the unwrapped task, whereas `predict` receives a policy's observations.
    return (
        env.evaluator.build_controller(build_actor) if hasattr(factory, "act") else build_actor(env)
    )
