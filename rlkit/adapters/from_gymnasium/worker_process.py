"""Host an object in a spawned process, and call its methods over a socket.

A worker is a new interpreter, because a fork is unsafe once numba, Polars or OpenMP has started
threads. Unlike `multiprocessing`'s spawn, it does not import `__main__` again: cloudpickle sends a
script's or notebook's classes by value, so a script needs no `__main__` guard.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection, Pipe

import cloudpickle

from rlkit.interrupts import is_stop_requested
from rlkit.runs.inputs.observer import InputObserver, report_access, suspend_observation

# Seconds that a worker may take to close, and to reply once a stop signal has arrived.
_CLOSE_TIMEOUT, _STOP_TIMEOUT = 10.0, 5.0
_POLL_INTERVAL_MS = 200
_WORKER_SCRIPT = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve_requests; "
    "serve_requests(int(sys.argv[1]))"
)
_WORKER_COMMAND = sys.executable, "-P", "-c", _WORKER_SCRIPT
# The watchdog leads the worker's process group, and kills the group when its standard input closes.
# It is a separate process, so it works if the parent is killed while the worker holds the GIL.
_WATCHDOG_SCRIPT = "trap '' HUP INT TERM USR1; read line; kill -s KILL 0"


class WorkerProcess:
    """A worker's first request is a function that returns a context manager of the hosted object.

    Each further request is a function of that object. Every request has one reply.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._connection, child = Pipe()
        # The worker reports the files that it reads, so it is not an unobserved subprocess.
        with child, suspend_observation():
            watchdog = subprocess.Popen(
                _WATCHDOG_SCRIPT, shell=True, stdin=subprocess.PIPE, process_group=0
            )
            self._process = subprocess.Popen(
                [*_WORKER_COMMAND, str(child.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[child.fileno()],
                process_group=watchdog.pid,
            )
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._stop = weakref.finalize(
            self, _stop_worker, os.getpid(), self._connection, self._process, watchdog
        )

    def send_request(self, request: bytes) -> None:
        try:
            self._connection.send_bytes(request)
        except OSError:
            raise self._make_exit_error() from None

    def receive_reply(self) -> tuple[object, BaseException | None]:
        """Return the result and the exception of the last request. One of them is None."""
        deadline = None
        while not self._poller.poll(_POLL_INTERVAL_MS):
            # A forked child of a dead worker may keep the socket open.
            if self._process.poll() is not None:
                raise self._make_exit_error()
            if is_stop_requested():
                deadline = deadline or time.monotonic() + _STOP_TIMEOUT
                if time.monotonic() > deadline:
                    raise KeyboardInterrupt
        try:
            result, error, accesses = self._connection.recv()
        except (EOFError, OSError):
            raise self._make_exit_error() from None
        for access in accesses:
            report_access(access)
        return result, error

    def _make_exit_error(self) -> RuntimeError:
        return RuntimeError(f"A worker process of {self._name} has exited. Try threads = 1.")

    def kill(self) -> None:
        self._process.kill()
        self.close()

    def close(self) -> None:
        self._stop()


def _stop_worker(
    parent_pid: int,
    connection: Connection,
    process: subprocess.Popen[bytes],
    watchdog: subprocess.Popen[bytes],
) -> None:
    """Ask the worker to exit, and then kill every process that remains in its group."""
    if os.getpid() != parent_pid:
        return
    with watchdog, process:
        try:
            with suppress(OSError), connection:
                connection.send(None)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSE_TIMEOUT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(watchdog.pid, signal.SIGKILL)


def serve_requests(file_descriptor: int) -> None:
    """Run a worker until the parent sends None or closes the socket."""
    os.set_inheritable(file_descriptor, False)
    # A scheduler signals every process of a job, and the parent needs this one for its checkpoint.
    # Subprocesses inherit SIG_IGN but not a handler, so they can still be terminated.
    stop_signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
    for number in stop_signals:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(
        after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in stop_signals]
    )
    hosted = None
    with (
        Connection(file_descriptor) as connection,
        InputObserver({}) as observer,
        ExitStack() as stack,
        suppress(EOFError, ConnectionError),
    ):
        while True:
            message = connection.recv_bytes()
            try:
                request: Callable[..., AbstractContextManager[object]] | None
                if (request := pickle.loads(message)) is None:
                    return
                if hosted is None:
                    hosted, result = stack.enter_context(request()), None
                else:
                    result = request(hosted)
                reply = _serialize_reply((result, None, observer.pop_new_accesses()))
            except (Exception, SystemExit) as error:
                accesses = observer.pop_new_accesses()
                reply = _serialize_reply((None, _make_picklable_error(error), accesses))
            connection.send_bytes(reply)


def _serialize_reply(reply: object) -> bytes:
    """Use the slower cloudpickle only if `reply` refers to a class that was sent by value."""
    try:
        return pickle.dumps(reply)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(reply))


def _make_picklable_error(error: BaseException) -> BaseException:
    """Attach the traceback as a note. An error that cannot be unpickled becomes a RuntimeError."""
    note = "In a worker process:\n" + "".join(traceback.format_tb(error.__traceback__))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(note)
    return error
