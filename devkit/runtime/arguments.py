"""From Python arguments to Numba types, and on to a kernel's flat list of parameters."""

import inspect
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.compat import (
    CUDADispatcher,
    NumbaError,
    from_dtype,
    kernels,
    typeof,
    types,
)
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import format_of_scalar
from typing_ext.memory.bundle import Bundle
from typing_ext.memory.operands import OperandArray
from typing_ext.memory.regular import RegularArray
from typing_ext.tensor_cores.kernel_notes import Descriptor
from typing_ext.vectors.classes import ELEMENT_TYPES, as_words, is_launched_as_words

from . import arrays
from .arrays import Array

# A parameter is a struct code and its value. Arrays stay whole until they have been staged.
Parameter = tuple[Any, Any]
_NUMBAS_HINTS = cuda.In, cuda.Out, cuda.InOut
_INTEGER_CODES = {8: "B", 16: "H", 32: "I", 64: "Q"}


def element_type(dtype: np.dtype[Any]) -> Any:
    try:
        return ELEMENT_TYPES.get(dtype) or from_dtype(
            dtype if dtype.isnative else dtype.newbyteorder("=")
        )
    except (NumbaError, NotImplementedError):
        raise DTypeError(f"kernels cannot take arrays of {dtype}") from None


def _as_array(value: Any) -> Array | None:
    if isinstance(value, _NUMBAS_HINTS):
        array = _as_array(value.value)
        return replace(array, writable=False) if array and isinstance(value, cuda.In) else array
    if isinstance(value, np.void):
        return arrays.of_numpy(np.asarray(value))
    return arrays.describe(value)


def type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(item) for item in value], type(value))
    if isinstance(value, _NUMBAS_HINTS):
        return type_of(value.value)
    if hasattr(value, "_parts"):  # typeof would hide the reason for a refusal.
        return value._numba_type_
    array = arrays.describe(value)
    if array is None or isinstance(value, kernels.DeviceRecord):
        try:
            return typeof(value)
        except (NumbaError, ValueError):
            raise TypeError(
                f"a kernel cannot take a value of type {type(value).__name__}"
            ) from None
    dtype, rank, is_read_only = element_type(array.dtype), len(array.shape), not array.writable
    if array.layout == "regular":
        return RegularArray(dtype, rank, is_read_only)
    layout = array.layout or next(filter(array.is_contiguous, "CF"), "A")
    return types.Array(dtype, rank, layout, readonly=is_read_only)


