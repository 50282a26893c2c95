"""No circle of imports, also none that hides in a function or under TYPE_CHECKING."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import cuprnn


def modules_in(root):
    """Each one's source by its name. A package goes by the name of its `__init__`."""
    paths = sorted(root.rglob("*.py"))
    return {".".join(p.relative_to(root.parent).with_suffix("").parts): p.read_text("utf-8") for p in paths}


def names_imported(source, package):
    """Dotted names, of modules or of what is in them."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{origin}.{alias.name}" for alias in node.names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[ast.Constant(value=name), *_],
            ):
                yield importlib.util.resolve_name(name, package)


def imports_of(modules):
    """Importing `a.b` also runs the package `a`. That does not count, or no package could export anything."""

    def module_of(name):
        parent = name.rpartition(".")[0]
        return next(
            (m for m in (name, f"{name}.__init__", parent, f"{parent}.__init__") if m in modules), None
        )

    return {
        name: set(map(module_of, names_imported(source, name.rpartition(".")[0]))) - {None, name}
        for name, source in modules.items()
    }


def circle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_there_is_no_circle():
    imports = imports_of(modules_in(Path(cuprnn.__file__).parent))
    assert "cuprnn.spec" in imports["cuprnn.weights"]
    assert circle_in(imports) is None


@pytest.mark.parametrize(
    "line",
    [
        "import p.a",
        "from p import a",
        "from . import a",
        "from p import exported",
        "def f():\n    from p.a import name",
        "if TYPE_CHECKING:\n    from .a import Name",
        "def f():\n    return importlib.import_module('p.a').name",
    ],
)
def test_each_form_of_import_is_seen(line):
    modules = {"p.__init__": "from p.a import exported", "p.a": "from p import b", "p.b": ""}
    assert circle_in(imports_of(modules)) is None
    assert "p.a imports p.b" in circle_in(imports_of(modules | {"p.b": line}))
