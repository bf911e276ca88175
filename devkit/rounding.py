"""`convert`, for conversions with a choice of rounding and saturation."""

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.errors import refuse
from typing_ext.core.formats import BOOL, FLOAT32, FLOAT64, INTEGERS, Format
from typing_ext.core.promotion import holds
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector, constant, count_of, named_format, option, require_real
from typing_ext.vectors.classes import vector
from typing_ext.vectors.functions import FUNCTIONS
from typing_ext.vectors.rearrange import bitcast, saturating

from . import signatures
from .random import uniform

ROUNDINGS = ("nearest", "zero", "stochastic")
clamp, floor, isinf = (FUNCTIONS[name] for name in ("clamp", "floor", "isinf"))


def _to_integer(source: Format, target: Format, rounding: str, saturates: bool) -> DeviceFunction:
    dtype, wide = target.dtype, source.widened.dtype
    if source.is_float and not saturates:
        raise refuse("convert() from floats to integers always saturates; leave saturate out")
    if not saturates or (source.is_float and rounding == "zero"):
        return lambda v, chance: v.astype(dtype)
    if not source.is_float or rounding == "nearest":
        return lambda v, chance: saturating(v, dtype)

    def stochastic(v: hints.Vector, chance: hints.Vector) -> hints.Vector:
        below = floor(v.astype(wide))
        return (below + (chance < v - below)).astype(dtype)

    return stochastic


def _to_float(source: Format, target: Format, rounding: str, saturates: bool) -> DeviceFunction:
    """Return the body that rounds to a float, whose codes grow by one with each magnitude."""
    dtype, unsigned = target.dtype, INTEGERS["uint", target.bits].dtype
    wide = (FLOAT32 if holds(FLOAT32, source) and target is not FLOAT64 else FLOAT64).dtype
    largest = float(target.limits.max)
    halfway = largest + float(target.limits.eps) * 2.0 ** (target.limits.maxexp - 2)
    # At the very tie, rounding goes to the even code, which for e4m3 is its largest number.
    tie_overflows, is_directed = target.has_infinity, rounding != "nearest"
    is_stochastic, may_overflow = rounding == "stochastic", rounding != "zero"

    def to_float(v: hints.Vector, chance: hints.Vector) -> hints.Vector:
        x = v.astype(wide)
        bounded = clamp(x, -largest, largest)
        codes = bounded.astype(dtype).view(unsigned)
        if is_directed:
            codes -= abs(codes.view(dtype).astype(wide)) > abs(bounded)
        if is_stochastic:
            low, high = (
                abs(codes.view(dtype).astype(wide)),
                abs((codes + 1).view(dtype).astype(wide)),
            )
            codes += chance * (high - low) < abs(bounded) - low
        if not saturates:
            is_beyond = (abs(x) > halfway) | (abs(x) == halfway) & tie_overflows
            codes += isinf(x) | is_beyond & may_overflow
        return codes.view(dtype)

    is_plain = not (is_directed or saturates) and target.bits > 8
    return (lambda v, chance: v.astype(dtype)) if is_plain else to_float


@called_as(signatures.convert)
@specialised
def convert(
    v: types.Type,
    dtype: types.Type,
    rounding: types.Type = "nearest",
    saturate: types.Type = None,
    seed: types.Type = None,
    index: types.Type = None,
) -> DeviceFunction:
    """Convert a real vector or scalar to another type, with a choice of rounding.

    Args:
        v: The vector or scalar.
        dtype: An integer or float type.
        rounding: "nearest" (to even), "zero" or "stochastic".
        saturate: Whether to clamp to the finite range. It is the default for FP8 and integers.
        seed: With `index`, stochastic rounding draws `random.uniform(seed, index)` for each lane.
        index: The place of the first lane, or the position `at` in a stage.

    Raises:
        KernelTypeError: An option is unknown or not constant, or a seed and an index are not given
            exactly when the rounding is stochastic.

    Example:
        halves = dk.convert(v, np.float16, "stochastic", seed=seed, index=at)
    """
    source, target = require_real("convert()", v), named_format(dtype)
    mode = option("rounding", rounding, ROUNDINGS)
    if target is BOOL or target.part:
        raise refuse(f"convert() rounds to integers and floats, not {target}")
    if (mode == "stochastic") != (seed != types.none) or (seed == types.none) != (
        index == types.none
    ):
        raise refuse('convert() takes a seed and an index exactly when rounding is "stochastic"')
    by_default = target.is_integer or target.bits == 8
    saturates = by_default if saturate == types.none else bool(constant("saturate", saturate))
    rounded = inlined(
        (_to_float if target.is_float else _to_integer)(source, target, mode, saturates)
    )
    count, result, unsigned = count_of(v), target.dtype, INTEGERS["uint", target.bits].dtype
    if mode == "stochastic":
        lanes = count if count > 1 else None
        draw = inlined(lambda seed, index: uniform(seed, index, lanes))
    else:
        draw = inlined(lambda seed, index: 0)
    if isinstance(v, Vector):
        return lambda v, seed, index: rounded(v, draw(seed, index))
    pair = vector(source.dtype, 2)
    return lambda v, seed, index: bitcast(
        rounded(pair(v), draw(seed, index)).view(unsigned).x, result
    )
