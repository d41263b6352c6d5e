"""Checks of the MuJoCo installation, and routing of MuJoCo's warnings. Neither imports MuJoCo.

`mujoco` and `mujoco-core` install into one directory, and pip lets each overwrite or delete the
other's files.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from rlkit.adapters.import_hooks import call_after_import
from rlkit.errors import InputError

MUJOCO_REPAIR_COMMAND = (
    "pip uninstall -y mujoco && pip install --force-reinstall --no-deps mujoco-core"
)
# The warnings that were printed. A worker process starts from its parent's.
REPORTED_WARNINGS: set[str] = set()


def find_mujoco_conflict() -> str | None:
    """Return a description of the damage to the package that `import mujoco` finds, or None."""
    from importlib import metadata

    spec = find_spec("mujoco")
    if spec is None:
        return None
    if spec.origin is None:
        # Without `__init__.py`, the directory imports as an empty namespace package.
        return "mujoco-core's mujoco/__init__.py is missing, as after `pip uninstall mujoco`"
    site_directory = str(Path(spec.origin).parent.parent)
    for distribution in metadata.distributions(name="mujoco", path=[site_directory]):
        # From 4.0 on, `mujoco` is a thin layer over mujoco-core.
        if int(distribution.version.partition(".")[0]) < 4:
            return f"mujoco {distribution.version} has overwritten the files of mujoco-core"
    return None


@contextmanager
def check_mujoco_install(allow_mujoco_3: bool = False) -> Iterator[None]:
    """Wrap code that may import MuJoCo: route its warnings, and reject a broken installation.

    Args:
        allow_mujoco_3: Whether to accept any import that succeeds. mjlab requires `mujoco` 3.

    Raises:
        InputError: The installation is broken.
    """
    call_after_import("mujoco", _install_warning_handler)
    try:
        yield
    except Exception as error:
        # A failed import leaves nothing in `sys.modules`. The first frame is this function's.
        frames = error.__traceback__ and error.__traceback__.tb_next
        if "mujoco" in "".join(traceback.format_exception(type(error), error, frames)):
            _raise_on_conflict()
        raise
    if "mujoco" in sys.modules and not allow_mujoco_3:
        _raise_on_conflict()


def _raise_on_conflict() -> None:
    if conflict := find_mujoco_conflict():
        raise InputError(f"{conflict}. Repair it with: {MUJOCO_REPAIR_COMMAND}") from None


def _install_warning_handler(mujoco: ModuleType) -> None:
    """Replace the default handler, which repeats each warning and appends to MUJOCO_LOG.TXT."""
    if hasattr(mujoco, "get_mju_user_warning") and mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_report_warning)


def _report_warning(message: str) -> None:
    if message not in REPORTED_WARNINGS:
        REPORTED_WARNINGS.add(message)
        print(f"MuJoCo warning: {message}", file=sys.stderr)
