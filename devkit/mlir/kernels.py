"""A kernel of numba-cuda-mlir, as `dk.launch` and `dk.summary` take it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from unittest import mock

from numba_cuda_mlir import tools
from numba_cuda_mlir.array_storage import ArrayStorageLayout
from numba_cuda_mlir.descriptor import MLIRDispatcher, _ArgMarshaller
from numba_cuda_mlir.numba_cuda import types as mlir_types
from numba_cuda_mlir.numba_cuda.core.compiler_lock import global_compiler_lock
from numba_cuda_mlir.numba_cuda.types import Type

from typing_ext.compat import assembly, stored, types
from typing_ext.compat.kernels import Architecture
from typing_ext.tensor_cores.kernel_notes import Descriptor
from typing_ext.vectors.classes import Constant

from ..runtime.arrays.array import Array
from ..runtime.arrays.trees import Composite
from ..runtime.device.architecture import architecture_for
from ..runtime.device.target import Target
from ..runtime.launch import parameters as layout
from ..runtime.launch.parameters import Parameters
from ..runtime.launch.signatures import check_count, type_of
from ..runtime.launch.steps import ForeignKernel, OtherCompiler
from ..runtime.user_launch import launch
from .opaque import Opaque, Passed, is_plain_tuple, scalar_of, to_mlir

# These are what only that compiler's own launcher provides, by their keys in a compile's metadata.
_NEEDS = {"use_cooperative": "a cooperative launch", "setup_callbacks": "set-up of its module"}


def _parameter_type(numba_type: types.Type, value: object) -> Type:
    """Return that compiler's own type for an argument, if it has one."""
    if isinstance(numba_type, Descriptor):
        raise TypeError("a numba-cuda-mlir kernel cannot take a TensorMap; use numba.cuda.jit")
    if is_plain_tuple(numba_type) and isinstance(value, tuple):
        items = list(map(_parameter_type, numba_type, value))
        return mlir_types.BaseTuple.from_types(items, type(value))
    if type(numba_type) is types.Array and (element := scalar_of(numba_type.dtype)):
        array = layout.array_of(value) if isinstance(value, Array) else None
        is_whole = not array or not any(step % array.dtype.itemsize for step in array.strides)
        rank, order, is_read_only = numba_type.ndim, numba_type.layout, not numba_type.mutable
        return mlir_types.Array(element, rank, order, is_read_only, aligned=is_whole)
    return Passed(numba_type) if isinstance(kind := to_mlir(numba_type), Opaque) else kind


