"""The hardware's approximate functions, on float32 and narrower. They flush subnormals to zero."""

import math
from typing import Any

from typing_ext.vectors.functions import approximation
from typing_ext.vectors.pointwise import pointwise_function

__all__ = ["cos", "exp", "exp2", "log", "log2", "reciprocal", "rsqrt", "sin", "sqrt", "tanh"]

cos, exp2, log2, reciprocal, rsqrt, sin, sqrt, tanh = map(
    approximation, ("cos", "exp2", "log2", "reciprocal", "rsqrt", "sin", "sqrt", "tanh")
)
_LOG2_E, _LOG_2 = math.log2(math.e), math.log(2)


@pointwise_function
def exp(x: Any) -> Any:
    """e ** x, on the approximate exp2."""
    return exp2(x * _LOG2_E)


@pointwise_function
def log(x: Any) -> Any:
    """The natural logarithm, on the approximate log2."""
    return log2(x) * _LOG_2
