"""Constructing a recipe's environment and learner. All validation precedes the run directory."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rlkit.batched import BatchedEnv
from rlkit.demos import Demonstrations
from rlkit.demos.source import DemoSource
from rlkit.errors import InputError
from rlkit.learner import Learner, LearnerOptions, get_learner_class
from rlkit.progress import log_message
from rlkit.rng import fork_global_rng, seed_global_rng
from rlkit.runner.loop.curriculum import Curriculum, check_stages
from rlkit.runner.recipe.loading import validate_recipe
from rlkit.runner.recipe.schema import Recipe
from rlkit.runner.recording import record_demos
from rlkit.runs.directory import read_policy
from rlkit.runs.fingerprint import compute_fingerprint, find_module_files
from rlkit.runs.inputs.manifest import MODIFIED
from rlkit.runs.inputs.observer import InputObserver
from rlkit.runs.inputs.stored import StoredInputs
from rlkit.runs.object_fingerprint import (
    CallbackAttributes,
    capture_callback_attributes,
    serialize_callback_attributes,
)
from rlkit.runs.provenance import describe_provenance
from rlkit.seeds import derive_seed
from rlkit.settings import apply_overrides, collect_strings
from rlkit.spaces import Spaces


class TrainingSetup(NamedTuple):
    # The recipe to store, with no field that depends on the machine left unresolved.
    recipe: Recipe
    device_reason: str
    env: BatchedEnv
    # By the name of the recipe section that uses them.
    demos: dict[str, Demonstrations]
    learner: Learner
    curriculum: Curriculum
    # The callbacks that were passed in Python, which a recipe cannot store.
    callback_names: list[str]
    callback_attributes: CallbackAttributes
    observer: InputObserver
    module_files: list[Path]

    def build_record(self) -> dict[str, object]:
        """Return the provenance fields of run.json."""
        record = describe_provenance()
        record["fingerprint"] = compute_fingerprint(self.recipe.to_dict(), as_loaded=True)
        record["settled"] = ["precision", *self.learner.resolved_settings]
        if self.callback_names:
            record["callbacks"] = self.callback_names
        if self.recipe.device == "cuda":
            import torch

            record["gpu"] = torch.cuda.get_device_name()
        for name, demos in self.demos.items():
            digest = hashlib.sha256()
            for episode in demos.episodes:
                digest.update(episode.observations.tobytes() + episode.actions.tobytes())
            key = "demonstrations" if name == "gail" else f"{name}_demonstrations"
            record[key] = {"source": demos.provenance.source, "sha256": digest.hexdigest()}
        return record

    def save_inputs(self, stored: StoredInputs, has_trained: bool = True) -> None:
        """Save the manifest. Before training, a named file with no observed read may be a log."""
        manifest, reads = (
            self.observer.build_manifest(self.module_files),
            self.observer.reads.copy(),
        )
        deferred = {path for path, read in reads.items() if not (has_trained or read.is_confirmed)}
        manifest = {name: entry for name, entry in manifest.items() if entry.path not in deferred}
        callbacks = serialize_callback_attributes(self.callback_attributes, self.observer.is_output)
        stored.save(manifest, callbacks, reads.keys() - deferred)

    @contextmanager
    def track_inputs(self, stored: StoredInputs) -> Iterator[None]:
        """Save the observed inputs before each checkpoint, and on exit."""
        stored.run.before_checkpoint = partial(self.save_inputs, stored)
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.save_inputs(stored)
            raise
        self.save_inputs(stored)
        for path, read in list(self.observer.reads.items()):
            if read.digest == MODIFIED and read.is_confirmed and path not in self.observer.outputs:
                log_message(f"{path} has changed during this run, which has read both versions.")


def to_callback_list(callbacks: object) -> Sequence[object]:
    return callbacks if isinstance(callbacks, Sequence) else [callbacks] * (callbacks is not None)


@contextmanager
def set_up_training(recipe: Recipe, callbacks: object = None) -> Iterator[TrainingSetup]:
    callbacks = to_callback_list(callbacks)
    with (
        fork_global_rng(0),
        capture_callback_attributes(callbacks) as attributes,
        InputObserver(collect_strings(recipe.to_dict())) as observer,
        closing(_make_supported_env(recipe)) as env,
    ):
        if recipe.training_env:
            with closing(recipe.make_env(1)) as eval_env:
                Spaces.from_env(env).check_compatible(
                    "training_env", Spaces.from_env(eval_env), "env"
                )
        check_stages(recipe, env)
        learner_class = get_learner_class(recipe.agent.algorithm)
        with learner_class.limit_threads(recipe.threads):
            device, precision, reason = learner_class.choose_hardware(
                env, recipe.agent, recipe.device, recipe.precision
            )
            recipe = recipe.model_copy(update={"device": device, "precision": precision})
            sources = recipe.get_demo_sources().items()
            demos = {name: _load_demos(recipe, env, source) for name, source in sources}
            learner = build_learner(recipe, env, demos)
            recipe = validate_recipe(apply_overrides(recipe.to_dict(), learner.resolved_settings))
            if recipe.callbacks or callbacks:
                seed_global_rng(derive_seed(recipe.seed, "callbacks"))
            recipe_callbacks = [each.bind("callbacks")() for each in recipe.callbacks or ()]
            learner.set_callbacks([*recipe_callbacks, *callbacks])
            names = [type(each).__name__ for each in callbacks]
            # A script that defines a callback is excluded, because it reads unrelated files.
            modules = {type(each).__module__ for each in callbacks} - {"__main__"}
            files = list(find_module_files(recipe.to_dict(), *modules).values())
            with closing(Curriculum(recipe, learner)) as curriculum:
                yield TrainingSetup(
                    recipe,
                    reason,
                    env,
                    demos,
                    learner,
                    curriculum,
                    names,
                    attributes,
                    observer,
                    files,
                )


def _make_supported_env(recipe: Recipe) -> BatchedEnv:
    config, algorithm = recipe.get_training_env_config(), recipe.agent.algorithm
    if config.is_tensor_env() and not get_learner_class(algorithm).supports_tensor_envs:
        raise InputError(
            f"agent.algorithm = '{algorithm}' cannot train on the tensor environment {config.id}, "
            "because it collects on the host. Use agent.algorithm = 'ppo', without use_sde."
        )
    return recipe.make_training_env()


def load_initial_policy(setup: TrainingSetup) -> None:
    """Load the recipe's `init_from` policy, if any, into a learner at step 0."""
    if source := setup.recipe.init_from:
        try:
            setup.learner.load_initial_policy(read_policy(Path(source)))
        except (ValueError, LookupError) as error:
            raise InputError(f"init_from = '{source}' does not fit: {error}") from None


def build_learner(recipe: Recipe, env: BatchedEnv, demos: Mapping[str, Demonstrations]) -> Learner:
    """Construct the learner. `demos` is keyed by the name of the recipe section."""
    device = "cpu" if recipe.device == "auto" else recipe.device
    episodes = {name: each.episodes for name, each in demos.items()}
    options = LearnerOptions(
        recipe.seed, device, recipe.precision, recipe.get_extra_sections(), episodes
    )
    return get_learner_class(recipe.agent.algorithm)(env, recipe.agent, options)


def _load_demos(recipe: Recipe, env: BatchedEnv, source: DemoSource) -> Demonstrations:
    """Load `source.demos`, or record demonstrations if it is None."""
    if source.demos is None:
        env_config = recipe.get_training_env_config().model_dump(mode="json", exclude_none=True)
        return record_demos(
            recipe.env.id,
            controller=source.controller,
            episodes=source.demo_episodes,
            overrides={"env": env_config},
            progress=False,
        )
    demos = Demonstrations.load(source.demos)
    demos.check_compatible(env, source.demos)
    return demos
