"""Vector classes, their constructors, and the casts that Numba inserts."""

import functools
import operator
from typing import Any

import numpy as np
from llvmlite import ir

from .arithmetic import operand
from .compat import lowering_registry, models, register_model, types
from .convert import convert
from .define import Callee, Operation, Plan, Value, declare
from .errors import refuse
from .formats import Float8, Format, format_of_dtype
from .models import pack, unpack
from .registers import Registers
from .types import LANE_COUNTS, Vector, count_of, lane_count, named_format, require_format


def _construct(vector_class: "VectorClassType", *given: Any) -> Plan:
    vector = vector_class.dtype
    for argument in given:
        require_format(f"{vector}()", argument)
    is_broadcast = len(given) == 1 and not isinstance(given[0], Vector)
    lanes_given = sum(map(count_of, given))
    if lanes_given != vector.count and not is_broadcast:
        raise refuse(f"{vector}() takes {vector.count} lanes or one scalar, and got {lanes_given}")

    def emit(_: Value, *values: Value) -> Registers:
        pieces = [operand(value, vector.format, count_of(value.type)) for value in values]
        if len(pieces) == 1:
            return pieces[0].repeated(vector.count)
        lanes = [lane for piece in pieces for lane in piece.lanes()]
        return Registers(pieces[0].builder, vector.format, vector.count, lanes)

    return Plan(vector, emit)


class VectorClassType(Callee, types.DTypeSpec):
    """The type of `dk.float32x4` itself inside a kernel: a constructor, and a dtype."""

    operation = Operation(_construct, is_method=True)

    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        super().__init__(f"class({vector})")

    @property
    def key(self) -> Vector:
        return self.vector

    @property
    def dtype(self) -> Vector:
        return self.vector


register_model(VectorClassType)(models.OpaqueModel)
lowering_registry.lower_constant(VectorClassType)(lambda context, *_: context.get_dummy_value())


class VectorClass:
    """A vector type as users name it. Call it inside a kernel to construct a value."""

    def __init__(self, format: Format, count: int) -> None:
        names = "xyzw"[:count] if count <= 4 else [f"s{i}" for i in range(count)]
        self.size = count
        self.real_dtype = format.dtype
        self.dtype = np.dtype([(name, format.dtype) for name in names], align=True)
        self.numba_type = Vector(format, count)
        self._numba_type_ = VectorClassType(self.numba_type)

    def __repr__(self) -> str:
        return f"devkit.{self.numba_type}"

    def __reduce__(self) -> tuple[Any, ...]:
        return vector, (self.real_dtype.name, self.size)

    def __call__(self, *lanes: Any) -> Any:
        raise TypeError(f"{self.numba_type} values exist inside kernels only")


_vector_class = functools.cache(VectorClass)


def vector(dtype: Any, lanes: int) -> VectorClass:
    """The vector type with 2, 4, 8, 16 or 32 lanes of `dtype`. Works inside kernels too."""
    if not isinstance(lanes, (int, np.integer)) or lanes not in LANE_COUNTS:
        raise ValueError(f"lanes must be 2, 4, 8, 16 or 32, not {lanes!r}")
    return _vector_class(format_of_dtype(dtype), operator.index(lanes))


def _vector_in_kernel(dtype: Any, lanes: Any) -> Plan:
    return Plan(VectorClassType(Vector(named_format(dtype), lane_count(lanes))))


declare(vector, _vector_in_kernel)


def _cast(
    context: Any, builder: ir.IRBuilder, source: Any, target: Any, value: ir.Value
) -> ir.Value:
    if count_of(source) not in (1, count_of(target)):
        raise refuse(f"cannot assign {source} to {target}")
    converted = convert(unpack(builder, source, value), require_format("assignment", target))
    return pack(target, converted.repeated(count_of(target)))


for _scalar in (types.Number, types.Boolean, Float8):
    for _pair in {(_scalar, Vector), (_scalar, Float8), (Float8, _scalar)}:
        lowering_registry.lower_cast(*_pair)(_cast)
lowering_registry.lower_cast(Vector, Vector)(_cast)
