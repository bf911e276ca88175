"""Straight code from a table, for a loop that is too large for NVVM to unroll."""

from collections.abc import Sequence

from ..codegen.define import DeviceFunction, Plan, Value, device_function, plan_call
from ..codegen.softfloat import I64
from ..compat import types


def for_each_row(function: DeviceFunction, rows: Sequence[Sequence[int]]) -> DeviceFunction:
    """Return a device function of `x` that calls `function(x, *row)` for each row in turn."""

    def call_for_each_row(x: types.Type) -> Plan:
        call = plan_call(function, x, *[types.int64] * len(rows[0]))

        def emit(x: Value) -> None:
            for row in rows:
                call.emit(x, *(x.beside(types.int64, I64(int(number))) for number in row))

        return Plan(types.none, emit)

    return device_function(call_for_each_row)
