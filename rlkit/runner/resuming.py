"""`rlkit.resume`: continuing an interrupted or finished run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rlkit.errors import InputError
from rlkit.files.storage import ArrayArchive
from rlkit.interrupts import ProgressCallback
from rlkit.learner import can_resume_exactly
from rlkit.progress import log_message
from rlkit.runner.loop.checkpoints import load_latest_checkpoint
from rlkit.runner.loop.setup import (
    TrainingSetup,
    load_initial_policy,
    set_up_training,
    to_callback_list,
)
from rlkit.runner.loop.trainer import TrainingResult, train_to_end
from rlkit.runner.metrics import Evaluation
from rlkit.runner.policy_loading import RunPath
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.schema import Recipe
from rlkit.runner.recipe.trust import (
    Trust,
    check_trusted,
    find_code_references,
    find_untrusted_references,
)
from rlkit.runs.directory import RunDirectory
from rlkit.runs.episode_table import EPISODES_FILE, read_episodes
from rlkit.runs.fingerprint import ARM_INDEPENDENT_KEYS, describe_differences
from rlkit.runs.inputs.stored import StoredInputs, format_list
from rlkit.runs.object_fingerprint import (
    CallbackAttributes,
    capture_callback_attributes,
    serialize_callback_attributes,
)
from rlkit.settings import flattened

# Key prefixes whose change would invalidate the stored weights, or make the recipe untrue.
_IMMUTABLE_PREFIXES = (
    *("seed", "vectorized", "env.", "training_env.", "gail.demo", "gail.controller", "cloning."),
    *("agent.algorithm", "agent.num_envs", "init_from", "curriculum"),
)
# These affect bitwise reproducibility, but not which arm a run belongs to.
_HARDWARE_KEYS = "cpu", "blas", "gpu"


def resume(
    run: RunPath,
    *,
    steps: int | None = None,
    overrides: Mapping[str, object] | None = None,
    progress: bool = True,
    watcher: ProgressCallback | None = None,
    callbacks: object = None,
    trust: Trust = False,
) -> TrainingResult:
    """Continue a run from its last checkpoint, with the same result as an uninterrupted run.

    Args:
        run: The run directory.
        steps: A new total number of steps. By default, the recipe's.
        overrides: Recipe fields to override, by dotted key, as for `--set`.
        progress: Whether to write messages and a progress bar to standard error.
        watcher: As for `train`.
        callbacks: As for `train`. A run does not store the objects, so pass them again.
        trust: Whether to import the modules that the run's recipe names.
    """
    directory = RunDirectory.open(Path(run))
    overrides = {**(overrides or {}), **({} if steps is None else {"steps": steps})}
    with directory.acquire_lock(), (inputs := StoredInputs(directory)).activate() as stored:
        check_trusted(directory.path, stored, overrides, trust)
        # A module that `overrides` replaces must not be imported, even to resolve the defaults.
        if not find_untrusted_references(stored, overrides, trust):
            stored = load_recipe(stored).to_dict()
        recipe, old = load_recipe(stored, overrides), flattened(stored)
        changes = _find_changed_fields(old, recipe)
        _check_mutable(changes, old, recipe)
        path, checkpoint = load_latest_checkpoint(directory) or (None, None)
        saved_steps = int(checkpoint.description["steps"]) if checkpoint else 0
        metrics = directory.read_evaluation() or {}
        if checkpoint and saved_steps >= recipe.steps and changes:
            raise InputError(
                f"{run} has already taken {saved_steps:,} steps. Set --steps to a larger total."
            )
        if checkpoint:
            logged_steps = int(checkpoint.arrays.get("log.steps_in_table", 0))
            read_episodes(directory.path / EPISODES_FILE, logged_steps, until=saved_steps)
        is_stopped = directory.has_ended_early_at(saved_steps) and steps is None and not changes
        is_finished = saved_steps >= recipe.steps or is_stopped
        if checkpoint and is_finished and metrics.pop("steps", None) == saved_steps:
            log_message(f"{run} is finished, at {saved_steps:,} steps.", progress)
            _log_stale_result(inputs, to_callback_list(callbacks))
            return TrainingResult(
                directory.path, saved_steps, 0.0, Evaluation.from_metrics(metrics)
            )

        with set_up_training(recipe, callbacks) as setup:
            if path and checkpoint:
                setup.learner.overridden_keys = list(flattened(overrides))
                _restore_learner(setup, path, checkpoint, progress)
                if path != directory.last_path:
                    path.replace(directory.last_path)
            else:
                log_message(f"{run} has no checkpoint yet, and starts at step 0.", progress)
                load_initial_policy(setup)
            if "steps" in changes:
                interval = f"from {old['steps']:,} to {recipe.steps:,} steps"
                log_message(f"The schedules are stretched {interval}.", progress)
            _record_resume(setup, inputs, old, checkpoint is None, is_stopped)
            with setup.track_inputs(inputs):
                return train_to_end(setup, directory, checkpoint, progress, watcher)


def resume_recipe(
    recipe: Recipe, run: Path, progress: bool, watcher: ProgressCallback | None, callbacks: object
) -> TrainingResult:
    """Resume `run` if it has the same recipe, apart from machine-dependent fields."""
    directory = RunDirectory.open(run)
    requested, stored = flattened(recipe.to_dict()), flattened(directory.read_recipe())
    resolved_keys = directory.read_record().get("settled", ())
    auto_keys = (key for key in resolved_keys if requested.get(key) == "auto")
    ignored = {*ARM_INDEPENDENT_KEYS, *auto_keys} - {"seed"}
    old, new = ({k: v for k, v in each.items() if k not in ignored} for each in (stored, requested))
    if differences := describe_differences(old, new):
        raise InputError(
            f"{run} contains a run of another recipe: {format_list(differences)}. Set --out to a "
            "new directory, or modify that run with `rlkit resume --set`."
        )
    references = list(find_code_references(recipe.to_dict()).values())
    return resume(run, progress=progress, watcher=watcher, callbacks=callbacks, trust=references)


def _find_changed_fields(old: Mapping[str, object], recipe: Recipe) -> dict[str, object]:
    """Return the values of `recipe` that differ from the flat config `old`, by dotted key."""
    new = flattened(recipe.to_dict())
    return {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}


def _check_mutable(
    changes: Mapping[str, object], old: Mapping[str, object], recipe: Recipe
) -> None:
    prefixes = (*_IMMUTABLE_PREFIXES, *(f"agent.{key}" for key in recipe.agent.policy_keys))
    for key, value in changes.items():
        # Runs of formats 1 and 2 have no copy of their map, so its path may be updated.
        old_path, new_path = Path(str(old.get(key))), Path(str(value))
        is_moved = old_path.is_absolute() and not old_path.exists()
        if key.startswith(prefixes) and not (is_moved and new_path.exists()):
            raise InputError(
                f"'{key}' cannot change in mid-run, from {old.get(key)!r} to {value!r}. Start a "
                "new run from this run's policy with --set init_from=RUN."
            )


def _restore_learner(
    setup: TrainingSetup, path: Path, checkpoint: ArrayArchive, progress: bool
) -> None:
    try:
        setup.curriculum.enter(int(checkpoint.arrays.get("log.stage", 0)))
        result = setup.learner.restore(checkpoint)
    except (ValueError, LookupError) as error:
        raise InputError(f"{path} does not fit the recipe: {error}.") from None
    log_message(f"Resuming from {path}, at step {setup.learner.steps:,}.", progress)
    if setup.learner.resume_warning:
        log_message(setup.learner.resume_warning)
    if not can_resume_exactly(checkpoint):
        log_message(
            "The checkpoint contains the policy alone. Episodes restart, and the optimizer and all "
            "other training state are reinitialized."
        )
    elif result.unrestored:
        log_message(
            f"This resume is not exact. Not restored: {'; '.join(result.unrestored)}. "
            f"{'' if result.episodes_restored else 'The episodes in progress restart. '}"
            "To save other state, define state_dict() and load_state_dict(state) on its class."
        )
    elif "episodes.observations" in checkpoint.arrays:
        name = setup.env.name
        log_message(
            f"{name}'s episodes in progress were restored, so none has to restart.", progress
        )


def _describe_callback_changes(
    inputs: StoredInputs, names: list[str], attributes: CallbackAttributes
) -> list[str]:
    record = inputs.run.read_record()
    old_names = record.get("callbacks", [])
    for entry in record.get("resumed", []):
        old_names = entry.get("callbacks", old_names)
    if old_names != names:
        return [f"the callbacks were [{', '.join(old_names)}] and are [{', '.join(names)}]"]
    values = serialize_callback_attributes(attributes)
    keys = (key for key, value in inputs.callbacks.items() if values.get(key) != value)
    return [f"the callback {key.partition('.')[2]} has changed" for key in keys]


def _log_stale_result(inputs: StoredInputs, callbacks: Sequence[object]) -> None:
    edits = inputs.describe_changes(include_copied=True)
    if names := [type(each).__name__ for each in callbacks]:
        with capture_callback_attributes(callbacks) as attributes:
            edits += _describe_callback_changes(inputs, names, attributes)
    if edits:
        log_message(
            f"Since {inputs.run.path} was trained, {format_list(edits)}. Its stored result does "
            "not reflect that. To train with the change, use a new --out directory."
        )


def _record_resume(
    setup: TrainingSetup,
    inputs: StoredInputs,
    old: Mapping[str, object],
    is_restart: bool,
    is_stopped: bool,
) -> None:
    """Log every difference from the previous training session, and append it to run.json."""
    record, current = inputs.run.read_record(), setup.build_record()
    changes = _find_changed_fields(old, setup.recipe)
    edits = inputs.describe_changes()
    edits += _describe_callback_changes(inputs, setup.callback_names, setup.callback_attributes)
    previous = dict(record)
    for session in record.get("resumed", []):
        previous |= session.get("differences", {})
    hardware = {
        k: current[k] for k in _HARDWARE_KEYS if k in current and previous.get(k) != current[k]
    }
    settings = {key: changes[key] for key in changes.keys() & {"threads", "device", "precision"}}
    differences = describe_differences({key: previous.get(key) for key in hardware}, hardware)
    differences += describe_differences({key: old[key] for key in settings}, settings)
    for difference in edits + differences:
        log_message(
            f"Since this run was last trained, {difference}: results may not repeat bit for bit."
        )
    inputs.log_copies()
    entry = {
        **{"steps": setup.learner.steps, "at": current["created"], "commit": current["commit"]},
        **{"changes": changes, "before": {key: old.get(key) for key in changes}, "edits": edits},
        **{"differences": hardware, "fingerprint": current["fingerprint"]},
        "callbacks": setup.callback_names,
    }
    record["resumed"] = [*record.get("resumed", []), entry]
    if not is_stopped:
        record.pop("ended_early", None)
    setup.save_inputs(inputs, has_trained=False)
    recipe = inputs.restore_paths(setup.recipe.to_dict())
    inputs.run.write_recipe(recipe, record | current if is_restart else record)
