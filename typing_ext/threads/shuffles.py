"""Warp shuffles of any value."""

from collections.abc import Callable

from llvmlite import ir
from numba import cuda

from ..codegen.define import DeviceFunction, Plan, Value, device_function, extend
from ..codegen.softfloat import I1, I32, call
from ..compat import types
from ..core import signatures
from ..core.errors import refuse
from ..core.formats import Float8
from ..core.signatures import called_as
from ..core.types import Packed
from .words import map_words, require_plain_data

WHOLE_WARP = 0xFFFFFFFF
_MODES = {"shuffle": 0, "shuffle_up": 1, "shuffle_down": 2, "shuffle_xor": 3}


def _plan_shuffle(
    name: str, value: types.Type, lane: types.Type, mask: types.Type, width: int = 32
) -> Plan:
    require_plain_data(f"{name}()", value)
    if not (isinstance(lane, types.Integer) and isinstance(mask, types.Integer)):
        raise refuse(f"{name}() takes an integer lane and mask")

    def emit(value: Value, lane: Value, mask: Value) -> ir.Value:
        builder, pair = value.builder, ir.LiteralStructType([I32, I1])
        before = mask.cast(types.uint32), I32(_MODES[name])
        bounds = (32 - width) << 8 | (0 if name == "shuffle_up" else 31)
        after = lane.cast(types.int32), I32(bounds)

        def shuffled(word: ir.Value) -> ir.Value:
            result = call(builder, "llvm.nvvm.shfl.sync.i32", pair, *before, word, *after)
            return builder.extract_value(result, 0)

        return map_words(builder, value.llvm, shuffled)

    return Plan(types.unliteral(value), emit)


def in_groups_of(width: int, name: str) -> DeviceFunction:
    """Make the shuffle `name` for a warp that is divided into groups of `width` lanes."""

    def shuffle_in_group(value: types.Type, lane: types.Type, mask: types.Type) -> Plan:
        return _plan_shuffle(name, value, lane, mask, width)

    return device_function(shuffle_in_group)


def _define_shuffle(name: str, numbas_own: Callable[..., object], source: str) -> DeviceFunction:
    """Make one of devkit's shuffles, and extend Numba's own to the types that it refuses."""

    def rule(value: types.Type, lane: types.Type, mask: types.Type = WHOLE_WARP) -> Plan:
        return _plan_shuffle(name, value, lane, mask)

    def for_what_numba_refuses(
        mask: types.Type, value: types.Type, lane: types.Type
    ) -> Plan | None:
        if value in (types.float32, types.float64) or isinstance(value, types.Integer):
            return None
        plan = rule(value, lane, mask)
        return Plan(plan.result, lambda mask, value, lane: plan.emit(value, lane, mask))

    extend(numbas_own, (Packed, Float8, types.Float, types.Complex, type(types.bfloat16)))(
        for_what_numba_refuses
    )
    rule.__name__ = name
    rule.__doc__ = f"""Return the `value` that the warp's thread {source} holds.

    Args:
        value: A number, a vector or a tuple of them.
        lane: An integer from 0 to 31, which may differ between threads.
        mask: A bit for each thread of the warp that makes this call. The default is all of them.
    """
    return device_function(rule)


_as_shuffle = called_as(signatures.shuffle)
shuffle = _as_shuffle(_define_shuffle("shuffle", cuda.shfl_sync, "`lane`"))
shuffle_up = _as_shuffle(_define_shuffle("shuffle_up", cuda.shfl_up_sync, "`lane` before this one"))
shuffle_down = _as_shuffle(
    _define_shuffle("shuffle_down", cuda.shfl_down_sync, "`lane` after this one")
)
shuffle_xor = _as_shuffle(_define_shuffle("shuffle_xor", cuda.shfl_xor_sync, "`laneid ^ lane`"))
