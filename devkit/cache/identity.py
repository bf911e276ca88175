"""A digest of all that some objects lead to: code, globals, closures, types and linked files.

It is equal in two processes only if a compiler would see the same thing in both.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from typing_ext.compat import CUDADispatcher, dependencies
from typing_ext.compat import types as numba_types
from typing_ext.memory.operands import Slot

from . import extensions, linked
from .origins import Origin, Uncacheable, origin_of_file, origin_of_module

_ATOMS = {type(None), bool, int, float, complex, str, range, type(...), type(NotImplemented)}
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    np.ufunc,
)
_BOOKKEEPING = {"_abc_impl", "_code", "__dict__", "__weakref__", "__doc__", "__slotnames__"}
_BOOKKEEPING |= {"__annotations__", "__firstlineno__"}


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def _outside_names(code: types.CodeType) -> list[tuple[str, str]]:
    steps = (step for part in _with_nested(code) for step in dis.get_instructions(part))
    kinds = "LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"
    return sorted({(step.opname, step.argval) for step in steps if step.opname in kinds})


def _members(owner: Any) -> tuple[Any, ...]:
    return tuple(pair for pair in vars(owner).items() if pair[0] not in _BOOKKEEPING)


class Identity:
    """With `is_exact` off, it stops at installed packages and at data, and never refuses."""

    def __init__(self, *roots: Any, is_exact: bool = True) -> None:
        self.slots: list[Slot] = []
        self.dispatchers: list[Any] = []
        self.files: set[Any] = set()
        self.codes: list[types.CodeType] = []
        self._is_exact, self._hash = is_exact, hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._modules: list[Any] = []
        extensions.refresh()
        try:
            self._add(roots)
            self._add_attributes_of_modules()
        except Exception as error:  # Users' objects run their own code when they are looked at.
            if is_exact:
                raise Uncacheable(str(error)) from error
        # Otherwise a function keeps its entry when it moves, and in a notebook's next run.
        if any(
            d.targetoptions.get("lineinfo") or d.targetoptions.get("debug")
            for d in self.dispatchers
        ):
            self._add([(c.co_filename, c.co_firstlineno, c.co_linetable) for c in self.codes])
        self.digest = self._hash.hexdigest()

    def _write(self, tag: str, data: bytes = b"") -> None:
        self._hash.update(f"{tag}:{len(data)}:".encode() + data)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self._write(kind.__name__, (hex(value) if kind is int else ascii(value)).encode())
        elif kind in (bytes, bytearray):
            self._write("bytes", bytes(value))
        elif kind in (tuple, list):
            self._write(f"{kind.__name__} of {len(value)}")
            for item in value:
                self._add(item)
        elif isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            self._write(f"{value.dtype!r} {value.shape} {value.strides} {kind.__name__}")
            if self._is_exact or value.size == 1:
                self._write("data", value.tobytes())
        elif id(value) in self._seen:
            self._write(f"seen {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._write(kind.__name__)
            self._add(self._parts(value))

    def _is_named_only(self, origin: Origin) -> bool:
        return origin is Origin.KNOWN or (origin is Origin.INSTALLED and not self._is_exact)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, CUDADispatcher):
            self.dispatchers.append(value)
            options = dict(value.targetoptions)
            options.pop("extensions", None)  # They marshal arguments, and compile nothing.
            return value.py_func, options, self._linked(options.pop("link", None) or ())
        if isinstance(value, types.CodeType):
            self.codes.append(value)
            names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            return value.co_code, value.co_consts, names, counts
        if isinstance(value, types.ModuleType):
            if not self._is_named_only(origin_of_module(value)):
                self._modules.append(value)
            return value.__name__
        if isinstance(value, type):
            return value.__qualname__, value.__module__, self._parts_of_class(value)
        if isinstance(value, numba_types.Type):
            if self._parts_of_class(type(value)) is None:
                return type(value), value.key
            return type(value), _members(value), dependencies.data_model_of(value)
        if isinstance(value, Slot):
            self.slots.append(value)
            return value.stage, value.name
        if isinstance(value, dependencies.ExternFunction):
            description, files = dependencies.parts_of_extern(value)
            return description, self._linked(files)
        if isinstance(value, dependencies.LinkableCode):
            return self._linked([value])
        return self._parts_of_data(value)

    def _parts_of_data(self, value: Any) -> Any:
        if isinstance(value, (dict, types.MappingProxyType)):
            return list(value.items())
        if isinstance(value, (set, frozenset)):
            return sorted(value, key=repr)
        if isinstance(value, (tuple, list)):
            return type(value), tuple(value)
        if isinstance(value, enum.Enum):
            return type(value), value.name, value.value
        if isinstance(value, np.dtype):
            return repr(value)
        if isinstance(value, _NATIVE):
            return getattr(value, "__module__", None), value.__name__
        if isinstance(value, weakref.ref):
            return value()
        if isinstance(value, property):
            return value.fget
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(
            value, (dependencies.Intrinsic, functools._lru_cache_wrapper, staticmethod, classmethod)
        ):
            return value.__wrapped__
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value) if field.compare]
            return type(value), [getattr(value, name) for name in fields]
        return self._parts_of_object(value)

    def _parts_of_object(self, value: Any) -> Any:
        """What pickle would save. Nothing is pickled."""
        kind = type(value)
        is_on_gpu = hasattr(kind, "__cuda_array_interface__")
        if not is_on_gpu and (
            self._is_exact or kind.__module__.startswith(("devkit", "typing_ext"))
        ):
            reduced = value.__reduce_ex__(4)
            return kind, [list(part) if isinstance(part, Iterator) else part for part in reduced]
        if self._is_exact:
            raise Uncacheable(f"it uses a {kind.__qualname__}")
        return kind.__qualname__

    def _parts_of_class(self, kind: type) -> Any:
        module = sys.modules.get(kind.__module__)
        if module and self._is_named_only(origin_of_module(module)):
            return None
        if issubclass(kind, enum.Enum):
            return [(name, member.value) for name, member in kind.__members__.items()]
        return kind._fields if hasattr(kind, "_fields") else (kind.__bases__, _members(kind))

    def _parts_of_function(self, function: types.FunctionType) -> Any:
        code, origin = function.__code__, origin_of_file(function.__code__.co_filename)
        closure = [extensions.held_by(cell) for cell in function.__closure__ or ()]
        bound = function.__defaults__, function.__kwdefaults__, closure
        if self._is_named_only(origin):
            place = function.__globals__.get("__name__"), code.co_name, code.co_firstlineno
            # Lambdas can share a line, and Numba makes some functions from text.
            return place, function.__qualname__, code.co_code, bound
        named = []
        for kind, name in _outside_names(code):
            if kind == "IMPORT_NAME" and name not in sys.modules and self._is_exact:
                raise Uncacheable(f"{function.__name__} imports {name} as it runs")
            named.append((sys.modules if kind == "IMPORT_NAME" else function.__globals__).get(name))
        return code, bound, named, extensions.rules_for(function)

    def _linked(self, files: Any) -> list[Any]:
        self.files.update(files)
        return sorted(map(linked.contents, files)) if self._is_exact else []

    def _add_attributes_of_modules(self) -> None:
        """Any function may be handed any module, so every name counts for every one."""
        done: set[tuple[int, str]] = set()
        while True:
            words = (word for code in self.codes for word in code.co_names + code.co_consts)
            names = sorted({w for w in words if isinstance(w, str) and not w.startswith("__")})
            pairs = [(m, n) for m in self._modules for n in names if (id(m), n) not in done]
            if not pairs:
                return
            done.update((id(module), name) for module, name in pairs)
            self._add(
                [(name, getattr(module, name)) for module, name in pairs if hasattr(module, name)]
            )