def _add(parameters: Parameters, kind: Type, value: object, target: Target) -> None:
    if isinstance(kind, mlir_types.BaseTuple):
        for item_kind, item in zip(kind, value, strict=True):  # type: ignore[call-overload]
            _add(parameters, item_kind, item, target)
    elif isinstance(kind, mlir_types.Array):  # A memref has two addresses and an offset first.
        array, unit = layout.array_of(value), ArrayStorageLayout(kind).unit_bytes
        parameters.add_address(array)
        parameters.add_address(array)
        for number in (0, *array.shape, *(step // unit for step in array.strides)):
            parameters.add_constant(number.to_bytes(8, "little", signed=True))
    elif kind != mlir_types.none:  # The rest are one parameter each, which may be a struct.
        first = len(parameters.positions)
        if isinstance(kind, Passed):
            parameters.add_constant(bytes(8))
        layout.add(parameters, type_of(value), value, target)
        del parameters.positions[first + 1 :]
        if isinstance(kind, Passed):  # A struct's size is a multiple of its alignment.
            parameters.template += bytes(-len(parameters.template) % 8)


@functools.lru_cache(maxsize=1024)
def _compiled(kernel: MLIRDispatcher, kinds: tuple[Type, ...], cc: Architecture) -> MLIRDispatcher:
    """Return a copy of the kernel that is compiled for just these types and this architecture."""
    chip = tools.format_arch(cc)
    copy = MLIRDispatcher(kernel.py_func, kernel.targetoptions | {"chip": chip})

    def capability(as_type: type = str) -> object:
        return cc[:2] if as_type is tuple else chip

    # The compiler asks for the current GPU's capability, even where there is none.
    with global_compiler_lock, mock.patch.object(tools, "get_gpu_compute_capability", capability):
        copy.compile(kinds)
    return copy


# Each new shape has a plan of its own, and those plans share one loaded module.
_loaded = functools.lru_cache(maxsize=1024)(stored.kernel_of)


def _kinds(kernel: MLIRDispatcher, args: Sequence[object]) -> tuple[Type, ...]:
    if kernel.targetoptions.get("device"):
        raise TypeError(f"kernel must be a @cuda.jit kernel, not {kernel!r}")
    check_count(kernel.__name__, inspect.signature(kernel.py_func), args)
    return tuple(_parameter_type(type_of(value), value) for value in args)


class _Specialised(ForeignKernel):
    def __init__(self, kernel: MLIRDispatcher, args: Sequence[object], target: Target) -> None:
        self.name, self._kinds, self._target = kernel.__name__, _kinds(kernel, args), target
        if target.is_emulated:
            return
        compiled = _compiled(kernel, self._kinds, architecture_for(target.capability))
        result = compiled.overloads[self._kinds]
        # The metadata's own name counts an argument of None, and the kernel's symbol does not.
        passed = [kind for kind in self._kinds if kind != mlir_types.none]
        self._symbol = tools.generate_mangled_name(result.fndesc.qualname, passed)
        self._cubin = bytes(result.metadata["cubin"])
        for key, need in _NEEDS.items():
            if result.metadata.get(key):
                raise TypeError(f"{self.name} needs {need}, which only kernel[grid, block] gives")

    def __repr__(self) -> str:
        return f"numba-cuda-mlir kernel {self.name}; run it on a GPU, or use numba.cuda.jit"

    def _values_of(self, args: Sequence[object]) -> tuple[object, ...]:
        return tuple(args)

    def _parameters_for(self, args: Sequence[object]) -> Parameters:
        parameters = Parameters()
        for kind, value in zip(self._kinds, args, strict=True):
            _add(parameters, kind, value, self._target)
        return parameters

    def _load(self) -> object:
        return _loaded(self._symbol, self._cubin)


def _needs_its_own_launcher(kernel: MLIRDispatcher) -> bool:
    return bool(kernel.extensions or kernel.targetoptions.get("debug") or not kernel._can_compile)


def _assemble(
    kernel: MLIRDispatcher, args: Sequence[object], cc: Architecture
) -> assembly.Assembly:
    kinds = _kinds(kernel, args)
    compiled = _compiled(kernel, kinds, cc)
    ptx = compiled.overloads[kinds].metadata["ptx"] or compiled.inspect_lto_ptx(kinds)
    ptx = ptx.rstrip("\0")
    return assembly.assemble_ptx(ptx, cc, kernel.targetoptions.get("max_registers"))


COMPILER = OtherCompiler(_Specialised, _assemble, _needs_its_own_launcher)


def _is_devkits(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_devkits, value))
    return isinstance(value, (Composite, Constant))


def launch_plainly(original: Callable[..., object], call: _ArgMarshaller, *args: object) -> object:
    """Run `kernel[grid, block](*args)`, through `dk.launch` if an argument is devkit's own."""
    if not _is_devkits(args):
        return original(call, *args)
    kernel, given = call._dispatcher, call._available_launch_config
    if given["cluster"] or _needs_its_own_launcher(kernel):
        raise TypeError(
            f"{kernel.__name__} cannot take epilogs, vectors or quantised arrays, as it has "
            "a signature, extensions, a cluster or debug=True; use numba.cuda.jit for that"
        )
    stream, shared = call._launch_stream or None, given["sharedmem"] or 0
    launch(kernel, given["grid"], given["block"], *args, stream=stream, shared=shared)
    return None
