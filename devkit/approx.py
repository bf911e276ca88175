"""The hardware's approximate functions, on float32 and narrower. They flush subnormals to zero."""

import math

from typing_ext.core import signatures
from typing_ext.core.hints import Vector
from typing_ext.core.signatures import called_as
from typing_ext.vectors.functions import approximation
from typing_ext.vectors.pointwise import pointwise_function

__all__ = ["cos", "exp", "exp2", "log", "log2", "reciprocal", "rsqrt", "sin", "sqrt", "tanh"]

cos, exp2, log2, reciprocal, rsqrt, sin, sqrt, tanh = (
    called_as(signatures.pointwise)(approximation(name))
    for name in ("cos", "exp2", "log2", "reciprocal", "rsqrt", "sin", "sqrt", "tanh")
)
_LOG2_E, _LOG_2 = math.log2(math.e), math.log(2)


@called_as(signatures.pointwise)
@pointwise_function
def exp(x: Vector) -> Vector:
    """Return e ** x for each lane or a scalar, by the hardware's approximate exp2."""
    return exp2(x * _LOG2_E)


@called_as(signatures.pointwise)
@pointwise_function
def log(x: Vector) -> Vector:
    """Return the natural logarithm of each lane or a scalar, by the approximate log2."""
    return log2(x) * _LOG_2
