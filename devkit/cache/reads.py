"""Finds what a function's bytecode reads from outside itself, and which reads no key can follow.

This module needs only the standard library, so its tests run under every version of Python.
"""

import dis
import functools
import operator
import os
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

ANY_ATTRIBUTE = "*"  # Among the names of attributes, this stands for one that code computes.

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_NAME_IN_TEXT = re.compile(r"(?:^|\.)(\w+)(?=$|[.}!:\[])")  # as in "a", "a.b" and "{0.b}"

# These read attributes whose names they get as strings.
_REFLECTIVE = set(
    map(id, (getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller))
)
_REFLECTIVE_ATTRIBUTES = {"__dict__", "__getattribute__", "format", "format_map"}

# These reach objects that the function does not hold, or data from outside the process.
OPAQUE_ATTRIBUTES = {"__globals__", "__builtins__", "__code__", "__subclasses__"}
OPAQUE_ATTRIBUTES |= {"f_globals", "f_locals", "read_text", "read_bytes"}
_OPAQUE_MODULES = {"importlib", "_frozen_importlib", "inspect", "gc", "pkgutil", "runpy", "time"}
_OPAQUE_FUNCTIONS = {
    "builtins": {"globals", "eval", "exec", "__import__"},
    "io": {"open"},
    "_io": {"open"},  # from Python 3.12
    "numpy": {"load", "loadtxt", "genfromtxt", "fromfile"},
    "os": {"getenv"},
    "typing": {"get_type_hints"},
}
_OPAQUE_OBJECTS = {id(sys.modules): "sys.modules", id(os.environ): "os.environ"}


@dataclass
class Reads:
    """The names that a function and the functions nested in it look up.

    Attributes:
        paths: Each global with the attributes that follow it, such as ("np", "linalg", "norm").
        imports: The modules that it imports as it runs. A relative name keeps its leading dots.
        attributes: The name of every attribute that it reads, from whatever object.
        quoted: The names in its string constants, which `getattr` or `str.format` could read.
    """

    paths: set[tuple[str, ...]] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    quoted: set[str] = field(default_factory=set)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    """Return what the code reads. Callers share the result, and must not change it."""
    reads = Reads()
    for part in _with_nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in _GLOBAL_LOADS:
                path = [step.argval]
                while steps[place + len(path)].opname in _ATTRIBUTE_LOADS:
                    path.append(steps[place + len(path)].argval)
                reads.paths.add(tuple(path))
            elif step.opname == "IMPORT_NAME":
                level, from_list = steps[place - 2].argval, steps[place - 1].argval
                reads.imports.add("." * level + step.argval)
                if not from_list:  # `import a.b` binds a.
                    reads.imports.add(step.argval.partition(".")[0])
            elif step.opcode in dis.hasname:
                reads.attributes.add(step.argval)
            elif step.opname == "MATCH_CLASS":
                reads.attributes.update(steps[place - 1].argval)
            elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
                reads.quoted.update(_NAME_IN_TEXT.findall(step.argval))
    if reads.attributes & _REFLECTIVE_ATTRIBUTES:
        reads.attributes.add(ANY_ATTRIBUTE)
    return reads


def is_reflective(value: object) -> bool:
    """Return whether code that holds this value can read an attribute without naming it."""
    return id(value) in _REFLECTIVE


def opaque_name(value: object) -> str | None:
    """Return the value's name if code that holds it can read what no key can follow."""
    if not isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return _OPAQUE_OBJECTS.get(id(value))
    package, name = (value.__module__ or "").partition(".")[0], value.__qualname__
    is_method = (
        "." in name
    )  # Those of `inspect.Signature`, which many functions hold, are harmless.
    if (package in _OPAQUE_MODULES and not is_method) or name in _OPAQUE_FUNCTIONS.get(package, ()):
        return f"{package}.{name}"
    return None
