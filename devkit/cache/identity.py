"""A digest of all that some objects lead to: code, globals, closures, types and linked files.

It is equal in two processes only if a compiler would see the same thing in both. Each object is
first described by its parts. Parts leave things out: a module or a library's class is only a name.
So every attribute that the walked code names is then looked up on every object. If that code can
compute a name, all attributes of the user's objects count.
"""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import re
import struct
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from typing_ext.compat import CUDADispatcher, dependencies
from typing_ext.compat import types as numba_types
from typing_ext.memory.operands import Slot

from . import extensions, linked, reads
from .origins import (
    Origin,
    Uncacheable,
    origin_of_class,
    origin_of_file,
    origin_of_module,
    stamp_of_module,
)

_ATOMS = {type(None), bool, range, type(...), type(NotImplemented)}
_NATIVE = (
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    np.ufunc,
)
_METHODS = types.FunctionType, classmethod, staticmethod, property
# These count only where code names them, since they change when a class is used or moved.
_BOOKKEEPING = {"_abc_impl", "_code", "__dict__", "__weakref__", "__doc__", "__slotnames__"}
_BOOKKEEPING |= {"__annotations__", "__firstlineno__", "_value2member_map_"}
# Functions and classes keep these outside their `__dict__`.
_METADATA = {"__name__", "__qualname__", "__module__", "__doc__", "__annotations__"}
_READ_BY_NUMBA = {"_numba_type_", "__wrapped__", "__signature__"}
_OF_THE_IMPORT_SYSTEM = {"__builtins__", "__spec__", "__loader__", "__cached__"}
_IMMUTABLE_TYPE = 1 << 8  # in a class's `__flags__`


def _members(owner: object) -> list[tuple[str, object]]:
    return [pair for pair in vars(owner).items() if pair[0] not in _BOOKKEEPING]


def _state(value: object) -> list[object]:
    """Return what an instance holds, without running any code of its class's that may hide it."""
    state: list[object] = [getattr(value, "__dict__", None)]
    for base in type(value).__mro__:
        if base in (int, float, complex, str, bytes, tuple):
            state.append(vars(base)["__getnewargs__"](value))
        elif base in (list, dict, set, frozenset):
            state.append(vars(base)["copy"](value))
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType) and name not in _BOOKKEEPING:
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    state.append((name, slot.__get__(value)))
    return state


def _describe_dtype(dtype: np.dtype[np.generic]) -> object:
    inner = [dtype.base] if dtype.subdtype else [f[0] for f in (dtype.fields or {}).values()]
    return repr(dtype), dtype.metadata, [_describe_dtype(part) for part in inner]


def _sort_key(item: object) -> str:
    """Return a text that orders a set's items alike in every process."""
    return re.sub(" at 0x[0-9a-f]+", "", repr((item, getattr(item, "__dict__", None))))


def _is_importable(kind: type) -> bool:
    """Return whether a class's name leads to it. One made at run time may claim any module."""
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is kind or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def _attribute_of_module(module: types.ModuleType, name: str) -> list[object]:
    """Return a list of the attribute's value, or an empty one if there is no such attribute."""
    if not hasattr(module, name) and origin_of_module(module) is Origin.KNOWN:
        with contextlib.suppress(ImportError):  # `cuda.fp16` appears only with the first compile.
            importlib.import_module(f"{module.__name__}.{name}")
    return [getattr(module, name)] if hasattr(module, name) else []


