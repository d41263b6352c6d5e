"""Running jobs in parallel. A job that fails or kills its process does not stop the others."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlkit.errors import InputError
from rlkit.interrupts import defer_stop_signals
from rlkit.progress import show_progress
from rlkit.runs.inputs.manifest import MANIFEST_FILE, MODIFIED
from rlkit.runs.inputs.stored import read_manifest
from rlkit.runs.provenance import count_usable_cores
from rlkit.workers.local import LocalProcesses
from rlkit.workers.protocols import ERROR_FILE, Backend, Job

MAX_WORKERS = 1024


class Workers:
    """A pool of `count` workers. The default is one local process per core."""

    def __init__(self, count: int | None = None, ray: str | None = None) -> None:
        if count is not None and not 1 <= count <= MAX_WORKERS:
            raise InputError(f"workers = {count}: should be from 1 to {MAX_WORKERS:,}.")
        self._backend: Backend
        if ray:
            from rlkit.workers.cluster import RayCluster

            self._backend = RayCluster(ray, count or MAX_WORKERS)
            self.description = "a Ray cluster"
        else:
            self._backend = LocalProcesses(count or count_usable_cores())
            self.description = f"{self._backend.worker_count} local worker(s)"
        # The digest of each input of the finished jobs, by path. Later jobs must read the same.
        self.expected_digests: dict[str, str] = {}

    def run(self, jobs: Sequence[Job], title: str, progress: bool = True) -> dict[Path, str]:
        """Run the jobs that are not done, and return the reason for each failure, by directory."""
        pending = [job for job in jobs if not job.is_done()]
        done_count = len(jobs) - len(pending)
        unit = f"of {len(jobs):,} runs"
        with (
            show_progress(title, len(jobs), unit, progress, done_count) as advance,
            defer_stop_signals() as stop,
            ThreadPoolExecutor(self._backend.worker_count) as threads,
        ):
            futures = [threads.submit(self._execute, job) for job in pending]
            completions = threading.Semaphore(0)
            for future in futures:
                future.add_done_callback(lambda _: completions.release())
            try:
                while done_count < len(jobs):
                    done_count += completions.acquire(timeout=0.1)
                    if stop.is_set():
                        threads.shutdown(wait=False, cancel_futures=True)
                        self._backend.interrupt()
                    else:
                        advance(done_count, None, None)
            except KeyboardInterrupt:
                threads.shutdown(wait=False, cancel_futures=True)
                self._backend.interrupt(force=True)
                raise
        if stop.is_set():
            raise KeyboardInterrupt("Run the same command to resume.")
        reasons = zip(pending, (future.result() for future in futures), strict=True)
        return {job.directory: reason for job, reason in reasons if reason}

    def _execute(self, job: Job) -> str | None:
        """Run `job`, and fail it if its inputs conflict with those of a job that ran meanwhile."""
        if reason := self._backend.execute(job, self.expected_digests.copy()):
            return reason
        for path, _, digest, _ in read_manifest(job.directory / MANIFEST_FILE).values():
            if digest == MODIFIED or self.expected_digests.setdefault(path, digest) != digest:
                reason = f"InputError: The file {path} changed while the study ran."
                (job.directory / ERROR_FILE).write_text(reason, encoding="utf-8")
                return reason
        return None

    def close(self) -> None:
        self._backend.close()
