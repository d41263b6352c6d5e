"""The source layout: import direction, package sizes and public docstrings."""

import ast
import inspect
import re
import tomllib
from collections import Counter
from graphlib import CycleError, TopologicalSorter

import pytest

import rlkit
from rlkit import registry
from rlkit.experiments.study import Arm, Lab
from rlkit.reports.report import Report
from tests.support import ROOT

SOURCE_DIRECTORIES = "rlkit", "envs", "agents", "experiments", "cli"


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    under_rlkit = parts if parts[0] in ("rlkit", "tests") else ("rlkit", *parts)
    return ".".join(under_rlkit).removesuffix(".__init__")


def find_imports(source, known):
    """Return the imported modules, including those in functions and TYPE_CHECKING blocks."""
    imports = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            inside = (f"{node.module}.{alias.name}" for alias in node.names)
            imports |= {name if name in known else node.module for name in inside}
    return imports


def build_import_graph(sources):
    return {name: find_imports(source, sources) for name, source in sources.items()}


PATHS = {
    get_module_name(path): path
    for directory in SOURCE_DIRECTORIES
    for path in (ROOT / directory).rglob("*.py")
}
# The top-level `__init__` only re-exports the public names.
GRAPH = build_import_graph({name: path.read_text() for name, path in PATHS.items()}) | {
    "rlkit": set()
}


def test_no_imports_form_a_cycle():
    assert "rlkit.runner.recipe.loading" in GRAPH["rlkit.runner.training"]
    assert "rlkit.workers.cluster" in GRAPH["rlkit.workers.pool"]
    TopologicalSorter(GRAPH).prepare()
    with pytest.raises(CycleError):
        TopologicalSorter(
            build_import_graph({"a": "import b", "b": "def f():\n from a import g"})
        ).prepare()


@pytest.mark.parametrize(
    ("directory", "forbidden"),
    [
        ("rlkit", ("rlkit.envs", "rlkit.agents", "rlkit.experiments", "rlkit.cli", "imitation")),
        ("envs", ("rlkit.agents", "rlkit.runner", "rlkit.experiments", "rlkit.cli", "torch")),
        ("agents", ("rlkit.envs", "rlkit.runner", "rlkit.experiments", "rlkit.cli")),
        ("experiments", ("rlkit.cli", "imitation")),
    ],
)
def test_packages_respect_layering(directory, forbidden):
    inside = [name for name, path in PATHS.items() if path.is_relative_to(ROOT / directory)]
    assert len(inside) > 5
    assert not [
        (name, used) for name in inside for used in GRAPH[name] if used.startswith(forbidden)
    ]


def test_no_test_imports_another():
    tests = {get_module_name(path): path.read_text() for path in (ROOT / "tests").rglob("*.py")}
    used = {name for names in build_import_graph(tests).values() for name in names}
    assert "tests.support.runs" in used
    assert not [name for name in used if re.match(r"tests\.(?!support)", name)]


def test_packages_are_small_and_listed_in_pyproject():
    counts = Counter(path.parent for path in PATHS.values() if path.stem != "__init__")
    assert 5 < max(counts.values()) <= 15, counts.most_common(1)
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted(name for name, p in PATHS.items() if p.stem == "__init__")


PUBLIC = [getattr(rlkit, name) for name in rlkit.__all__]
PUBLIC = [each for each in PUBLIC if inspect.isfunction(each)]
PUBLIC += [registry.register, registry.register_algorithm, registry.make_batched, Arm, Report]
PUBLIC += [Lab.train, Lab.compute, Lab.recipe, Lab.seed_count]
PUBLIC += [Report.table, Report.metrics, Report.figure, Report.claim]


@pytest.mark.parametrize("function", PUBLIC, ids=lambda each: each.__qualname__)
def test_public_functions_document_each_parameter(function):
    documented = set(re.findall(r"^ +\**(\w+): ", inspect.getdoc(function), re.MULTILINE))
    assert documented >= {
        name for name in inspect.signature(function).parameters if name != "self" and name[0] != "_"
    }
