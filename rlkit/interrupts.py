"""Stopping a run cleanly, on a signal or from its progress callback."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# Sent by a worker's parent, so that it is not mistaken for a second SIGTERM.
STOP_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)
_HANGUP_SIGNAL = getattr(signal, "SIGHUP", signal.SIGTERM)
_ESCALATING_SIGNALS = {signal.SIGINT, signal.SIGTERM}
# The events of the active `defer_stop_signals` contexts, outermost first.
_STOP_EVENTS: list[threading.Event] = []

# Called with the step count at each log step. Returning True saves and pauses the run.
ProgressCallback = Callable[[int], bool | None]


class Paused(Exception):
    """The progress callback paused the run. `rlkit.resume` continues it."""


def is_stop_requested() -> bool:
    return any(event.is_set() for event in _STOP_EVENTS)


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first signal sets. A second SIGINT or SIGTERM raises at once."""
    stop, was_signaled = threading.Event(), False

    def handle_signal(number: int, frame: FrameType | None) -> None:
        nonlocal was_signaled
        if number in _ESCALATING_SIGNALS:
            if was_signaled:
                raise KeyboardInterrupt
            was_signaled = True
        stop.set()

    # Only the main thread can set handlers. An ignored signal (nohup) stays ignored.
    is_main = threading.current_thread() is threading.main_thread()
    others = {n for n in (STOP_SIGNAL, _HANGUP_SIGNAL) if signal.getsignal(n) == signal.SIG_DFL}
    previous = {
        number: signal.signal(number, handle_signal)
        for number in _ESCALATING_SIGNALS | others
        if is_main
    }
    _STOP_EVENTS.append(stop)
    try:
        yield stop
    finally:
        _STOP_EVENTS.remove(stop)
        for number, handler in previous.items():
            signal.signal(number, handler)
