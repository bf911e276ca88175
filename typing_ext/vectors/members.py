"""The attributes and methods of vectors and complex numbers, and how they print."""

import re
from collections.abc import Callable

from llvmlite import ir

from ..codegen.define import Operation, Plan, Rule, Value, attributes
from ..codegen.models import unpack
from ..codegen.registers import Registers, complex_part, make_complex
from ..compat import BaseContext, types
from ..compat.extensions import PrintedValue, add_printer
from ..core.errors import refuse
from ..core.formats import Float8
from ..core.types import Complex, Packed, Vector, named_format, shaped_like
from .arithmetic import compute
from .construct import ClassType, type_attribute
from .convert import convert
from .lanes import REDUCTIONS, read_lanes
from .rearrange import plan_bitcast, plan_pick, replace


def astype(v: Packed, dtype: types.Type) -> Plan:
    is_whole_class = isinstance(dtype, ClassType) and dtype.instance.count == v.count
    format = dtype.instance.format if is_whole_class else named_format(dtype)
    return Plan(shaped_like(format, v), lambda v, _: convert(v.registers(), format))


def conjugate(z: Packed) -> Plan:
    def emit(z: Value) -> Registers:
        real, imaginary = (complex_part(z.registers(), which) for which in (0, 1))
        return make_complex(real, compute("neg", imaginary))

    return Plan(z, emit)


def part(z: Packed, which: int) -> Plan:
    format = z.format.real if isinstance(z, Vector) else z.format.real.widened
    return Plan(
        shaped_like(format, z), lambda z: convert(complex_part(z.registers(), which), format)
    )


def named_lanes(v: Vector, name: str) -> Plan:
    places = ["xyzw".index(letter) for letter in name]
    if max(places) >= v.count:
        raise refuse(f"{v} has no lane .{'xyzw'[max(places)]}")
    if len(places) > 1:
        return plan_pick(f".{name}", v, places)
    return Plan(v.lane_type, lambda v: read_lanes(v.registers())[places[0]])


def _methods(**rules: Rule) -> dict[str, Operation]:
    return {name: Operation(rule, is_method=True) for name, rule in rules.items()}


_OF_ALL = _methods(astype=astype, view=plan_bitcast)
_OF_VECTORS = _OF_ALL | _methods(replace=replace, **REDUCTIONS)
_OF_NUMBERS = _OF_ALL | _methods(item=lambda z: Plan(z, lambda z: z.llvm))
_OF_COMPLEX = _methods(conjugate=conjugate, conj=conjugate)


@attributes(Packed)
def _member(v: Packed, name: str) -> Plan | Operation:
    parts = {"real": 0, "imag": 1} | ({"x": 0, "y": 1} if isinstance(v, Complex) else {})
    if v.format.part and name in parts:
        return part(v, parts[name])
    if isinstance(v, Vector) and re.fullmatch("[xyzw]+", name):
        return named_lanes(v, name)
    methods = (_OF_VECTORS if isinstance(v, Vector) else _OF_NUMBERS) | (
        _OF_COMPLEX if v.format.part else {}
    )
    found = type_attribute(v, name) or methods.get(name)
    if found is None:
        raise refuse(f"{v} has no attribute .{name}")
    return found


def _print(
    print_item: Callable[..., PrintedValue],
    numba_type: types.Type,
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
) -> PrintedValue:
    v = unpack(builder, numba_type, value)
    numbers = v.components() if v.format.part else v
    if len(lanes := read_lanes(numbers)) > 32:
        raise refuse(f"a GPU prints at most 32 numbers at once, and {numba_type} has {len(lanes)}")
    items = [print_item(numbers.format.widened.scalar, context, builder, lane) for lane in lanes]
    texts = ["(%f%+fj)"] * v.count if v.format.part else [text for text, _ in items]
    text = f"{numba_type}({', '.join(texts)})" if isinstance(numba_type, Vector) else texts[0]
    return text, [x for _, values in items for x in values]


add_printer(Packed, _print)
add_printer(Float8, _print)
