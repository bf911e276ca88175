"""Constructors inside kernels, and the casts that Numba inserts."""

from llvmlite import ir

from ..codegen.define import Callee, Operation, Plan, Value, attributes
from ..codegen.fastmath import writing
from ..codegen.models import pack, unpack
from ..codegen.registers import Registers, concatenate, make_complex
from ..compat import (
    BaseContext,
    builtin_vector_class,
    lowering_registry,
    models,
    register_model,
    types,
)
from ..compat.extensions import extend_scalar_constructors, when_typing_starts
from ..core.errors import refuse
from ..core.formats import Float8
from ..core.types import (
    Complex,
    Packed,
    Vector,
    adopted,
    are_pairs,
    count_of,
    require_format,
    require_real,
)
from .arithmetic import operand
from .convert import convert
from .narrowing import warn_of_narrowed_accumulators


def _converted(value: Registers, source: types.Type, target: types.Type) -> Registers:
    format, count = require_format("assignment", target), count_of(target)
    if are_pairs(source, target):
        pair = convert(value.components() if value.format.part else value, format.real)
        return pair.as_complex() if format.part else pair
    if value.count not in (1, count):
        raise refuse(f"cannot assign {source} to {target}")
    return convert(value, format).repeated(count)


def _construct(class_type: "ClassType", *given: types.Type) -> Plan:
    target = class_type.dtype
    what, format = f"{target}()", target.format
    if len(given) == 1 and are_pairs(given[0], target):
        return Plan(target, lambda _, pair: _converted(pair.registers(), pair.type, target))
    if len(given) == 2 and format.part and {count_of(t) for t in given} <= {1, target.count}:
        is_by_parts = target.count == 1 or any(isinstance(t, Vector) for t in given)
        if is_by_parts and not any(require_format(what, t).part for t in given):
            return Plan(
                target,
                lambda _, *parts: make_complex(
                    *(operand(p, format.real, target.count) for p in parts)
                ),
            )
    for argument in given:
        (require_format if format.part else require_real)(what, argument)
    is_broadcast = len(given) == 1 and not isinstance(given[0], Vector)
    lanes_given = sum(map(count_of, given))
    if lanes_given != target.count and not is_broadcast:
        expected = (
            f"{target.count} lanes or one scalar"
            if isinstance(target, Vector)
            else "two real parts or one number"
        )
        raise refuse(f"{what} takes {expected}, and got {lanes_given}")

    def emit(_: Value, *values: Value) -> Registers:
        pieces = [operand(value, format, count_of(value.type)) for value in values]
        return pieces[0].repeated(target.count) if len(pieces) == 1 else concatenate(*pieces)

    return Plan(target, emit)


class ClassType(Callee, types.DTypeSpec):
    """The type of `dk.float32x4` itself inside a kernel: a constructor, and a dtype."""

    operation = Operation(_construct, is_method=True)

    def __init__(self, instance: Packed) -> None:
        self.instance = instance
        super().__init__(f"class({instance})")

    @property
    def key(self) -> Packed:
        return self.instance

    @property
    def dtype(self) -> Packed:
        return self.instance


register_model(ClassType)(models.OpaqueModel)
lowering_registry.lower_constant(ClassType)(lambda context, *_: context.get_dummy_value())


def type_attribute(instance: Packed, name: str) -> Plan | None:
    """Plan an attribute that a value shares with its class: `size`, `dtype` or `real_dtype`."""
    if name == "size" and isinstance(instance, Vector):
        return Plan(types.IntegerLiteral(instance.count), lambda _: ir.IntType(64)(instance.count))
    plans = {
        "dtype": ClassType(instance),
        "real_dtype": types.NumberClass(instance.format.real.scalar),
    }
    return Plan(plans[name]) if name in plans else None


attributes(ClassType)(lambda class_type, name: type_attribute(class_type.instance, name))


def _cast(
    context: BaseContext,
    builder: ir.IRBuilder,
    source: types.Type,
    target: types.Type,
    value: ir.Value,
) -> ir.Value:
    warn_of_narrowed_accumulators()
    with writing(context, builder, follows_fastmath=False):
        return pack(target, _converted(unpack(builder, source, value), adopted(source), target))


for _scalar in (types.Number, types.Boolean, Float8):
    for _pair in {(_scalar, Packed), (_scalar, Float8), (Float8, _scalar)}:
        lowering_registry.lower_cast(*_pair)(_cast)
for _pair in ((Packed, Packed), (Vector, types.Complex), (Complex, types.Complex)):
    lowering_registry.lower_cast(*_pair)(_cast)
when_typing_starts(lambda: lowering_registry.lower_cast(builtin_vector_class(), Packed)(_cast))
extend_scalar_constructors((Complex, Float8))
