"""`rlkit.train`: training a recipe into a new run directory."""

from collections.abc import Callable, Mapping
from os import PathLike, fspath
from pathlib import Path

from rlkit.errors import InputError
from rlkit.files.atomic import (
    check_directory_empty,
    create_unique_directory,
    recover_partial_directory,
)
from rlkit.importing import replace_objects_with_names
from rlkit.interrupts import ProgressCallback
from rlkit.runner.loop.setup import load_initial_policy, set_up_training
from rlkit.runner.loop.trainer import TrainingResult, train_to_end
from rlkit.runner.recipe.loading import RecipeSource, open_recipe
from rlkit.runner.recipe.trust import Trust
from rlkit.runner.resuming import resume_recipe
from rlkit.runs.directory import RunDirectory
from rlkit.runs.inputs.stored import StoredInputs


def train(
    recipe: RecipeSource | Callable[..., object],
    *,
    seed: int | None = None,
    steps: int | None = None,
    out: str | PathLike[str] | None = None,
    device: str | None = None,
    threads: int | None = None,
    overrides: Mapping[str, object] | None = None,
    progress: bool = True,
    watcher: ProgressCallback | None = None,
    callbacks: object = None,
    resume: bool = False,
    trust: Trust = False,
) -> TrainingResult:
    """Train one agent into a new run directory, then evaluate it and plot an episode.

    Args:
        recipe: A name from `rlkit list`, a TOML file, or a dict of the same shape. For any
            value of `env.id` instead, a built-in recipe is chosen from the task's spaces.
        seed: The seed of all random number generators in the run.
        steps: The number of training steps. It is rounded up to a multiple of the update size.
        out: The run directory, which must be new or empty. By default, a new one in `runs/`.
        device: "auto", "cpu" or "cuda".
        threads: The number of threads for the network and the physics. 0 means one per core.
        overrides: Recipe fields to override, by dotted key, as for `--set`.
        progress: Whether to write messages and a progress bar to standard error.
        watcher: Called with the step count at each log step. If it returns True, a checkpoint is
            saved and `Paused` is raised.
        callbacks: An SB3 callback, or a list of them. If one returns False, training stops, and
            the run is saved and evaluated.
        resume: Whether to resume the run in `out`, if it has one with this recipe.
        trust: Whether to import the modules named by a recipe file that is in a run directory.
    """
    flags = {"seed": seed, "steps": steps, "device": device, "threads": threads}
    overrides = {**(overrides or {}), **{k: v for k, v in flags.items() if v is not None}}
    if callable(recipe):
        recipe = str(replace_objects_with_names(recipe))
    with open_recipe(recipe, overrides, trust) as loaded:
        if resume and out is None:
            raise InputError("--resume requires --out, the directory of the run to resume.")
        if out is not None:
            recover_partial_directory(Path(out))
            if resume and RunDirectory(Path(out)).record_path.is_file():
                return resume_recipe(loaded, Path(out), progress, watcher, callbacks)
            check_directory_empty(Path(out))
        with set_up_training(loaded, callbacks) as setup:
            load_initial_policy(setup)
            name = (
                "run" if isinstance(recipe, Mapping) else Path(fspath(recipe).split(":")[-1]).stem
            )
            path = create_unique_directory(f"{name}-seed{loaded.seed}") if out is None else out
            with RunDirectory.create(
                Path(path), setup.recipe.to_dict(), setup.build_record()
            ) as new:
                setup.save_inputs(StoredInputs(new), has_trained=False)
            run = RunDirectory(Path(path))
            with run.acquire_lock(), setup.track_inputs(StoredInputs(run)):
                return train_to_end(setup, run, None, progress, watcher)
