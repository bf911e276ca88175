"""What one complex number of ours does because Numba's own does it."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from ..codegen.define import Plan, extend, plan_call
from ..codegen.models import unpack
from ..compat import BaseContext, lowering_registry, types
from ..core.types import Complex, Vector
from .arithmetic import compute
from .complex_math import is_nonzero
from .construct import ClassType

# NumPy orders complex numbers by their real parts first. Vectors of them have no order.
_ORDERING = "maximum minimum fmax fmin less less_equal greater greater_equal"
_OTHERS = "array_equal count_nonzero finfo iscomplexobj isrealobj isscalar sinc"
LEFT_TO_NUMBA = f"{_ORDERING} {_OTHERS}".split()


def _as_numbas(function: Callable[..., object], *given: types.Type) -> Plan | None:
    """Plan a call with Numba's complex numbers in place of ours."""
    if any(isinstance(t, Vector) for t in given):
        return None
    theirs = (t.format.widened.scalar if isinstance(t, Complex) else t for t in given)
    return plan_call(function, *theirs)


def beside_arrays(function: Callable[..., object], *given: types.Type) -> Plan | None:
    """Leave to Numba a call that also has an array, such as a ufunc's output."""
    has_array = any(isinstance(t, types.Array) for t in given)
    return _as_numbas(function, *given) if has_array else None


@lowering_registry.lower_cast(Complex, types.Boolean)
def _to_boolean(
    context: BaseContext, builder: ir.IRBuilder, source: Complex, target: types.Type, z: ir.Value
) -> ir.Value:
    return is_nonzero(unpack(builder, source, z)).lanes()[0]


for _function in (bool, operator.truth):
    extend(_function, Complex)(lambda z: Plan(types.boolean, lambda z: z.cast(types.boolean)))
extend(operator.not_, Complex)(
    lambda z: Plan(types.boolean, lambda z: compute("invert", is_nonzero(z.registers())))
)
extend(type, Complex)(lambda z: Plan(ClassType(z)))
extend(operator.contains, Complex)(partial(beside_arrays, operator.contains))
extend(isinstance, Complex)(partial(_as_numbas, isinstance))
for _name in LEFT_TO_NUMBA:
    extend(getattr(np, _name), Complex)(partial(_as_numbas, getattr(np, _name)))
