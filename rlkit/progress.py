"""Messages and progress bars on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

# Called with the completed count, the step count and the success rate. The last two may be None.
ProgressUpdater = Callable[[int, int | None, float | None], None]
_SECONDS_BETWEEN_LOG_LINES = 5


def log_message(message: str, enabled: bool = True) -> None:
    """Print to standard error. Standard output is reserved for the result."""
    if enabled:
        print(message, file=sys.stderr)


@contextmanager
def show_progress(
    title: str, total: int, unit: str, enabled: bool = True, initial_count: int = 0
) -> Iterator[ProgressUpdater]:
    """Show a progress bar, or periodic log lines if standard error is not a terminal."""
    console = Console(stderr=True, quiet=not enabled)
    live = enabled and console.is_interactive
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=14),
        TextColumn("{task.fields[status]}"),
        console=console,
        # A refresh thread would compete with the training loop for the GIL.
        auto_refresh=False,
        redirect_stdout=False,
        disable=not live,
    )
    task = bar.add_task(title, total=total, status="")
    started = last_refresh_time = time.perf_counter()

    def advance(done: int, steps: int | None, success_rate: float | None) -> None:
        nonlocal last_refresh_time
        now = time.perf_counter()
        if done < total and now - last_refresh_time < (0.2 if live else _SECONDS_BETWEEN_LOG_LINES):
            return
        last_refresh_time, elapsed = now, now - started
        seconds = max(total - done, 0) * elapsed / max(done - initial_count, 1)
        remaining = f"  {timedelta(seconds=round(seconds))} left" if done > initial_count else ""
        success = "" if success_rate is None else f"  success {success_rate:.0%}"
        speed = "" if steps is None else f"  {steps / elapsed:,.0f} steps/s"
        status = f"{done:,} {unit}{speed}{success}{remaining}"
        if live:
            bar.update(task, completed=done, status=status, refresh=True)
        else:
            console.out(f"{title}: {status}", highlight=False)

    with bar:
        yield advance
