"""The table of patches is true, and nothing patches Numba without a row in it."""

import ast
import functools
import importlib
import inspect
import sys
from pathlib import Path

import pytest
from numba import cuda

import typing_ext
from tests.processes import output_of
from typing_ext.compat import extensions, kernels
from typing_ext.compat.patches import PATCHES
from typing_ext.compat.workarounds import ASSUMED_CAPABILITY

PACKAGE = Path(typing_ext.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))


def type_a_kernel():
    kernels.lower(cuda.jit(lambda: None), (), ASSUMED_CAPABILITY)


@pytest.fixture(scope="module")
def everything_applied():
    for source in SOURCES:
        parts = source.relative_to(PACKAGE.parent).with_suffix("").parts
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
    type_a_kernel()


def wrappers_around(function):
    """Return the wrappers that the table has put around a function."""
    wrappers = []
    while hasattr(function, "__wrapped__"):
        wrappers.append(inspect.getclosurevars(function).nonlocals.get("wrapper"))
        function = function.__wrapped__
    return wrappers


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.replacement.__name__)
def test_each_row_is_in_effect(patch, everything_applied):
    owners = patch.find_owners()
    assert owners
    for owner in owners:
        current = getattr(owner, patch.attribute)
        assert patch.is_fallback or wrappers_around(current).count(patch.replacement) == 1


def test_a_fallback_restores_a_missing_attribute():
    program = "import numpy as np; vars(np).pop('row_stack', 0); import typing_ext"
    assert output_of(f"{program}; print(np.row_stack is np.vstack)") == "True"


def test_importing_loads_no_module_of_a_row_that_waits_for_typing():
    lazy = {patch.owner.partition(":")[0] for patch in PATCHES if patch.when == "typing"}
    assert output_of(f"import sys, devkit; print({lazy} & set(sys.modules))") == "set()"


def test_an_action_that_subscribes_after_the_first_compile_runs_once(everything_applied):
    calls = []
    extensions.when_typing_starts(lambda: calls.append("called"))
    type_a_kernel()
    type_a_kernel()
    assert calls == ["called"]


def is_our_function(value):
    if isinstance(value, (functools.partial, functools.partialmethod)):
        return is_our_function(value.func)
    if isinstance(value, (staticmethod, classmethod)):
        return is_our_function(value.__func__)
    if isinstance(value, property):
        return is_our_function(value.fget)
    return inspect.isfunction(value) and Path(value.__code__.co_filename).is_relative_to(PACKAGE)


def test_numba_holds_our_functions_only_where_the_table_says(everything_applied):
    libraries = {"numba", "numba_cuda", "llvmlite", "numpy"}
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in libraries]
    classes = [value for m in modules for value in vars(m).values() if inspect.isclass(value)]
    found = {
        (owner, name)
        for owner in modules + classes
        for name, value in vars(owner).items()
        if is_our_function(value)
    }
    wrapping = [patch for patch in PATCHES if not patch.is_fallback]
    assert found == {(owner, p.attribute) for p in wrapping for owner in p.find_owners()}


def changes_to_imports(source):
    """Return the lines that set or delete an attribute or item of something imported."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {(n.asname or n.name).partition(".")[0] for n in nodes if isinstance(n, ast.alias)}

    def is_imported(node):
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            node = node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("vars", "getattr"):
            return is_imported(node.args[0])
        return isinstance(node, ast.Name) and node.id in imported

    def is_change(node):
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return not isinstance(node.ctx, ast.Load) and is_imported(node)
        if not isinstance(node, ast.Call):
            return False
        called = ast.unparse(node.func)
        if called in ("setattr", "delattr"):
            return is_imported(node.args[0])
        is_on_namespace = called.startswith("vars(") or ".__dict__." in called
        is_update = called.endswith((".setdefault", ".update", ".pop"))
        return is_on_namespace and is_update and is_imported(node.func)

    return [node.lineno for node in nodes if is_change(node)]


def test_no_module_assigns_to_what_it_imports():
    """This finds what the test above cannot: constants, and patches that are applied later."""
    changes = {source: changes_to_imports(source.read_text()) for source in SOURCES}
    assert not {source: lines for source, lines in changes.items() if lines}


@pytest.mark.parametrize(
    "statement",
    [
        "cuda.config.OPT = 0",
        "del cuda.jit",
        "setattr(cuda.atomic, 'add', None)",
        "vars(cuda).setdefault('jit', None)",
        "cuda.__dict__['jit'] = None",
    ],
)
def test_the_search_for_assignments_finds(statement):
    assert changes_to_imports(f"from numba import cuda\n{statement}") == [2]
