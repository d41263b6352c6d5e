"""Observing libraries that open files in native code, which raises no audit event.

Their loading functions are wrapped when the library is imported. The wrappers report the file and
call the original function. MuJoCo's also substitute a run's stored copies.
"""

# Paths stay strings for speed in the audit hook, and symbolic links stay unresolved.
# ruff: noqa: PTH100, PTH111, PTH112, PTH113, PTH118, PTH119, PTH120, PTH207
import glob
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from itertools import product
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from xml.parsers import expat

from rlkit.adapters.import_hooks import call_after_import
from rlkit.runs.inputs.manifest import active_redirects, get_redirected_path
from rlkit.runs.inputs.observer import (
    Access,
    AccessKind,
    handle_audit_event,
    is_ignored_path,
    report_access,
    suspend_observation,
)

Function = Callable[..., object]
_POLARS_FORMATS = "csv", "ipc", "ndjson", "parquet"
# For each module, its functions whose first argument is a path to read.
_READERS = {
    "cv2": ["imread", "imreadmulti"],
    "h5py": ["File.__init__"],
    "pandas": ["read_parquet", "read_feather", "read_hdf"],
    "polars": [
        "read_json",
        *(f"{verb}_{name}" for verb in ("read", "scan") for name in _POLARS_FORMATS),
    ],
    "pyarrow": ["input_stream", "memory_map"],
    "pyarrow.csv": ["open_csv", "read_csv"],
    "pyarrow.dataset": ["dataset"],
    "pyarrow.feather": ["read_feather", "read_table"],
    "pyarrow.ipc": ["open_file", "open_stream"],
    "pyarrow.json": ["read_json"],
    "pyarrow.parquet": ["read_table", "ParquetDataset.__init__", "ParquetFile.__init__"],
    "safetensors": ["safe_open"],
    "safetensors.numpy": ["load_file"],
    "safetensors.torch": ["load_file"],
    "scipy.io": ["mmread"],
}
_PATH_KEYWORDS = "source", "path", "name", "filename"
_MODEL_LOADERS = [
    *("MjModel.from_xml_path", "MjModel.from_xml_string", "MjModel.from_binary_path"),
    *("MjSpec.from_file", "MjSpec.from_string", "MjSpec.compile"),
]
_ASSET_DIRECTORY_ATTRIBUTES = "assetdir", "meshdir", "texturedir"


def _call_reader(function: Function, /, *args: object, **kwargs: object) -> object:
    positional = args[function.__name__ == "__init__" :]
    source = next(iter([*positional, *filter(None, map(kwargs.get, _PATH_KEYWORDS))]), None)
    mode = kwargs.get("mode", positional[1] if len(positional) > 1 else "r")
    is_writable = isinstance(mode, str) and mode in ("w", "w-", "x", "a", "r+")
    kind: AccessKind = "write" if is_writable else "file"
    for each in source if isinstance(source, list | tuple) else [source]:
        if isinstance(each, str | os.PathLike) and "://" not in str(each):
            path = os.path.abspath(os.path.expanduser(each))
            # Table readers also accept a directory or a pattern.
            pattern = os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path
            for file in glob.glob(pattern, recursive=True) if "*" in pattern else [path]:
                report_access(Access(file, kind), sys._getframe())
    return function(*args, **kwargs)


def _parse_elements(xml: bytes | str) -> list[tuple[str, dict[str, str]]]:
    """Return the tag and attributes of each element, up to the first syntax error."""
    elements: list[tuple[str, dict[str, str]]] = []
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: elements.append((tag, attributes))
    # MuJoCo accepts comments and leading whitespace that a strict parser rejects.
    text = xml if isinstance(xml, str) else xml.decode(errors="replace")
    with suppress(expat.ExpatError):
        parser.Parse(re.sub(r"(?s)<!--.*?-->|<\?.*?\?>", "", text).strip())
    return elements


def _resolve_assets(
    names: Sequence[str], bases: Sequence[str], directories: Sequence[str]
) -> Iterator[str]:
    for base, directory, name in product({*bases}, {"", *directories}, {*names}):
        # With `strippath`, the default for URDF, only the file name is used.
        for variant in {name, os.path.basename(name)}:
            path = os.path.abspath(os.path.join(base, directory, variant))
            if os.path.isfile(get_redirected_path(path)):
                yield path


