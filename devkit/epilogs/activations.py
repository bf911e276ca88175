"""The activations, each of which is both an epilog stage and a device function.

Float32 and narrower lanes take the forms below, on the hardware's exp2 and reciprocal. Float64
lanes take the textbook form, on libdevice.
"""

import math
from collections.abc import Callable

from typing_ext.codegen.define import inlined
from typing_ext.core.hints import Vector
from typing_ext.language.epilog import Stage
from typing_ext.vectors.arithmetic import fma, maximum, minimum
from typing_ext.vectors.duals import differentiable
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.masks import where
from typing_ext.vectors.pointwise import pointwise

from .. import approx
from .chain import Epilog, Step, bind

_LOG2_E = math.log2(math.e)
LINEAR = math.sqrt(2 / math.pi)  # GELU's tanh takes LINEAR x + CUBIC x^3
CUBIC = 0.044715 * LINEAR
# Products with a sigmoid clamp x here, so that -inf gives 0 and not -inf * 0.
_LOWEST = -1e30
_FLAT_BEYOND = 1e4  # Every slope has long reached 0 or 1 there, and nothing overflows yet.
_PEAK = 1 / math.sqrt(2 * math.pi)  # This is the normal density at 0.
clamp, erf, exp = (FUNCTIONS[name] for name in ("clamp", "erf", "exp"))
_USAGE = """

It is an epilog stage, and inside a kernel also a function of a real scalar or vector.

Example:
    y = dk.apply(x, dk.bias(b) | dk.{})
"""


def _activation(
    slope: Callable[[Vector, Vector, Vector], Vector],
    double: Callable[[float], float] | None = None,
) -> Callable[[Callable[[Vector], Vector]], Epilog]:
    """Make a stage of the decorated function of float32 lanes, and of its float64 form.

    `slope(t, y, x)` returns t times the derivative at x, where the value is y.
    """

    def define(single: Callable[[Vector], Vector]) -> Epilog:
        name = single.__name__
        rule = differentiable(pointwise(name, single, double), slope)
        stage = Stage(name, rule, is_pointwise=True, is_builtin=True)
        activation = bind(Step.of(stage))
        activation.__doc__ = f"{single.__doc__}{_USAGE.format(name)}"
        return activation

    return define


@inlined
def _times_sigmoid(x: float, argument: float) -> float:
    return 0.0 if x < _LOWEST else x / (1.0 + math.exp(-argument))


def _gelu_tanh_double(x: float) -> float:
    return _times_sigmoid(x, 2.0 * x * (LINEAR + CUBIC * x * x))


@inlined
def _gated_slope(x: Vector, argument: Vector, steepness: Vector) -> Vector:
    """Return the derivative of x * sigmoid(argument), where the argument's own is `steepness`."""
    return sigmoid(argument) * fma(x * sigmoid(-argument), steepness, 1.0)


@inlined
def silu_slope(z: Vector) -> Vector:
    x = clamp(z, -_FLAT_BEYOND, _FLAT_BEYOND)
    return _gated_slope(x, x, 1.0)


@inlined
def gelu_slope(z: Vector) -> Vector:
    x = clamp(z, -_FLAT_BEYOND, _FLAT_BEYOND)
    return fma(x * _PEAK, exp(x * x * -0.5), fma(erf(x * math.sqrt(0.5)), 0.5, 0.5))


@inlined
def gelu_tanh_slope(z: Vector) -> Vector:
    x = clamp(z, -_FLAT_BEYOND, _FLAT_BEYOND)
    return _gated_slope(x, x * fma(x * x, 2 * CUBIC, 2 * LINEAR), fma(x * x, 6 * CUBIC, 2 * LINEAR))


@_activation(lambda t, y, x: where(x <= 0, 0, t))
def relu(x: Vector) -> Vector:
    """Return max(x, 0), keeping NaN."""
    return maximum(x, 0)


@_activation(lambda t, y, x: where((x <= 0) | (x >= 6), 0, t))
def relu6(x: Vector) -> Vector:
    """Return x clamped to [0, 6], keeping NaN."""
    return minimum(maximum(x, 0), 6)


@_activation(lambda t, y, x: t * y * (1 - y), lambda x: 1.0 / (1.0 + math.exp(-x)))
def sigmoid(x: Vector) -> Vector:
    """Return 1 / (1 + exp(-x))."""
    return approx.reciprocal(approx.exp2(x * -_LOG2_E) + 1.0)


@_activation(lambda t, y, x: t * (1 - y) * (1 + y), lambda x: math.tanh(x))
def tanh(x: Vector) -> Vector:
    """Return the hyperbolic tangent of x."""
    square = x * x
    # The quotient cancels near zero, where the series is exact to float32.
    series = fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1.0) * x
    quotient = fma(approx.reciprocal(approx.exp2(x * (2 * _LOG2_E)) + 1.0), -2.0, 1.0)
    return where(square < 0.0625, series, quotient)


@_activation(lambda t, y, x: t * silu_slope(x), lambda x: _times_sigmoid(x, x))
def silu(x: Vector) -> Vector:
    """Return x * sigmoid(x)."""
    return maximum(x, _LOWEST) * approx.reciprocal(approx.exp2(x * -_LOG2_E) + 1.0)


@_activation(
    lambda t, y, x: t * gelu_slope(x),
    lambda x: 0.0 if x < _LOWEST else 0.5 * x * math.erfc(-x / math.sqrt(2.0)),
)
def gelu(x: Vector) -> Vector:
    """Return x times the normal distribution function of x: the exact, erf form of GELU."""
    # gelu(x) = relu(x) - t Phi(-t) for t = |x|, and the polynomial fits log2 Phi(-t).
    t = minimum(abs(x), 16.0)
    p = fma(fma(fma(t, -1.42429394e-06, 5.3450829e-05), t, -0.000868978968), t, 0.0082867872)
    p = fma(fma(fma(fma(p, t, -0.0535730459), t, -0.458770394), t, -1.15116322), t, -1.0)
    return fma(-t, approx.exp2(p), maximum(x, 0))


@_activation(lambda t, y, x: t * gelu_tanh_slope(x), _gelu_tanh_double)
def gelu_tanh(x: Vector) -> Vector:
    """Return the tanh form of GELU, as in cuBLASLt and torch's approximate="tanh"."""
    exponent = x * fma(x * x, -2 * _LOG2_E * CUBIC, -2 * _LOG2_E * LINEAR)
    return maximum(x, _LOWEST) * approx.reciprocal(approx.exp2(exponent) + 1.0)


@_activation(lambda t, y, x: t * gelu_tanh_slope(x), _gelu_tanh_double)
def gelu_tanh_fast(x: Vector) -> Vector:
    """Return gelu_tanh by the hardware's tanh, to about 1e-3 |x|, for 16-bit and FP8 results."""
    half = maximum(x, _LOWEST) * 0.5
    return fma(half, approx.tanh(x * fma(x * x, CUBIC, LINEAR)), half)
