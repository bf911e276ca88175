"""What a kernel's code depends on, where only Numba's private state tells."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from numba.cuda import config, cuda_paths, types
from numba.cuda.compiler import CUDACompileResult, ExternFunction
from numba.cuda.cudadrv.linkable_code import LinkableCode
from numba.cuda.datamodel import default_manager
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher, _Kernel
from numba.cuda.extending import _Intrinsic as Intrinsic
from numba.cuda.extending import typeof_impl
from numba.cuda.models import cuda_data_manager
from numba.cuda.typing import templates

__all__ = ["ExternFunction", "Intrinsic", "LinkableCode"]

_REGISTRIES = (
    ("numba.cuda.typing.templates", "builtin_registry"),
    ("numba.cuda.core.imputils", "builtin_registry"),
    ("numba.cuda.cudadecl", "registry"),
    ("numba.cuda.cudamath", "registry"),
    ("numba.cuda.cudaimpl", "registry"),
    ("numba.cuda.mathimpl", "registry"),
    ("numba.core.typing.templates", "builtin_registry"),
    ("numba.core.imputils", "builtin_registry"),
)
_SETTINGS = (
    "BOUNDSCHECK",
    "CUDA_DEBUGINFO_DEFAULT",
    "CUDA_ENABLE_NRT",
    "CUDA_NVRTC_EXTRA_SEARCH_PATHS",
    "DEBUGINFO_DEFAULT",
    "OPT",
)
_TEMPLATE_OPTIONS = "_attr", "_jit_options", "_overload_func", "prefer_literal", "metadata"
_TABLES = typeof_impl.registry, cuda_data_manager._handlers, default_manager._handlers
_scanned: dict[int, int] = {}  # how many entries have been read, by the id of a registry's list
_copies: dict[int, dict[type, object]] = {}  # each of `_TABLES` as it was last read, by its id

Registration = tuple[object, list[object]]  # what a rule applies to, and the rule's parts


def settings() -> dict[str, str]:
    """Return those of Numba's settings that affect compiled code."""
    return {name: str(getattr(config, name, None) or 0) for name in _SETTINGS}


def include_paths() -> list[str]:
    return list(
        filter(None, (getattr(config, "CUDA_NVRTC_EXTRA_SEARCH_PATHS", "") or "").split(":"))
    )


def libdevice_path() -> str:
    return str(cuda_paths._get_libdevice_path().info)


def _functions_of(template: type) -> Iterator[FunctionType]:
    for member in vars(template).values():
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            yield function


def _unread(entries: list[Any]) -> list[Any]:
    start, _scanned[id(entries)] = _scanned.get(id(entries), 0), len(entries)
    return entries[start:]


def _of_template(template: type) -> Registration:
    subject = getattr(template, "key", None)
    options = [getattr(template, name, None) for name in _TEMPLATE_OPTIONS]
    inline = getattr(getattr(template, "_inline", None), "value", None)
    return subject, [template, subject, *options, inline, *_functions_of(template)]


def _of_global(value: object, numba_type: types.Type) -> Registration:
    if isinstance(numba_type, types.Function):  # `register_global` subclasses the user's template.
        return value, [base for template in numba_type.templates for base in template.__mro__[:2]]
    return value, [value, type(value), type(numba_type), (numba_type,)]


def _new_in_registry(registry: object) -> Iterator[Registration]:
    for kind, entries in vars(registry).items():
        for entry in _unread(entries) if isinstance(entries, list) else ():
            if kind == "globals":
                yield _of_global(*entry)
            elif not isinstance(entry, tuple):
                yield _of_template(entry)
            elif entry[0] is not entry[1]:  # Typing an intrinsic registers its code under itself.
                yield entry[1], list(entry)


def new_registrations() -> Iterator[Registration]:
    """Yield each typing rule, lowering, rewrite and data model added since the last call."""
    for module, name in _REGISTRIES:
        if registry := getattr(sys.modules.get(module), name, None):
            yield from _new_in_registry(registry)
    if rewrites := sys.modules.get("numba.cuda.core.rewrites.registry"):
        for stage, classes in rewrites.rewrite_registry.rewrites.items():
            yield from ((None, [stage, rewrite]) for rewrite in _unread(classes))
    for table in _TABLES:
        if table != (old := _copies.get(id(table), {})):
            _copies[id(table)] = new = dict(table)
            yield from ((k, [k, rule]) for k, rule in new.items() if old.get(k) is not rule)


def declared_signatures(dispatcher: CUDADispatcher) -> list[object]:
    """Return the signatures given to `cuda.jit`, to which Numba converts every call."""
    if dispatcher._can_compile:
        return []
    signatures = [overload.signature for overload in dispatcher.overloads.values()]
    return [(signature.return_type, signature.args) for signature in signatures]


def data_model_of(numba_type: types.Type) -> type:
    return type(cuda_target.target_context.data_model_manager.lookup(numba_type))


def parts_of_extern(
    function: ExternFunction,
) -> tuple[tuple[object, ...], list[LinkableCode | str]]:
    """Return a description of a `cuda.declare_device` function, and the files that it links."""
    ((_, lowering),) = cuda_target.target_context._defns[function].versions
    convention = type(inspect.signature(lowering).parameters["fndesc"].default.call_conv)
    (library,) = lowering.libs
    description = function.name, function.sig.return_type, function.sig.args, convention
    return (*description, library.use_cooperative), list(library._linking_files)


def linked_files(loaded: _Kernel) -> set[LinkableCode | str]:
    """Return the files that a compiled kernel links, except Numba's own."""
    modules = [
        m for name, m in list(sys.modules.items()) if name.startswith("numba.cuda._internal")
    ]
    own = {getattr(module, "shim_obj", None) for module in modules}
    files = loaded._codelibrary._linking_files - own
    return {f for f in files if not (isinstance(f, str) and f.endswith("reshape_funcs.cu"))}


def was_lowered_as_device_function(dispatcher: CUDADispatcher) -> bool:
    return not all(isinstance(overload, _Kernel) for overload in dispatcher.overloads.values())


def definitions_with_results() -> list[object]:
    """Return each `@overload` or `@intrinsic` function of which Numba has kept a result."""
    return [
        getattr(template, "_overload_func", None) or getattr(template, "_definition_func", None)
        for template in templates.builtin_registry.functions
        if getattr(template, "_impl_cache", None)
    ]


_freezing_listeners: list[Callable[[object], None]] = []


def before_freezing_globals(action: Callable[[object], None]) -> None:
    """Call `action` with each function whose globals Numba is about to read once and for all.

    Those are device functions, and the definitions under `@overload` and `@intrinsic`.
    """
    _freezing_listeners.append(action)


def _announce(function: object) -> None:
    for action in _freezing_listeners:
        action(function)


def announce_device_function(
    original: Callable[..., CUDACompileResult],
    function: CUDADispatcher,
    args: tuple[types.Type, ...],
    *rest: Any,
    **keywords: Any,
) -> CUDACompileResult:
    if args not in function.overloads:
        _announce(function.py_func)
    return original(function, args, *rest, **keywords)


def announce_overload(
    original: Callable[..., object], template: templates.AbstractTemplate, *rest: object
) -> object:
    _announce(template._overload_func)
    return original(template, *rest)


def announce_intrinsic(
    original: Callable[..., templates.Signature | None],
    template: templates.AbstractTemplate,
    args: tuple[types.Type, ...],
    kws: dict[str, types.Type],
) -> templates.Signature | None:
    if (template.context, args, tuple(kws.items())) not in template._impl_cache:
        _announce(template._definition_func)
    return original(template, args, kws)
