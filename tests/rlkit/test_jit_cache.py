"""Invalidation and corruption handling of the compiled-code cache."""

import importlib
import os
import sys
import tempfile

import numba
import pytest

from rlkit.jit.decorators import jit

JIT_IMPORT = f"from {jit.__module__} import jit\n"
SOURCES = {
    "__init__": "",
    "units": "SCALE = 2\n",
    "colours": "RED = 1\n",
    "geometry": f"{JIT_IMPORT}if True:\n    from .units import SCALE\n"
    "def draw():\n\n    from .colours import RED\n"
    "@jit\ndef scaled(x):\n    return SCALE * x\n",
    "task": f"{JIT_IMPORT}from harbour import (\n    geometry,\n)\n"
    "@jit\ndef reward(x):\n    return geometry.scaled(x) + 1\n",
}


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "harbour"]:
        del sys.modules[name]


def write_backdated(path, text):
    """Write with an mtime before this process started, one second after the previous edit."""
    last = path.stat().st_mtime if path.exists() else 1e9
    path.write_text(text)
    os.utime(path, (last + 1, last + 1))


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "harbour").mkdir()
    for name, text in SOURCES.items():
        write_backdated(tmp_path / "harbour" / f"{name}.py", text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    yield tmp_path / "harbour"
    unload_package()


def import_and_call():
    """Return `reward(10)` after a fresh import, and whether it was a cache hit."""
    unload_package()
    importlib.import_module("harbour.colours")
    reward = importlib.import_module("harbour.task").reward
    return reward(10), bool(reward.stats.cache_hits)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_only_edits_to_imports_invalidate_cache(elsewhere, package, monkeypatch):
    directory = package.parent / "cache" if elsewhere else package
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(directory) if elsewhere else "")
    assert [import_and_call(), import_and_call()] == [(21, False), (21, True)]
    assert list(directory.rglob("task*.nbc"))
    write_backdated(package / "colours.py", "RED = 2\n")
    write_backdated(package / "units.py", SOURCES["units"])
    assert import_and_call() == (21, True)
    write_backdated(package / "units.py", "SCALE = 3\n")
    assert [import_and_call(), import_and_call()] == [(31, False), (31, True)]
    write_backdated(package / "geometry.py", SOURCES["geometry"].replace("* x", "* x * x"))
    assert import_and_call() == (301, False)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("corruption", ["cut", "emptied", "blanked"])
def test_corrupt_cache_file_is_replaced(pattern, corruption, package):
    import_and_call()
    for path in package.rglob(pattern):
        content = path.read_bytes()
        start = content[: len(content) // 4]
        blanked = start + bytes(len(start)) + content[2 * len(start) :]
        path.write_bytes({"cut": start, "emptied": b"", "blanked": blanked}[corruption])
    assert [import_and_call(), import_and_call()] == [(21, False), (21, True)]


def test_stale_code_behind_new_index_is_ignored(package):
    import_and_call()
    old = {path: path.read_bytes() for path in package.rglob("*.nbc")}
    write_backdated(package / "units.py", "SCALE = 3\n")
    import_and_call()
    for path, content in old.items():
        path.write_bytes(content)
    assert import_and_call() == (31, False)


def test_edit_after_import_disables_caching(package):
    importlib.import_module("harbour.units")
    (package / "units.py").write_text("SCALE = 3\n")
    assert importlib.import_module("harbour.task").reward(10) == 21
    os.utime(package / "units.py", (2e8, 2e8))
    assert import_and_call() == (31, False)


def test_jit_works_without_writable_directory(package, monkeypatch):
    def raise_permission_error(**_):
        raise PermissionError

    # numba tests a directory with this. Permissions would not stop root.
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)
    monkeypatch.setenv("XDG_CACHE_HOME", str(package.parent))
    assert [import_and_call(), import_and_call()] == [(21, False), (21, False)]
