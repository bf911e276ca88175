"""What a kernel's code depends on, where only Numba's private state tells."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from numba.cuda import config, cuda_paths, types
from numba.cuda.compiler import CUDACompileResult, ExternFunction
from numba.cuda.cudadrv.linkable_code import LinkableCode
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher, _Kernel
from numba.cuda.extending import _Intrinsic as Intrinsic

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
_scanned: dict[int, int] = {}  # how many entries have been read, by the id of a registry's list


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


def new_registrations() -> Iterator[tuple[object, list[object]]]:
    """Yield the subject and the parts of each typing or lowering rule added since the last call."""
    for module, name in _REGISTRIES:
        registry = getattr(sys.modules.get(module), name, None)
        for kind, entries in vars(registry).items() if registry else ():
            if isinstance(entries, list) and kind != "globals":
                start, _scanned[id(entries)] = _scanned.get(id(entries), 0), len(entries)
                for entry in entries[start:]:
                    if isinstance(entry, tuple):
                        yield entry[1], list(entry)
                    else:
                        subject = getattr(entry, "key", None)
                        named = [getattr(entry, a, None) for a in ("_attr", "_jit_options")]
                        yield subject, [entry, subject, *named, *_functions_of(entry)]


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


_lowering_listeners: list[Callable[[FunctionType], None]] = []


def before_lowering_device_functions(action: Callable[[FunctionType], None]) -> None:
    """Call `action` with each Python function whose globals Numba is about to freeze."""
    _lowering_listeners.append(action)


def announce_device_function(
    original: Callable[..., CUDACompileResult],
    function: CUDADispatcher,
    args: tuple[types.Type, ...],
    *rest: Any,
    **keywords: Any,
) -> CUDACompileResult:
    if args not in function.overloads:
        for action in _lowering_listeners:
            action(function.py_func)
    return original(function, args, *rest, **keywords)
