"""Trains one run uninterrupted and one with repeated kills. A script, so that it can fork.

python -m tests.support.crash_injection DIRECTORY RECIPE CHANGES_AS_JSON
"""

import json
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import rlkit

KILL_COUNT = 20


def make_kill_callback(step, calls):
    """Return a progress callback that, from `step` on, sends SIGKILL after `calls` calls."""

    def count_call(*_):
        nonlocal calls
        calls -= 1
        if calls < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda steps: sys.setprofile(count_call) if steps >= step else None


def main(directory, recipe, overrides):
    uninterrupted = rlkit.train(
        recipe, out=directory / "uninterrupted", overrides=overrides, progress=False
    )
    rng = random.Random(0)
    steps = [
        0,
        *sorted(rng.randrange(uninterrupted.steps * 9 // 10) for _ in range(KILL_COUNT - 1)),
    ]
    # From the first call after an update, through its checkpoint, to well into the next update.
    for step, calls in zip(steps, (int(10 ** rng.uniform(1, 3.8)) for _ in steps), strict=True):
        if child := os.fork():
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            continue
        try:
            run, watcher = directory / "killed", make_kill_callback(step, calls)
            if run.exists():
                rlkit.resume(run, trust=True, progress=False, watcher=watcher)
            else:
                rlkit.train(recipe, out=run, overrides=overrides, progress=False, watcher=watcher)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    rlkit.resume(directory / "killed", trust=True, progress=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
