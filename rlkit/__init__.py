"""Fast, repeatable deep reinforcement learning for control research.

Importing this registers the environments with Gymnasium. Modules that need torch are
imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlkit import builtin, envs
from rlkit.errors import InputError
from rlkit.runs.inputs.native import install_hooks

if TYPE_CHECKING:
    from rlkit.adapters.to_sb3 import make_sb3_env
    from rlkit.cli.studies import study_command
    from rlkit.experiments.comparing import compare
    from rlkit.experiments.study import reproduce
    from rlkit.experiments.tools.routing import route
    from rlkit.experiments.tools.track_evaluation import score
    from rlkit.runner.evaluate import evaluate
    from rlkit.runner.exporting import export
    from rlkit.runner.policy_loading import load
    from rlkit.runner.recording import record_demos
    from rlkit.runner.rendering import render
    from rlkit.runner.resuming import resume
    from rlkit.runner.training import train
    from rlkit.runs.results import Run
    from rlkit.tuning.tune import tune

__all__ = [
    "InputError",
    "Run",
    "builtin",
    "compare",
    "envs",
    "evaluate",
    "export",
    "load",
    "make_sb3_env",
    "record_demos",
    "render",
    "reproduce",
    "resume",
    "route",
    "score",
    "study_command",
    "train",
    "tune",
]

_LAZY_MODULES = {
    "Run": "rlkit.runs.results",
    "compare": "rlkit.experiments.comparing",
    "evaluate": "rlkit.runner.evaluate",
    "export": "rlkit.runner.exporting",
    "load": "rlkit.runner.policy_loading",
    "make_sb3_env": "rlkit.adapters.to_sb3",
    "record_demos": "rlkit.runner.recording",
    "render": "rlkit.runner.rendering",
    "reproduce": "rlkit.experiments.study",
    "resume": "rlkit.runner.resuming",
    "route": "rlkit.experiments.tools.routing",
    "score": "rlkit.experiments.tools.track_evaluation",
    "study_command": "rlkit.cli.studies",
    "train": "rlkit.runner.training",
    "tune": "rlkit.tuning.tune",
}

# Now, because user modules that are imported next may read data files.
install_hooks()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'rlkit' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
