"""Jobs on a Ray cluster. No file system is shared: inputs and results travel as archives."""

import importlib
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlkit.errors import InputError, require_extra
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.fingerprint import find_module_files
from rlkit.runs.inputs.manifest import Manifest, get_mirror_path, redirect_inputs
from rlkit.runs.inputs.observer import InputObserver
from rlkit.runs.inputs.stored import make_model_redirects
from rlkit.settings import collect_strings
from rlkit.workers.archives import pack_archive, unpack_archive
from rlkit.workers.protocols import SINGLE_THREAD_ENVIRONMENT, Job, execute_job, serialize_job

# By default, Ray retries a wrong address for many minutes. It reads these variables on import.
os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
os.environ.setdefault("RAY_py_gcs_connect_timeout_s", "10")
with require_extra("ray", "--ray"):
    import ray

# The number of times that a job is restarted after the loss of its node.
_MAX_RETRIES = 3


class JobInputs(NamedTuple):
    manifest: Manifest
    # The absolute path of each recipe string that names a transferred file or directory.
    named_paths: dict[str, Path]
    # The directory to add to `sys.path`.
    working_directory: Path
    archives: dict[Path, bytes]


def get_task_options(needs_gpu: bool) -> dict[str, object]:
    """Return the keywords for `ray.remote`. `.options()` cannot set `max_calls`."""
    options: dict[str, object] = {"num_cpus": 1, "max_retries": _MAX_RETRIES}
    variables = dict(SINGLE_THREAD_ENVIRONMENT)
    if needs_gpu:
        # A process releases its GPU memory only when it exits.
        options |= {"num_gpus": 1, "max_calls": 1}
    else:
        # Ray leaves all GPUs visible to a task that reserves none.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return options | {"runtime_env": {"env_vars": variables}}


class RayCluster:
    def __init__(self, address: str, worker_count: int) -> None:
        self.worker_count = worker_count
        self._running: set[ray.ObjectRef[object]] = set()
        self._manifests: dict[str, Manifest] = {}
        self._discovery_lock = threading.Lock()
        # An existing connection is reused and left open.
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(f"--ray {address}: cannot connect to it. {error}") from None
        self._cpu_task, self._gpu_task = (
            ray.remote(**get_task_options(needs_gpu))(execute_on_node)  # type: ignore[call-overload]
            for needs_gpu in (False, True)
        )

    def execute(self, job: Job, expected_digests: Mapping[str, str]) -> str | None:
        config = job.get_config()
        devices = (text for key, text in collect_strings(config).items() if key.endswith("device"))
        needs_gpu = "cuda" in devices
        if needs_gpu and not ray.cluster_resources().get("GPU"):
            return "device = 'cuda': the Ray cluster has no GPU."
        with self._discovery_lock:
            if (cache_key := repr(collect_strings(config))) not in self._manifests:
                self._manifests[cache_key] = discover_inputs(config)
        result = (self._gpu_task if needs_gpu else self._cpu_task).remote(
            job.directory.name,
            serialize_job(job, expected_digests, is_local=False),
            pack_archive(job.directory) if job.directory.exists() else None,
            pack_inputs(config, self._manifests[cache_key]),
        )
        self._running.add(result)
        try:
            archive, reason = ray.get(result)
        except ray.exceptions.RayError as error:
            return f"The Ray task failed: {str(error).strip().splitlines()[-1]}"
        finally:
            self._running.discard(result)
        if archive:
            job.directory.parent.mkdir(parents=True, exist_ok=True)
            # Extract to a temporary directory, so that a partial result is never visible.
            with tempfile.TemporaryDirectory(prefix=".", dir=job.directory.parent) as temporary:
                extracted = unpack_archive(archive, Path(temporary))
                shutil.rmtree(job.directory, ignore_errors=True)
                extracted.rename(job.directory)
        return str(reason) if reason else None

    def interrupt(self, force: bool = False) -> None:
        for result in list(self._running):
            ray.cancel(result, force=True)

    def close(self) -> None:
        if self._owns_connection:
            ray.shutdown()


def discover_inputs(config: Mapping[str, object]) -> Manifest:
    """Construct and reset each environment of `config` locally, and return the files it reads."""
    sections = {key: config[key] for key in config.keys() & {"env", "training_env", "curriculum"}}
    with InputObserver(collect_strings(config)) as observer:
        # A job may have no environment, or one that only a node can construct. It reports errors.
        with suppress(Exception):
            recipe = load_recipe(sections)
            stages = map(recipe.get_training_env_config, range(1 + len(recipe.curriculum or ())))
            for env_config in {repr(each): each for each in (recipe.env, *stages)}.values():
                with closing(env_config.make(1)) as env:
                    env.reset(env.all_ids, [0])
        return observer.build_manifest(list(find_module_files(config).values()))


def pack_inputs(config: Mapping[str, object], manifest: Manifest) -> JobInputs:
    """Pack the named files, the models, and the user modules in the working directory."""
    strings, working_directory = collect_strings(config), Path.cwd().resolve()
    texts = (strings[entry.key] for entry in manifest.values() if entry.key)
    named_paths = {text: Path(text).expanduser().absolute() for text in texts}
    paths = {Path(entry.path) for entry in manifest.values() if entry.kind == "model"}
    for name, file in find_module_files(config).items():
        if file.is_relative_to(working_directory):
            top_level = working_directory / file.relative_to(working_directory).parts[0]
            if top_level.stem == name.partition(".")[0]:
                paths.add(top_level)
    archives = {p: pack_archive(p) for p in paths.union(named_paths.values()) if p.exists()}
    return JobInputs(manifest, named_paths, working_directory, archives)


@cache
def _get_mirror_directory() -> tempfile.TemporaryDirectory[str]:
    """Return one directory per process, because imported modules remember their location."""
    return tempfile.TemporaryDirectory(prefix="rlkit-inputs-")


def execute_on_node(
    name: str, payload: bytes, previous_result: bytes | None, inputs: JobInputs
) -> tuple[bytes | None, str | None]:
    """Return the job's directory as an archive, and the reason if the job failed."""
    mirror = Path(_get_mirror_directory().name).resolve()
    for path, archive in inputs.archives.items():
        shutil.rmtree(get_mirror_path(mirror, path), ignore_errors=True)
        unpack_archive(archive, get_mirror_path(mirror, path).parent)
    if (module_path := str(get_mirror_path(mirror, inputs.working_directory))) not in sys.path:
        sys.path.append(module_path)
    importlib.invalidate_caches()
    paths = {text: str(get_mirror_path(mirror, path)) for text, path in inputs.named_paths.items()}
    with (
        tempfile.TemporaryDirectory() as parent,
        redirect_inputs(make_model_redirects(inputs.manifest, mirror, {})),
    ):
        directory = Path(parent, name)
        if previous_result:
            unpack_archive(previous_result, Path(parent))
        reason = execute_job(payload, directory, paths)
        return pack_archive(directory) if directory.exists() else None, reason
