"""`rlkit doctor`: diagnostics of the installation, with a fix for each problem."""

import re
import subprocess
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from rlkit.adapters.mujoco_install import MUJOCO_REPAIR_COMMAND, find_mujoco_conflict
from rlkit.errors import IMITATION_INSTALL, get_install_command
from rlkit.runs.provenance import count_usable_cores, describe_provenance

# Each extra's modules and purpose.
_EXTRAS = {
    "contrib": (("sb3_contrib",), "TQC, CrossQ and QR-DQN"),
    "datasets": (("pyarrow",), "demonstrations that imitation saved"),
    "export": (("onnx", "onnxscript"), "export to ONNX"),
    "human": (("pygame",), "demos record --human"),
    "ray": (("ray",), "--ray"),
    "video": (("imageio_ffmpeg",), "MP4 files"),
    "waters": (("polars", "shapely"), "AIS files and land"),
}
# The minimum NVIDIA driver for each CUDA major version.
_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}


class Finding(NamedTuple):
    name: str
    found: str
    # None if there is no problem.
    fix: str | None = None


def run_diagnostics() -> list[Finding]:
    provenance = describe_provenance()
    versions = [Finding(name, version) for name, version in provenance["versions"].items()]
    return [
        *versions,
        *_check_mujoco(),
        *_check_hardware(provenance["cpu"]),
        _check_rendering(),
        _check_fonts(),
        *_check_extras(),
    ]


def _check_mujoco() -> Iterator[Finding]:
    if conflict := find_mujoco_conflict():
        yield Finding("mujoco", conflict, MUJOCO_REPAIR_COMMAND)
        return
    # Uninstalling `mujoco` 3 deletes other files of mujoco-core too.
    try:
        import_module("mujoco.batch")
    except Exception as error:
        yield Finding("mujoco", f"cannot be imported: {error}", MUJOCO_REPAIR_COMMAND)


def _check_hardware(cpu: str) -> Iterator[Finding]:
    import torch

    from rlkit.agents.compute import resolve_precision
    from rlkit.agents.devices import diagnose_missing_gpu

    features = torch.backends.cpu.get_cpu_capability()
    precision = resolve_precision("auto", "cpu")
    yield Finding(
        "cpu", f"{cpu}, {count_usable_cores()} cores, {features}; precision auto is {precision}"
    )
    version = torch.__version__.partition("+")[0]
    # The last build for CUDA 12.6, which runs on drivers from 525, and on Pascal and Volta.
    downgrade_fix = (
        "install torch==2.14.1+cu126, as pytorch.org/get-started/previous-versions shows"
    )
    if not (reason := diagnose_missing_gpu()):
        found = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
        architectures = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor < min(architectures, default=0):
            yield Finding(
                "gpu",
                f"{found}: this torch has no kernels for its compute capability",
                downgrade_fix,
            )
        else:
            yield Finding("gpu", found)
    elif torch.version.cuda and (driver := _query_driver_version()):
        found = (
            f"none: {reason}. The driver is {driver}, and torch is for CUDA {torch.version.cuda}"
        )
        is_old = int(driver.partition(".")[0]) < _MIN_DRIVER_VERSIONS.get(torch.version.cuda[:2], 0)
        fix = f"upgrade the driver, or {downgrade_fix}" if is_old else "check CUDA_VISIBLE_DEVICES"
        yield Finding("gpu", found, fix)
    elif torch.version.cuda:
        fix = "install NVIDIA's driver until nvidia-smi works; in Docker, add --gpus all"
        yield Finding("gpu", f"none: {reason}", fix)
    else:
        driver = "though there is a driver" if _query_driver_version() else "and there is no driver"
        fix = f"with an NVIDIA GPU: pip install --force-reinstall torch=={version}"
        yield Finding("gpu", f"none: {reason}, {driver}", fix)


def _query_driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.match(r"\d[\d.]*", result.stdout)
    return match[0] if match else None


def _check_rendering() -> Finding:
    from matplotlib.figure import Figure

    from rlkit.rendering.figures import to_rgb

    to_rgb(Figure((1, 1)))
    return Finding("rendering", "Pillow and Matplotlib's Agg, which need no display or OpenGL")


def _check_fonts() -> Finding:
    from rlkit.rendering.fonts import CJK_FONT_INSTALL, find_font_families

    families, complete = find_font_families(frozenset("한汉あ"))
    if complete:
        return Finding("fonts", f"Korean, Chinese and Japanese in {', '.join(families)}")
    return Finding("fonts", "none for Korean, Chinese and Japanese names", CJK_FONT_INSTALL)


def _check_extras() -> Iterator[Finding]:
    if not find_spec("imitation"):
        missing = "missing, and needed for GAIL and behaviour cloning"
        yield Finding("imitation", missing, IMITATION_INSTALL)
    for extra, (modules, purpose) in _EXTRAS.items():
        if all(map(find_spec, modules)):
            yield Finding(f"extra {extra}", "installed")
        else:
            fix = get_install_command(extra)
            yield Finding(f"extra {extra}", f"missing, and needed for {purpose}", fix)
