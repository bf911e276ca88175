"""The derivative of each lane-wise function, as a table.

An entry has a `duals.Partial` for each argument, whose tangent is `t`. `y` is the result.
"""

import math

import numpy as np

from ..codegen.define import DeviceFunction, inlined
from ..core.hints import Vector
from ..vectors.arithmetic import maximum
from ..vectors.duals import Partial
from ..vectors.functions import FUNCTIONS
from ..vectors.masks import where

cos, exp, floor = FUNCTIONS["cos"], FUNCTIONS["exp"], FUNCTIONS["floor"]
log, rsqrt, sin = FUNCTIONS["log"], FUNCTIONS["rsqrt"], FUNCTIONS["sin"]
cosh, sinh, tan = np.cosh, np.sinh, np.tan
_LOG_2, _LOG_10, _ERF = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


@inlined
def times(t: Vector, slope: Vector) -> Vector:
    """Return t * slope. A lane that does not vary stays so, even where the slope is infinite."""
    return where(t == 0, t, t * slope)  # type: ignore[comparison-overlap]


@inlined
def _digamma(x: Vector) -> Vector:
    """This reflects x, moves it up by 10, and then takes the asymptotic series."""
    z = maximum(x, 1 - x)
    total = where(x < 0.5, -math.pi / tan(math.pi * (x - floor(x))), 0)
    for _ in range(10):
        total, z = total - 1 / z, z + 1
    u = 1 / (z * z)
    series = u * (1 / 12 - u * (1 / 120 - u * (1 / 252 - u * (1 / 240 - u * (1 / 132)))))
    return total + log(z) - 0.5 / z - series


def _by_slope(slope: DeviceFunction) -> tuple[Partial]:
    of = inlined(slope)
    return (lambda t, y, x: times(t, of(y, x)),)


_SLOPES: dict[str, DeviceFunction] = {
    "abs": lambda y, x: np.sign(x),
    "acos": lambda y, x: -rsqrt((1 - x) * (1 + x)),
    "acosh": lambda y, x: rsqrt(x - 1) * rsqrt(x + 1),
    "asin": lambda y, x: rsqrt((1 - x) * (1 + x)),
    "asinh": lambda y, x: 1 / np.hypot(x, 1),
    "atan": lambda y, x: 1 / (1 + x * x),
    "atanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "cbrt": lambda y, x: 1 / (3 * y * y),
    "cos": lambda y, x: -sin(x),
    "cosh": lambda y, x: sinh(x),
    "erf": lambda y, x: exp(-x * x) * _ERF,
    "erfc": lambda y, x: exp(-x * x) * -_ERF,
    "exp": lambda y, x: y,
    "exp2": lambda y, x: y * _LOG_2,
    "expm1": lambda y, x: exp(x),
    "gamma": lambda y, x: y * _digamma(x),
    "lgamma": lambda y, x: _digamma(x),
    "log": lambda y, x: 1 / x,
    "log10": lambda y, x: 1 / (x * _LOG_10),
    "log1p": lambda y, x: 1 / (1 + x),
    "log2": lambda y, x: 1 / (x * _LOG_2),
    "reciprocal": lambda y, x: -y * y,
    "rsqrt": lambda y, x: -0.5 * y * y * y,
    "sin": lambda y, x: cos(x),
    "sinh": lambda y, x: cosh(x),
    "sqrt": lambda y, x: 0.5 / y,
    "square": lambda y, x: x + x,
    "tan": lambda y, x: 1 + y * y,
    "tanh": lambda y, x: (1 - y) * (1 + y),
}
_FIRST: DeviceFunction = lambda t, y, a, b: t  # noqa: E731
# A tie goes to the second argument, so that max(v, 0) has ReLU's slope at 0.
_CHOSEN = lambda t, y, a, b: where(y == b, 0, t), lambda t, y, a, b: where(y == b, t, 0)
PARTIALS: dict[str, tuple[Partial, ...]] = {
    **{name: _by_slope(slope) for name, slope in _SLOPES.items()},
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "sign"), (None,)),
    "pos": (lambda t, y, x: t,),
    "neg": (lambda t, y, x: -t,),
    "degrees": (lambda t, y, x: t * (180 / math.pi),),
    "radians": (lambda t, y, x: t * (math.pi / 180),),
    "add": (_FIRST, _FIRST),
    "sub": (_FIRST, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "div": (lambda t, y, a, b: times(t, 1 / b), lambda t, y, a, b: times(t, -y / b)),
    "floordiv": (None, None),
    "mod": (_FIRST, lambda t, y, a, b: t * np.rint((y - a) / b)),
    "pow": (
        lambda t, y, a, b: times(t, where(b == 0, 0, b * a ** (b - 1))),
        lambda t, y, a, b: times(t, where(y == 0, 0, y * log(a))),
    ),
    "log_in_base": (
        lambda t, y, a, b: times(t, 1 / (a * log(b))),
        lambda t, y, a, b: times(t, -y / (b * log(b))),
    ),
    "atan2": (
        lambda t, y, a, b: times(t, b / np.hypot(a, b) / np.hypot(a, b)),
        lambda t, y, a, b: times(t, -a / np.hypot(a, b) / np.hypot(a, b)),
    ),
    "hypot": (lambda t, y, a, b: times(t, a / y), lambda t, y, a, b: times(t, b / y)),
    "copysign": (lambda t, y, a, b: t * np.sign(a) * np.sign(y), None),
    "ldexp": (lambda t, y, a, b: times(t, np.exp2(b)), None),
    "nextafter": (_FIRST, None),
    "logaddexp": (lambda t, y, a, b: t * exp(a - y), lambda t, y, a, b: t * exp(b - y)),
    "logaddexp2": (lambda t, y, a, b: t * np.exp2(a - y), lambda t, y, a, b: t * np.exp2(b - y)),
    "max": _CHOSEN,
    "fma": (lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: t * a, lambda t, y, a, b, c: t),
    "clamp": (
        lambda t, y, x, low, high: where(y == x, t, 0),
        lambda t, y, x, low, high: where((y != x) & (y != high), t, 0),
        lambda t, y, x, low, high: where((y != x) & (y == high), t, 0),
    ),
    "where": (
        None,
        lambda t, y, m, a, b: where(m != 0, t, 0),
        lambda t, y, m, a, b: where(m != 0, 0, t),
    ),
}
# Other names for those, in `operator`, `math` and NumPy.
ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("min", "fmax", "fmin", "maximum", "minimum"), "max"),
    **dict.fromkeys(("fabs", "absolute"), "abs"),
    **dict.fromkeys(("truediv", "divide"), "div"),
    **dict.fromkeys(("fmod", "remainder"), "mod"),
    **dict.fromkeys(("power", "float_power"), "pow"),
    **dict.fromkeys(("rint", "around"), "round"),
    **dict.fromkeys(("positive", "real", "conjugate", "float", "convert"), "pos"),
    "subtract": "sub",
    "multiply": "mul",
    "negative": "neg",
    "floor_divide": "floordiv",
    "deg2rad": "radians",
    "rad2deg": "degrees",
    "clip": "clamp",
}
