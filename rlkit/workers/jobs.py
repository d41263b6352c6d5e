"""The jobs that studies and searches submit to workers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlkit.errors import InputError
from rlkit.files.atomic import make_directory, recover_partial_directory
from rlkit.files.storage import read_json, write_json
from rlkit.interrupts import Paused
from rlkit.runner.evaluate import evaluate
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.trust import find_code_references
from rlkit.runner.resuming import resume
from rlkit.runner.training import train
from rlkit.runs.directory import RunDirectory
from rlkit.runs.fingerprint import Fingerprint, compute_fingerprint, find_module_files
from rlkit.runs.inputs.manifest import MANIFEST_FILE, find_changed_inputs
from rlkit.runs.inputs.observer import InputObserver
from rlkit.runs.inputs.stored import read_manifest, serialize_manifest
from rlkit.runs.results import get_scores_path
from rlkit.runs.sources import hash_content
from rlkit.settings import collect_strings, map_strings
from rlkit.workers.protocols import ERROR_FILE

# The keyword arguments of `rlkit.evaluate`, by the name under which the result is stored.
EvaluationRequests = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class TrainingJob:
    """Start or resume a run, train it to its end or to `pause_at` steps, and evaluate it.

    `fingerprint` is the code fingerprint that the study planned the run with.
    """

    directory: Path
    recipe: Mapping[str, object]
    fingerprint: Fingerprint
    scorings: EvaluationRequests = field(default_factory=dict)
    pause_at: int | None = None

    # For each evaluation, a digest of its keyword arguments and of the code that they reference.
    _request_digests: dict[str, str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for name, kwargs in self.scorings.items():
            self._request_digests[name] = hash_content(repr((kwargs, compute_fingerprint(kwargs))))
            # Once, here, so that an edit during the study does not invalidate finished jobs.
            path = get_scores_path(self.directory, name)
            if path.exists() and find_changed_inputs(read_manifest(path), collect_strings(kwargs)):
                path.unlink()

    def is_done(self) -> bool:
        is_trained = self.pause_at or RunDirectory(self.directory).evaluation_path.exists()
        has_failed = (self.directory / ERROR_FILE).exists()
        return bool(is_trained) and not has_failed and all(map(self._is_evaluated, self.scorings))

    def _is_evaluated(self, name: str) -> bool:
        path = get_scores_path(self.directory, name)
        return path.exists() and read_json(path).get("asked") == self._request_digests[name]

    def get_config(self) -> dict[str, object]:
        return {**self.recipe, "scorings": self.scorings}

    def run(self, directory: Path, remote_paths: Mapping[str, str]) -> None:
        run, recipe = RunDirectory(directory), _replace_paths(self.recipe, remote_paths)
        load_recipe(recipe)
        for key, digest in compute_fingerprint(recipe, as_loaded=True).items():
            # A notebook's definitions are sent with the job, so they cannot have changed.
            is_module_file = key.startswith("module.") and "__main__:" not in key
            if is_module_file and self.fingerprint.get(key, digest) != digest:
                raise InputError(f"The {key.replace('.', ' ', 1)} changed while the study ran.")
        # The study's recipe names these modules, so they are trusted.
        references = list(find_code_references(recipe).values())
        recover_partial_directory(directory)
        _replace_stored_paths(run, remote_paths)
        try:
            with suppress(Paused):
                if not run.record_path.exists():
                    train(recipe, out=directory, progress=False, watcher=self._should_pause)
                # It may have paused already, and been interrupted before its evaluation.
                elif not (run.last_path.exists() and self._should_pause(run.read_saved_steps())):
                    resume(directory, trust=references, progress=False, watcher=self._should_pause)
            for name, kwargs in _replace_paths(self.scorings, remote_paths).items():
                with InputObserver(collect_strings(kwargs)) as observer:
                    evaluation = evaluate(
                        directory, **{"trust": references, **kwargs}, progress=False
                    )
                    manifest = observer.build_manifest(list(find_module_files(kwargs).values()))
                scores = evaluation.metrics() | {"cases": evaluation.cases}
                scores["asked"] = self._request_digests[name]
                scores |= serialize_manifest(manifest) if manifest else {}
                make_directory(get_scores_path(directory, name).parent)
                write_json(get_scores_path(directory, name), scores)
        finally:
            _replace_stored_paths(run, {remote: local for local, remote in remote_paths.items()})

    def _should_pause(self, steps: int) -> bool:
        return self.pause_at is not None and steps >= self.pause_at


@dataclass(frozen=True)
class Computation:
    """A function call whose result is JSON, such as tabular Q-learning over many seeds."""

    directory: Path
    function: Callable[..., Mapping[str, object]]
    arguments: Mapping[str, object]

    @property
    def result_path(self) -> Path:
        return self.directory / "result.json"

    def is_done(self) -> bool:
        return self.result_path.exists() and not (self.directory / ERROR_FILE).exists()

    def get_config(self) -> Mapping[str, object]:
        return self.arguments

    def run(self, directory: Path, remote_paths: Mapping[str, str]) -> None:
        make_directory(directory)
        arguments = _replace_paths(self.arguments, remote_paths)
        with InputObserver(collect_strings(arguments)) as observer:
            result = self.function(**arguments)
            files = find_module_files(arguments, getattr(self.function, "__module__", ""))
            if manifest := observer.build_manifest(list(files.values())):
                write_json(directory / MANIFEST_FILE, serialize_manifest(manifest))
        write_json(directory / self.result_path.name, result)


def _replace_paths(config: Mapping[str, object], paths: Mapping[str, str]) -> dict[str, Any]:
    return dict(map_strings(config, lambda _, text: paths.get(text, text)) if paths else config)


def _replace_stored_paths(run: RunDirectory, paths: Mapping[str, str]) -> None:
    if paths and run.record_path.exists():
        run.write_recipe(_replace_paths(run.read_recipe(), paths))
