"""The source code that a result depends on: rlkit's, and the user's modules with their imports.

Imports are parsed, not executed. So imports inside functions are included, and unrelated modules
that happen to be loaded, such as a study script, are not.
"""

import ast
import hashlib
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

# The packages whose code can change a result. Reports and commands cannot, and a study script
# counts only through the functions that it passes to `lab.compute`.
_RLKIT_PACKAGES = "rlkit", "rlkit.envs", "rlkit.agents", "rlkit.experiments.tools"
_EXCLUDED_FILES = re.compile(r"(reports|cli|experiments|envs|agents)/.*")
_OBJECT_REFERENCE = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")
_IMPORTERS_BY_NAME = "import_module", "__import__"
_IMPORTERS = *_IMPORTERS_BY_NAME, "spec_from_file_location", "run_path"


class Sources(NamedTuple):
    # The file of each user module, by module name.
    files: dict[str, Path]
    # The installed packages that those modules import.
    packages: set[str]


def hash_content(content: bytes | str) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a regular file, or of all files under a directory."""
    if path.is_dir():
        entries = (entry for entry in sorted(path.iterdir()) if entry.is_dir() or entry.is_file())
        return hash_content("".join(map(hash_file, entries)))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_rlkit_directories() -> list[Path]:
    return [Path(str(find_module_file(package))).parent for package in _RLKIT_PACKAGES]


@cache
def _list_rlkit_files() -> list[Path]:
    return [
        path
        for directory in get_rlkit_directories()
        for path in sorted([*directory.rglob("*.py"), *directory.rglob("*.csv")])
        if not _EXCLUDED_FILES.fullmatch(path.relative_to(directory).as_posix())
    ]


@cache
def hash_rlkit_source() -> str:
    return hash_content("".join(map(hash_file, _list_rlkit_files())))


@cache
def get_library_directories() -> list[Path]:
    directories = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return [Path(directory).resolve() for directory in directories]


def _is_library_file(path: Path) -> bool:
    return "site-packages" in path.parts or any(map(path.is_relative_to, get_library_directories()))


@cache
def is_user_module(name: str) -> bool:
    if name.partition(".")[0] in {"rlkit", *sys.stdlib_module_names}:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" if file is None else not _is_library_file(Path(file).resolve())


def collect_sources(modules: Iterable[str]) -> Sources:
    """Return the sources of `modules` and of their transitive imports."""
    sources, pending, visited = Sources({}, set()), list(modules), set()
    while pending:
        # A worker process imports its parent's script as `__mp_main__`.
        name = pending.pop().replace("__mp_main__", "__main__")
        top_level = name.partition(".")[0]
        if not top_level or name in visited or top_level in sys.stdlib_module_names:
            continue
        visited.add(name)
        pending.append(name.rpartition(".")[0])
        if not (path := find_module_file(name)):
            continue
        if _is_library_file(path):
            sources.packages.add(top_level)
        elif path not in _list_rlkit_files():
            sources.files[name] = path
            if path.suffix == ".py":
                pending += iter_imports(parse_source(path), name, path)
    return sources


def find_module_file(name: str) -> Path | None:
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        spec = _find_spec_without_import(name)
        file = spec.origin if spec and spec.has_location else None
    return Path(file).resolve() if file and Path(file).is_file() else None


def _find_spec_without_import(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, but do not import the parent packages."""
    parent, _, leaf = name.rpartition(".")
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not parent:
        return find_spec(name)
    parent_spec = _find_spec_without_import(parent)
    directories = parent_spec.submodule_search_locations if parent_spec else None
    # With the full name, a namespace package would look up its parent in `sys.modules`.
    return PathFinder.find_spec(leaf, list(directories)) if directories else None


def parse_source(path: Path) -> ast.Module:
    """Parse `path`. Return an empty module on a syntax error, which its import will report."""
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def iter_imports(tree: ast.AST, module_name: str, path: Path) -> Iterator[str]:
    """Yield every name that may be a module imported by `tree`."""
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = _resolve_relative_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names if module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # For example, the entry point of `gym.register`.
            yield parse_module_name(node.value)
        elif isinstance(node, ast.Call) and (callee := ast.unparse(node.func)).endswith(_IMPORTERS):
            argument = node.args[0] if node.args else None
            if callee.endswith(_IMPORTERS_BY_NAME) and isinstance(argument, ast.Constant):
                yield _resolve_relative_name(str(argument.value), package)
            else:
                yield from _iter_sibling_modules(path, package)


def parse_module_name(text: str) -> str:
    """Return the module of a "module:name" reference, or an empty string for any other text."""
    match = _OBJECT_REFERENCE.fullmatch(text)
    return match[1] if match else ""


def _resolve_relative_name(name: str, package: str) -> str:
    try:
        return resolve_name(name, package)
    except ImportError:
        return ""


def _iter_sibling_modules(path: Path, package: str) -> Iterator[str]:
    """Yield the candidates of a dynamic import: modules next to `path`, or one directory down."""
    for file in (*path.parent.glob("*.py"), *path.parent.glob("[!.]*/*.py")):
        if file != find_module_file("__main__"):
            parts = file.relative_to(path.parent).with_suffix("").parts
            yield ".".join(filter(None, (package, *parts))).removesuffix(".__init__")


def extract_definition(name: str, tree: ast.Module) -> ast.Module:
    """Return the statements of `tree` that bind `name`, with their transitive dependencies."""
    required, indices = {name}, set[int]()
    while new_indices := [
        index
        for index, statement in enumerate(tree.body)
        if index not in indices and required & _find_bound_names(statement)
    ]:
        indices.update(new_indices)
        nodes = (node for index in new_indices for node in ast.walk(tree.body[index]))
        required |= {node.id for node in nodes if isinstance(node, ast.Name)} | {"*"}
    return ast.Module([tree.body[index] for index in sorted(indices)], [])


def _find_bound_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` binds or, like `TABLE.update(...)`, may mutate."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
        return set()
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name):
            names.add(node.value.id)
    return names
