"""A kernel's parameters: constant bytes, and bindings that name what each run fills in."""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from typing_ext.compat import types
from typing_ext.core.formats import format_of_scalar
from typing_ext.memory.operands import PYTHON_FLOAT, OperandArray, Slot
from typing_ext.tensor_cores.kernel_notes import DESCRIPTOR_ALIGNMENT, DESCRIPTOR_BYTES, Descriptor
from typing_ext.vectors.classes import as_words, is_launched_as_words

from ..arrays.array import Array, Buffer, Scalar
from ..arrays.trees import Composite
from ..device.target import Target
from . import descriptors

Encoder = Callable[[Any], bytes]
Values = Mapping[Buffer, Any]  # These are each array's base address, and each scalar itself.
_INT64, _ADDRESS = struct.Struct("q").pack, struct.Struct("Q").pack


class Binding(NamedTuple):
    """The parameter at `position` is `encode(source + offset)`, or `encode(source)` for a scalar.

    With no `encode`, it is the address itself.
    """

    position: int
    source: Buffer
    offset: int | None
    encode: Encoder | None


class Access(NamedTuple):
    """An array that a kernel gets, with the number of its pointer among the parameters."""

    array: Array
    number: int
    slot: Slot | None


@dataclass
class Parameters:
    """The parameters in the driver's layout. `positions` has the start of each in `template`."""

    template: bytearray = field(default_factory=bytearray)
    positions: list[int] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    has_descriptors: bool = False

    def add_constant(self, data: bytes, alignment: int = 0) -> None:
        self.template += bytes(-len(self.template) % (alignment or len(data)))
        self.positions.append(len(self.template))
        self.template += data

    def add_scalar(self, value: object, size: int, encode: Encoder, alignment: int = 0) -> None:
        """Add a `Scalar`, which each run encodes, or a number that is part of the plan."""
        self.add_constant(bytes(size) if isinstance(value, Scalar) else encode(value), alignment)
        if isinstance(value, Scalar):
            self.bindings.append(Binding(self.positions[-1], value.owner, None, encode))

    def add_address(
        self, array: Array, slot: Slot | None = None, encode: Encoder | None = None, size: int = 8
    ) -> None:
        self.accesses.append(Access(array, len(self.positions), slot))
        self.add_constant(bytes(size), min(size, DESCRIPTOR_ALIGNMENT))
        self.bindings.append(Binding(self.positions[-1], array.owner, array.address, encode))

    def bound(self, values: Values) -> bytearray:
        """Return the bytes of all the parameters, for one run."""
        packed = self.template.copy()
        for position, source, offset, encode in self.bindings:
            value = values[source] if offset is None else values[source] + offset
            data = (encode or _ADDRESS)(value)
            packed[position : position + len(data)] = data
        return packed


class Converted(Composite):
    """An argument that a kernel's extension has turned into `value`, of the type `launched`."""

    def __init__(self, declared: types.Type, launched: types.Type, value: object) -> None:
        self.declared, self.launched, self.value = declared, launched, value

    @property
    def _parts(self) -> tuple[Any, ...]:
        return (self.declared, self.launched), self.value

    @classmethod
    def _of_parts(cls, description: tuple[types.Type, types.Type], value: object) -> "Converted":
        return cls(*description, value)

    @property
    def _numba_type_(self) -> types.Type:
        return self.declared


def _encoders(numba_type: types.Type, is_exact: bool = False) -> list[tuple[int, Encoder]]:
    """Return the size and encoder of each parameter that a scalar of this type becomes."""
    if numba_type == PYTHON_FLOAT:
        return [(4, lambda x: bytes(ctypes.c_float(x))), (8, struct.Struct("d").pack)]
    if is_launched_as_words(numba_type):
        words = as_words(numba_type, 0)
        return [
            (words.itemsize, lambda x, i=i: as_words(numba_type, x)[i].tobytes())  # type: ignore[misc]
            for i in range(len(words))
        ]
    if isinstance(numba_type, types.Complex):
        ((size, encode),) = _encoders(numba_type.underlying_float)
        return [(size, lambda z: encode(z.real)), (size, lambda z: encode(z.imag))]
    if isinstance(numba_type, (types.NPDatetime, types.NPTimedelta)):
        return [(8, lambda x: x.view(np.int64).tobytes())]
    if isinstance(numba_type, types.CPointer):
        return [(8, lambda x: _ADDRESS(int(x)))]
    if isinstance(numba_type, types.EnumMember):
        ((size, encode),) = _encoders(numba_type.dtype)
        return [(size, lambda member: encode(member.value))]
    if (format := format_of_scalar(numba_type)) is None:
        raise TypeError(f"a kernel cannot take an argument of type {numba_type}")
    dtype, size = format.dtype, format.dtype.itemsize
    if is_exact and not format.is_narrow_float:
        return [(size, struct.Struct(dtype.char).pack)]
    if format.is_integer:  # An explicit signature wraps an integer that is too large, as C does.
        return [(size, lambda n: (int(n) % 256**size).to_bytes(size, "little"))]
    return [(size, lambda x: np.array(x, dtype).tobytes())]


_cached_encoders = functools.lru_cache(maxsize=256)(_encoders)


def array_of(value: object) -> Array:
    if isinstance(value, (cuda.In, cuda.Out)):
        array = array_of(value.value)
        return replace(array, writable=False) if isinstance(value, cuda.In) else array
    assert isinstance(value, Array)
    return value


def add(parameters: Parameters, numba_type: types.Type, value: Any, target: Target) -> None:
    if isinstance(value, Converted):
        add(parameters, value.launched, value.value, target)
    elif isinstance(numba_type, types.Array):  # Numba's layout starts with two null owners.
        array = array_of(value)
        for number in (0, 0, array.size, array.dtype.itemsize):
            parameters.add_constant(_INT64(number))
        parameters.add_address(
            array, numba_type.slot if isinstance(numba_type, OperandArray) else None
        )
        for number in (*array.shape, *array.strides):
            parameters.add_constant(_INT64(number))
    elif isinstance(numba_type, Descriptor) and not target.is_emulated:
        encode = descriptors.encoder(value, numba_type)
        parameters.add_address(value, None, encode, DESCRIPTOR_BYTES)
        parameters.has_descriptors = True
    elif isinstance(numba_type, (types.Record, Descriptor)):
        parameters.add_address(array_of(value))
    elif isinstance(value, (Composite, tuple)):
        members = value._members() if isinstance(value, Composite) else value
        for member_type, member in zip(numba_type, members, strict=True):
            add(parameters, member_type, member, target)
    else:
        is_exact = isinstance(value, Scalar) and value.numba_type == numba_type
        for size, encode in _cached_encoders(numba_type, is_exact):
            parameters.add_scalar(value, size, encode)


def parameters_of(
    signature: Sequence[types.Type], args: Sequence[object], target: Target
) -> Parameters:
    """Lay out the arguments of a Numba kernel. Their arrays are specs."""
    parameters = Parameters()
    for numba_type, value in zip(signature, args, strict=True):
        add(parameters, numba_type, value, target)
    return parameters