class Identity:
    """The digest of some objects, with the slots, functions and files that they lead to.

    Args:
        roots: The objects to start from.
        is_exact: If False, the walk stops at installed packages and at data, and never refuses.

    Raises:
        Uncacheable: Something may reach compiled code that the digest cannot stand for.
    """

    def __init__(self, *roots: object, is_exact: bool = True) -> None:
        self.slots: list[Slot] = []
        self.dispatchers: list[CUDADispatcher] = []
        self.files: set[linked.LinkedFile] = set()
        self.codes: list[types.CodeType] = []
        self._is_exact, self._hash = is_exact, hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: set[str] = set(_READ_BY_NUMBA)
        self._quoted: set[str] = set()
        extensions.refresh()
        try:
            self._add(roots)
            self._add_named_attributes()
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

    def _add(self, value: object) -> None:
        kind = type(value)
        if type(value) is str:
            self._write("str", value.encode(errors="surrogatepass"))
        elif type(value) is tuple or type(value) is list:
            self._write(f"{kind.__name__} of {len(value)}")
            for item in value:
                self._add(item)
        elif kind in _ATOMS:
            self._write(repr(value))
        elif type(value) is int:
            self._write(hex(value))
        elif type(value) is float or type(value) is complex:  # Every NaN has the same repr.
            self._write(kind.__name__, struct.pack("dd", value.real, value.imag))
        elif type(value) is bytes or type(value) is bytearray:
            self._write(kind.__name__, bytes(value))
        elif id(value) in self._seen:
            self._write(f"seen {self._seen[id(value)][0]}")
        else:
            if reads.is_reflective(value):
                self._names.add(reads.ANY_ATTRIBUTE)
            self._refuse(reads.opaque_name(value))
            self._seen[id(value)] = len(self._seen), value
            self._write(kind.__name__)
            self._add(self._parts(value))

    def _refuse(self, opaque: str | None) -> None:
        if opaque and self._is_exact:
            raise Uncacheable(f"its code uses {opaque}, so it may read anything")

    def _is_named_only(self, origin: Origin) -> bool:
        return origin is Origin.KNOWN or (origin is Origin.INSTALLED and not self._is_exact)

    def _is_library_class(self, kind: type) -> bool:
        return self._is_named_only(origin_of_class(kind)) and _is_importable(kind)

    def _parts(self, value: object) -> object:
        if isinstance(value, types.FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, types.CodeType):
            self.codes.append(value)
            names = value.co_name, value.co_names, value.co_varnames
            cells = value.co_freevars, value.co_cellvars
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            handlers = getattr(value, "co_exceptiontable", None)  # from Python 3.11
            return value.co_code, handlers, value.co_consts, names, cells, counts, value.co_flags
        if isinstance(value, type):
            return value.__qualname__, value.__module__, self._parts_of_class(value)
        kind = type(value)
        if self._is_library_class(kind):
            return kind, self._parts_of_instance(value)
        if isinstance(value, numba_types.Type):
            return kind, _members(value), dependencies.data_model_of(value)
        return kind, self._parts_of_instance(value), _state(value) if self._is_exact else None

    def _parts_of_instance(self, value: object) -> object:
        if isinstance(value, CUDADispatcher):
            self.dispatchers.append(value)
            options = dict(value.targetoptions)
            options.pop("extensions", None)  # They marshal arguments, and compile nothing.
            files = self._linked(options.pop("link", None) or ())
            return (
                value.py_func,
                list(options.items()),
                files,
                dependencies.declared_signatures(value),
            )
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, numba_types.Type):
            return value.key
        if isinstance(value, Slot):
            self.slots.append(value)
            return value.stage, value.name
        if isinstance(value, dependencies.ExternFunction):
            description, needed = dependencies.parts_of_extern(value)
            return description, self._linked(needed)
        if isinstance(value, dependencies.LinkableCode):
            return self._linked([value])
        if isinstance(value, dependencies.Intrinsic):
            return value.__wrapped__
        return self._parts_of_data(value)

    def _parts_of_data(self, value: object) -> object:
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            data = array.tobytes() if self._is_exact or array.size == 1 else None
            flags = array.flags.writeable, array.flags.aligned
            return _describe_dtype(array.dtype), array.shape, array.strides, flags, data
        if isinstance(value, (dict, types.MappingProxyType)):
            return list(value.items()), isinstance(value, defaultdict) and value.default_factory
        if isinstance(value, (set, frozenset)):
            return sorted(value, key=_sort_key)
        if isinstance(value, (tuple, list)):
            return tuple(value)
        if isinstance(value, enum.Enum):
            return value.name, value.value
        if isinstance(value, np.dtype):
            return _describe_dtype(value)
        if isinstance(value, _NATIVE):
            return self._parts_of_native(value, value.__name__)
        if isinstance(value, weakref.ref):
            return value()
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return value.func
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, (functools._lru_cache_wrapper, staticmethod, classmethod)):
            return value.__wrapped__
        if dataclasses.is_dataclass(value):
            return [getattr(value, f.name) for f in dataclasses.fields(value) if f.compare]
        return self._parts_of_object(value)

    def _parts_of_native(self, value: object, name: str) -> object:
        """Describe a compiled function or a singleton by its name, its owner and its module."""
        if self._is_exact and name.endswith("(vectorized)"):
            raise Uncacheable(f"the ufunc {name} hides its Python function")
        owner = getattr(value, "__self__", getattr(value, "__objclass__", None))
        module = getattr(value, "__module__", None) or ""
        if not self._is_exact:
            return module, name
        owner = None if isinstance(owner, types.ModuleType) else owner
        return module, name, owner, stamp_of_module(module)

    def _parts_of_object(self, value: object) -> object:
        """Return what pickle would save of an object. Nothing is pickled."""
        kind = type(value)
        is_on_gpu = hasattr(kind, "__cuda_array_interface__")
        if not is_on_gpu and (
            self._is_exact or kind.__module__.startswith(("devkit", "typing_ext"))
        ):
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return self._parts_of_native(value, reduced)
            return [list(part) if isinstance(part, Iterator) else part for part in reduced]
        if self._is_exact:
            raise Uncacheable(f"it uses a {kind.__qualname__}")
        return None

    def _parts_of_class(self, kind: type) -> object:
        if self._is_library_class(kind):
            return None
        members = _members(kind)
        if issubclass(kind, (enum.Enum, tuple)):
            # Libraries call no public method of these, so one counts only where code names it.
            members = [(n, m) for n, m in members if n[0] == "_" or not isinstance(m, _METHODS)]
        is_compiled = self._is_exact and kind.__flags__ & _IMMUTABLE_TYPE
        return type(kind), kind.__bases__, members, is_compiled and stamp_of_module(kind.__module__)

    def _parts_of_function(self, function: types.FunctionType) -> object:
        code, origin = function.__code__, origin_of_file(function.__code__.co_filename)
        closure = [extensions.held_by(cell) for cell in function.__closure__ or ()]
        bound = function.__defaults__, function.__kwdefaults__, closure
        if self._is_named_only(origin):
            place = function.__globals__.get("__name__"), code.co_name, code.co_firstlineno
            # Lambdas can share a line, and Numba makes some functions from text.
            return place, function.__qualname__, code.co_code, bound
        found = reads.reads_of(code)
        self._refuse(min(found.attributes & reads.OPAQUE_ATTRIBUTES, default=None))
        self._names |= found.attributes
        self._quoted |= found.quoted
        values = [self._follow(function, *path) for path in sorted(found.paths)]
        modules = [self._imported(function, name) for name in sorted(found.imports)]
        return code, bound, values, modules, extensions.rules_for(function)

    def _follow(self, function: types.FunctionType, name: str, *attributes: str) -> object:
        """Return a list of the global's value, or of none if it is undefined.

        For `module.a.b` the value is that of b, so the rest of the module stays out of the key.
        """
        scopes = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
        found = [scope[name] for scope in scopes if name in scope][:1]
        for attribute in attributes:
            if not found or not self._is_open_module(found[0]):
                break
            found = _attribute_of_module(found[0], attribute)
        return found

    def _is_open_module(self, value: object) -> bool:
        """Return whether this is a module whose attributes count."""
        return isinstance(value, types.ModuleType) and (
            self._is_exact or origin_of_module(value) is Origin.USER
        )

    def _imported(self, function: types.FunctionType, name: str) -> object:
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        if name not in sys.modules and self._is_exact:
            raise Uncacheable(f"{function.__name__} imports {name} as it runs")
        return sys.modules.get(name)

    def _linked(self, files: Iterable[linked.LinkedFile]) -> list[tuple[object, ...]]:
        self.files.update(files)
        return sorted(map(linked.contents, files)) if self._is_exact else []

    def _all_names(self, owner: object) -> set[str]:
        """Return the names that a computed one may be, if this is a module, class or function."""
        if isinstance(owner, types.ModuleType):
            if (origin := origin_of_module(owner)) is Origin.INSTALLED:
                self._refuse(f"a computed name and the whole of {owner.__name__}")
            return vars(owner).keys() - _OF_THE_IMPORT_SYSTEM if origin is Origin.USER else set()
        is_users_class = isinstance(owner, type) and not self._is_library_class(owner)
        if is_users_class or isinstance(owner, types.FunctionType):
            return vars(owner).keys() - _BOOKKEEPING
        return set()

    def _attributes(self, owner: object, names: set[str]) -> dict[str, object]:
        """Return those of the named attributes that an object has and its parts may leave out."""
        if reads.ANY_ATTRIBUTE in names:
            names = names | self._all_names(owner)
        if isinstance(owner, types.ModuleType) and self._is_open_module(owner):
            if origin_of_module(owner) is Origin.KNOWN:
                # NumPy warns of names that it has dropped, and submodules appear as Numba works.
                names = names.intersection(dir(owner))
                names = {name for name in names if f"{owner.__name__}.{name}" not in sys.modules}
            return {name: getattr(owner, name) for name in sorted(names) if hasattr(owner, name)}
        if not self._is_exact:
            return {}
        found: dict[str, object] = {}
        for place in reversed(owner.__mro__) if isinstance(owner, type) else [owner]:
            if not (isinstance(place, type) and place.__flags__ & _IMMUTABLE_TYPE):
                held = getattr(place, "__dict__", {})
                found |= {name: held[name] for name in names & held.keys()}
        if isinstance(owner, (type, types.FunctionType)):
            return found | {name: getattr(owner, name, None) for name in names & _METADATA}
        if isinstance(owner, np.ndarray) and "base" in names:
            found["base"] = owner.base
        if isinstance(owner, numba_types.Type):
            found.pop("name", None)  # It follows from the type's key, and may hold an address.
        # A cached property is there only after its first use, and follows from the other parts.
        return {
            name: value
            for name, value in found.items()
            if not isinstance(getattr(type(owner), name, None), functools.cached_property)
        }

    def _add_named_attributes(self) -> None:
        """Add every attribute that code names, of every object, since any code may be given it."""
        done: set[str] = set()
        count = 0  # of the objects that were searched for the names in `done`
        while self.codes:
            is_reflective = reads.ANY_ATTRIBUTE in self._names
            names = self._names | (self._quoted if is_reflective else set())
            if names == done and count == len(self._seen):
                return
            new, owners = names - done, list(self._seen.values())
            for number, owner in owners if new else owners[count:]:
                if found := self._attributes(owner, new if number < count else names):
                    self._add((number, sorted(found.items())))
            done, count = names, len(owners)
