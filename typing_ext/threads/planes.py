"""Treating vectors of any type as *planes*: uint32 vectors that hold one word of every lane."""

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function, plan_call
from ..codegen.registers import Registers
from ..compat import types
from ..core.formats import UINT32
from ..core.types import Vector
from .words import with_words, words_of


@device_function
def map_planes(function: types.Type, data: types.Type, argument: Vector) -> Plan:
    """Replace each plane of `data` by `function(plane, argument)`.

    `data` is a vector with as many lanes as `argument`, or a tuple of any number of them.
    """
    plane = Vector(UINT32, argument.count)
    call = plan_call(function, plane, argument)

    def mapped(data: Value, argument: Value) -> ir.Value:
        builder = data.builder
        if isinstance(data.type, types.BaseTuple):
            items = [mapped(item, argument) for item in data.items()]
            return data.context.make_tuple(builder, data.type, items)
        v, planes = data.registers(), []
        for words in zip(*(words_of(builder, lane) for lane in v.lanes()), strict=True):
            given = data.beside(plane, Registers(builder, UINT32, v.count, words))
            planes.append(data.beside(plane, call.emit(given, argument)).registers().lanes())
        lanes = zip(v.lanes(), zip(*planes, strict=True), strict=True)
        return data.beside(data.type, v.holding([with_words(builder, *x) for x in lanes])).llvm

    return Plan(data, lambda _, data, argument: mapped(data, argument))