def list_model_files(path: str | None, xml: str | bytes = b"") -> set[str]:
    """Return the absolute path of each file of the model in `path`, or of the XML string `xml`.

    MuJoCo searches several directories for a file, and each match is included. Its own
    `mju_getXMLDependencies` omits URDF meshes, and returns wrong paths for height fields and for
    assets next to an included file.
    """
    pending = [os.path.abspath(path)] if path else [""]
    files, bases, directories, names = set(pending), list[str](), list[str](), list[str]()
    while pending:
        file = pending.pop()
        bases.append(os.path.dirname(file))
        with suppress(OSError):
            xml = Path(get_redirected_path(file)).read_bytes() if file else xml
            for tag, attributes in _parse_elements(xml):
                directories += filter(None, map(attributes.get, _ASSET_DIRECTORY_ATTRIBUTES))
                references = [text for key, text in attributes.items() if key.startswith("file")]
                if tag in ("include", "model"):
                    pending += {*_resolve_assets(references, bases, [])} - files
                    files.update(pending)
                else:
                    names += references
    return {*files, *_resolve_assets(names, bases, directories)} - {""}


_spec_files: set[str] = set()


def _call_model_loader(function: Function, /, *args: object, **kwargs: object) -> object:
    import mujoco

    source = args[0] if args else kwargs.get("filename", kwargs.get("xml"))
    with suspend_observation():
        if isinstance(source, mujoco.MjSpec):
            assets = *source.meshes, *source.textures, *source.hfields, *source.skins
            names, directories = [a.file for a in assets if a.file], [source.meshdir]
            directories.append(source.texturedir)
            files = {*_resolve_assets(names, [source.modelfiledir], directories)}
        elif not isinstance(source, str | bytes):
            files = set()
        elif function.__name__.endswith("string"):
            files = list_model_files(None, source)
        else:
            files = list_model_files(os.fsdecode(source))
        if all(is_ignored_path(file, "model") for file in files):
            files = set()
        # The assets of an attached specification are read when its parent is compiled.
        if active_redirects and function.__name__ in ("from_file", "from_string"):
            _spec_files.update(files)
        attached = _spec_files if function.__name__ == "compile" else set()
        copies = {file: get_redirected_path(file) for file in files | attached}
        copies = {file: copy for file, copy in copies.items() if os.path.isfile(copy)}
        edited = [file for file, copy in copies.items() if file != copy]
    has_assets = len(args) + len(kwargs) > 1 or bool(getattr(source, "assets", None))
    if edited and has_assets:
        from rlkit.progress import log_message

        log_message(
            f"MuJoCo's {function.__name__} received assets or a vfs, so it reads {edited[0]} and "
            "the model's other files as they are now, and not the run's copies."
        )
    for file in sorted(files & copies.keys()):
        report_access(Access(file if has_assets else copies[file], "model"), sys._getframe())
    if has_assets or not edited:
        return function(*args, **kwargs)
    with mujoco.MjVfs() as vfs:
        # Add unchanged files too, because MuJoCo falls back to matching by file name alone.
        for file, copy in copies.items():
            with suspend_observation():
                vfs[file] = vfs[os.path.relpath(file)] = Path(copy).read_bytes()
        return function(*args, **kwargs, vfs=vfs)


def _expand_model_path(function: Callable[[str], str], model_path: str) -> str:
    """Gymnasium checks that the file exists before it calls MuJoCo."""
    path = os.path.abspath(os.path.expanduser(model_path))
    copy = get_redirected_path(path)
    return function(copy if copy != path and model_path.startswith((".", "/", "~")) else model_path)


_WRAPPERS: dict[str, tuple[Function, list[str]]] = {
    **{module: (_call_reader, names) for module, names in _READERS.items()},
    "mujoco": (_call_model_loader, _MODEL_LOADERS),
    "gymnasium.envs.mujoco.mujoco_env": (_expand_model_path, ["expand_model_path"]),
}


def _wrap(wrapper: Function, function: Function) -> Function:
    @wraps(function, updated=())
    def call(*args: object, **kwargs: object) -> object:
        return wrapper(function, *args, **kwargs)

    return call


def _wrap_module(module: ModuleType) -> None:
    wrapper, names = _WRAPPERS[module.__name__]
    for name in names:
        parent, _, attribute = name.rpartition(".")
        # Another version of the library may not have the function.
        with suppress(AttributeError):
            owner = attrgetter(parent)(module) if parent else module
            call = _wrap(wrapper, getattr(owner, attribute))
            is_static = parent and isinstance(vars(owner).get(attribute), staticmethod)
            setattr(owner, attribute, staticmethod(call) if is_static else call)


def install_hooks() -> None:
    """Install the audit hook and the wrappers. An audit hook cannot be removed."""
    sys.addaudithook(handle_audit_event)
    for name in _WRAPPERS:
        call_after_import(name, _wrap_module)