def parameter_types(kernel: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(kernel, CUDADispatcher) or kernel.targetoptions.get("device"):
        raise TypeError(f"kernel must be a @cuda.jit kernel, not {kernel!r}")
    names = inspect.signature(kernel.py_func).parameters
    if len(args) != len(names):
        raise TypeError(
            f"{kernel.__name__} takes {len(names)} arguments ({', '.join(names)}), "
            f"and got {len(args)}"
        )
    return kernels.parameter_types(kernel, tuple(map(type_of, args)))


def scalars_are_exact(parameters: Sequence[Any], args: Sequence[Any]) -> bool:
    pairs = zip(parameters, args, strict=True)
    return all(isinstance(t, types.Array) or t == type_of(arg) for t, arg in pairs)


def require_writable_if_written(numba_type: Any, array: Array) -> None:
    """Operands are typed as writable whatever they are, so the compiler cannot check this."""
    if not array.writable and numba_type.slot.is_written:
        raise ValueError(f"{numba_type.slot} is written to, but the array is read-only")


def _scalar(numba_type: Any, value: Any) -> list[Parameter]:
    if is_launched_as_words(numba_type):
        words = as_words(numba_type, value)
        return [(_INTEGER_CODES[8 * words.itemsize], word) for word in words.tolist()]
    if isinstance(numba_type, types.Complex):
        parts = (value.real, value.imag)
        return [p for part in parts for p in _scalar(numba_type.underlying_float, part)]
    if isinstance(numba_type, (types.NPDatetime, types.NPTimedelta)):
        return [("q", int(value.view(np.int64)))]
    if isinstance(numba_type, types.CPointer):
        return [("Q", int(value))]
    if isinstance(numba_type, types.EnumMember):
        return _scalar(numba_type.dtype, value.value)
    format = format_of_scalar(numba_type)
    if format is None:
        raise TypeError(f"a kernel cannot take an argument of type {numba_type}")
    if format.is_integer:
        code, lowest = _INTEGER_CODES[format.bits], int(format.limits.min)
        wrapped = (int(value) - lowest) % 2**format.bits + lowest
        return [(code.lower() if lowest else code, wrapped)]
    typed = np.array(value, format.dtype)
    if format.is_narrow_float:
        return [(_INTEGER_CODES[format.bits], typed.view(f"u{typed.itemsize}").item())]
    return [(format.dtype.char, typed.item())]


@dataclass(frozen=True)
class Call:
    """The arguments of one launch, flattened. `cleanups` run after it."""

    leaves: list[Parameter]
    cleanups: list[Any]
    operands: list[tuple[Any, Array]]

    def check_operands(self) -> None:
        """After compiling, which finds out what the stages write."""
        for numba_type, array in self.operands:
            require_writable_if_written(numba_type, array)

    @property
    def arrays(self) -> list[Array]:
        return [value for _, value in self.leaves if isinstance(value, Array)]

    def moved(self, moves: dict[Array, Array]) -> "Call":
        leaves = [(code, moves.get(v, v) if isinstance(v, Array) else v) for code, v in self.leaves]
        return replace(self, leaves=leaves)

    def parameters(self) -> Iterator[tuple[str, Any, bool]]:
        """Each code and value, and whether it may change while shapes and types stay."""
        for code, value in self.leaves:
            if code == "array":  # Numba's layout: two null owners first
                yield from (("q", n, False) for n in (0, 0, value.size, value.dtype.itemsize))
                yield "Q", value.address, True
                yield from (("q", n, False) for n in (*value.shape, *value.strides))
            elif code == "constant":
                yield f"{len(value)}s", value, False
            elif isinstance(value, Array):  # a record, a C pointer or a descriptor
                yield "Q", value.address, True
            else:
                yield code, value, True

    def descriptors(self) -> Iterator[tuple[int, Array, int]]:
        """For each tensor map, its place among the parameters, its array and its box's rows."""
        place = 0
        for leaf in self.leaves:
            if isinstance(leaf[0], Descriptor):
                yield place, leaf[1], leaf[0].rows
            place += len(list(Call([leaf], [], []).parameters()))

    def packed(self) -> bytes:
        parameters = list(self.parameters())
        return struct.pack("".join(p[0] for p in parameters), *(p[1] for p in parameters))


def flatten(kernel: Any, parameters: Sequence[Any], args: Sequence[Any], stream: Any = 0) -> Call:
    """No recursive closure does this: its cycle would keep the arrays until a collection."""
    call = Call([], [], [])
    pending = list(zip(parameters, args, strict=True))[::-1]
    while pending:
        numba_type, value = pending.pop()
        for extension in reversed(kernel.extensions or ()):
            numba_type, value = extension.prepare_args(
                numba_type, value, stream=stream, retr=call.cleanups
            )
        if isinstance(numba_type, types.BaseTuple):
            items = value._parts() if isinstance(numba_type, Bundle) else value
            pending += list(zip(numba_type, items, strict=True))[::-1]
        elif isinstance(numba_type, (types.Array, types.Record)):
            array = _as_array(value)
            assert array is not None
            if isinstance(numba_type, OperandArray):
                call.operands.append((numba_type, array))
            call.leaves.append(
                ("array" if isinstance(numba_type, types.Array) else "record", array)
            )
        elif isinstance(numba_type, Descriptor):
            call.leaves.append((numba_type, _as_array(value)))
        else:
            call.leaves.extend(_scalar(numba_type, value))
    return call
