"""`rlkit.export`: a run's policy as a file that needs no rlkit."""

from collections.abc import Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

from rlkit.files.atomic import check_path_unused, prepare_output, write_bytes
from rlkit.registry import EXPORTERS, find_registered_task_class
from rlkit.runner.policy_loading import RunPath, load
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.trust import Trust, find_code_references
from rlkit.runs.directory import RunDirectory
from rlkit.runs.inputs.stored import StoredInputs


def export(
    run: RunPath,
    out: str | PathLike[str],
    *,
    best: bool = False,
    trust: Trust = False,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Write a run's policy as a file that needs no rlkit, and return its path.

    Args:
        run: The run directory.
        out: A new .onnx file, or a new .zip file for Senv_config-Baselines3 to load.
        best: Whether to use the run's best policy instead of its last.
        trust: Whether to import the modules that the policy needs, such as its extractor's.
        overrides: Keys that name those modules again, which trusts only them.
    """
    path = Path(out)
    check_path_unused(path)
    policy = load(run, best=best, trust=trust, overrides=overrides)
    prepare_output(path, tuple(EXPORTERS))
    write_bytes(
        path, resolve_name(EXPORTERS[path.suffix.lower()])(policy, _describe_interface(Path(run)))
    )
    return path


def _describe_interface(run: Path) -> dict[str, Any]:
    """Describe the policy's inputs and actions, unless wrappers or user code change them."""
    if not run.is_dir():
        return {}
    with StoredInputs(RunDirectory.open(run)).activate() as recipe:
        # The rewards change no input, and their modules need not be imported.
        config = {
            key: value
            for key, value in cast(dict[str, Any], recipe["env"]).items()
            if key != "extra_rewards"
        }
        has_user_code = config.get("wrappers") or find_code_references({"env": config})
        if has_user_code or not find_registered_task_class(config["id"]):
            return {}
        with closing(load_recipe({"env": config}).env.make(1)) as env:
            return env.describe_interface()
