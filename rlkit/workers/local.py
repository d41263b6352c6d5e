"""Jobs in processes on this machine."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from rlkit.interrupts import STOP_SIGNAL
from rlkit.workers.garbage_collection import collect_and_freeze, reduce_gc_frequency
from rlkit.workers.protocols import SINGLE_THREAD_ENVIRONMENT, Job, execute_job, serialize_job

_SPAWN_LOCK = threading.Lock()


class LocalProcesses:
    """One single-process executor per worker, because a process exit breaks its entire executor."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        self._busy_pids: set[int] = set()

    def execute(self, job: Job, expected_digests: Mapping[str, str]) -> str | None:
        payload = serialize_job(job, expected_digests, is_local=True)
        with self._acquire_worker() as worker:
            try:
                pid = worker.submit(os.getpid).result()
                self._busy_pids.add(pid)
                try:
                    return worker.submit(execute_job, payload, job.directory, {}).result()
                finally:
                    self._busy_pids.discard(pid)
            except BrokenProcessPool:
                return "The worker process died, possibly because it ran out of memory."

    @contextmanager
    def _acquire_worker(self) -> Iterator[ProcessPoolExecutor]:
        try:
            worker = self._idle.get_nowait()
        except Empty:
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)
            # NumPy sizes its thread pool on import, before the initializer runs.
            with _set_single_thread_environment():
                worker.submit(int)
        yield worker
        with suppress(BrokenProcessPool):
            worker.submit(collect_and_freeze).result()
            self._idle.put(worker)

    def interrupt(self, force: bool = False) -> None:
        for pid in list(self._busy_pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if force else STOP_SIGNAL)

    def close(self) -> None:
        idle = [self._idle.get() for _ in range(self._idle.qsize())]
        with ThreadPoolExecutor(self.worker_count) as threads:
            threads.map(ProcessPoolExecutor.shutdown, idle)


@contextmanager
def _set_single_thread_environment() -> Iterator[None]:
    with _SPAWN_LOCK:
        previous = {
            name: os.environ[name] for name in SINGLE_THREAD_ENVIRONMENT if name in os.environ
        }
        os.environ.update(SINGLE_THREAD_ENVIRONMENT)
        try:
            yield
        finally:
            for name in SINGLE_THREAD_ENVIRONMENT:
                del os.environ[name]
            os.environ.update(previous)


def _start_worker() -> None:
    # Standard output is reserved for the parent's result, and the parent forwards SIGINT.
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reduce_gc_frequency()

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
