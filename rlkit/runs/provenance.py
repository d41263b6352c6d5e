"""The commit, library versions and CPU that a run was trained with."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

_LIBRARIES = (
    "rlkit-lab",
    "gymnasium",
    "imitation",
    "mujoco-core",
    "numba",
    "numpy",
    "scipy",
    "stable-baselines3",
    "torch",
)


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions installed at the first call, which approximate the loaded ones."""
    versions = {
        name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)
    }
    return {"python": platform.python_version(), **versions}


def describe_provenance() -> dict[str, Any]:
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": _get_commit(),
        "versions": dict(get_library_versions()),
        "cpu": _get_cpu_name(),
        "blas": _get_blas_kernels(),
    }


def _get_commit() -> str | None:
    """Return rlkit's commit if it runs from a checkout. "-dirty" marks uncommitted changes."""
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return result.stdout.strip() or None


def _get_cpu_name() -> str:
    from llvmlite.binding import get_host_cpu_name

    return f"{platform.machine()} {get_host_cpu_name()}"


def _get_blas_kernels() -> str:
    """Return the BLAS kernel family. OpenBLAS selects it by CPU or by OPENBLAS_CORETYPE."""
    pools = (each for each in threadpool_info() if each["user_api"] == "blas")
    return ", ".join(sorted({each.get("architecture") or each["internal_api"] for each in pools}))


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
