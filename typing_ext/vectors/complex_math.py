"""Products, quotients, magnitudes and exponentials of complex numbers.

Each is a device function on vectors of real and imaginary parts, whose operands are a + bi and c +
di. complex32 computes in float32.
"""

import cmath
import functools
from collections.abc import Callable

from ..codegen.define import DeviceFunction, Plan, Value, extend, inlined, plan_call, specialised
from ..codegen.registers import Registers, complex_part, make_complex
from ..compat import types
from ..core import hints
from ..core.formats import Format
from ..core.types import Complex, Vector, meet, require_format, shaped_like
from .arithmetic import COMPLEX_RULES, fma, operand
from .convert import convert
from .functions import FUNCTIONS
from .masks import where

Parts = tuple[hints.Vector, hints.Vector]  # real, then imaginary
exp, cos, sin, hypot = (FUNCTIONS[name] for name in ("exp", "cos", "sin", "hypot"))


@inlined
def _product(a: hints.Vector, b: hints.Vector, c: hints.Vector, d: hints.Vector) -> Parts:
    return fma(a, c, -(b * d)), fma(a, d, b * c)


@functools.cache
def _quotient(format: Format) -> DeviceFunction:
    """Make a division by Smith's method, on operands scaled away from both ends of the range."""
    huge, boost = float(format.limits.max) / 2, 2.0 ** (2 * format.limits.nmant + 4)
    tiny = float(format.limits.tiny) * boost

    @inlined
    def scale_for(x: hints.Vector, y: hints.Vector) -> hints.Vector:
        size = max(abs(x), abs(y))  # type: ignore[call-overload]
        return where(size > huge, 0.25, where(size < tiny, boost, size.dtype(1)))

    def quotient(a: hints.Vector, b: hints.Vector, c: hints.Vector, d: hints.Vector) -> Parts:
        above, below = scale_for(a, b), scale_for(c, d)
        # Multiplying both by -i makes the divisor's real part the larger.
        turn = abs(c) < abs(d)
        a, b = where(turn, b, a) * above, where(turn, -a, b) * above
        c, d = where(turn, d, c) * below, where(turn, -c, d) * below
        ratio = where(c == 0, d, d / c)
        size, undo = fma(d, ratio, c), below / above
        return fma(b, ratio, a) / size * undo, fma(-a, ratio, b) / size * undo

    return inlined(quotient)


@inlined
def _exponential(a: hints.Vector, b: hints.Vector) -> Parts:
    # exp(a) may overflow where its product with a sine does not.
    is_large = a > 80
    first = exp(where(is_large, a * 0.5, a))
    second = where(is_large, first, 1)
    return first * cos(b) * second, where(b == 0, b, first * sin(b) * second)  # type: ignore[comparison-overlap]


_magnitude = inlined(lambda a, b: hypot(a, b))
_times_real = inlined(lambda a, b, c, d: (a * c, b * c))
_real_times = inlined(lambda a, b, c, d: (a * c, a * d))
_over_real = inlined(lambda a, b, c, d: (a / c, b / c))


def _by_parts(body_for: Callable[[Format], DeviceFunction], *operands: types.Type) -> Plan:
    """Plan a call that passes each operand as a vector of real and one of imaginary parts."""
    format, count = meet("", *operands)
    wide = format.widened
    part = Vector(wide.real, count)
    call = plan_call(body_for(wide.real), *[part] * (2 * len(operands)))
    is_real = call.result == part

    def emit(*values: Value) -> Registers:
        numbers = [convert(operand(value, format, count), wide) for value in values]
        parts = [values[0].beside(part, complex_part(z, i)) for z in numbers for i in (0, 1)]
        result = values[0].beside(call.result, call.emit(*parts))
        if is_real:
            return result.registers()
        return convert(make_complex(*(item.registers() for item in result.items())), format)

    return Plan(shaped_like(wide.real if is_real else format, *operands), emit)


def _is_real(numba_type: types.Type) -> bool:
    return not require_format("", numba_type).part


def _multiply(a: types.Type, b: types.Type) -> Plan:
    body = _real_times if _is_real(a) else _times_real if _is_real(b) else _product
    return _by_parts(lambda _: body, a, b)


COMPLEX_RULES.update(
    mul=_multiply,
    div=lambda a, b: _by_parts((lambda _: _over_real) if _is_real(b) else _quotient, a, b),
    abs=lambda z: _by_parts(lambda _: _magnitude, z),
    exp=lambda z: _by_parts(lambda _: _exponential, z),
)
extend(cmath.exp, Complex)(COMPLEX_RULES["exp"])


@specialised
def multiply_add(a: Vector, b: Vector, c: Vector) -> DeviceFunction:
    """Return a * b + c for vectors of one type, real or complex, using fused multiply-adds."""
    if not c.format.part:
        return lambda a, b, c: fma(a, b, c)

    def by_parts(a: hints.Vector, b: hints.Vector, c: hints.Vector) -> hints.Vector:
        real = fma(a.real, b.real, fma(-a.imag, b.imag, c.real))
        return c.dtype(real, fma(a.real, b.imag, fma(a.imag, b.real, c.imag)))

    return by_parts
