"""`apply`, which runs an epilog over a whole array."""

from typing_ext.core.formats import Format, format_of_dtype

from ..runtime.arrays import Array, ArrayT, DTypeLike
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.recording import known_to_torch
from .chain import Epilog, EpilogLike, require_epilog
from .fusion import declare_epilog, widened
from .passes import add_epilog_pass, usual_lanes


def richer(given: Format, computed: Format) -> Format:
    """Return `given`, unless the stages have turned integers into floats, or reals into complex."""
    return max(given, computed, key=lambda f: f.real.is_float + bool(f.part))


def plan_stages(target: Target, x: Array, epilog: Epilog) -> LaunchPlan:
    """Plan running the stages for their side outputs alone."""
    plan = LaunchPlan(target)
    given = format_of_dtype(plan.declare("x", x).dtype, "the dtype of x")
    declare_epilog(plan, epilog, given, usual_lanes(x), x.shape)
    add_epilog_pass(plan, x, epilog, None)
    return plan


def plan_apply(
    target: Target, x: Array, epilog: Epilog, out: Array | None, dtype: DTypeLike | None
) -> LaunchPlan:
    plan = LaunchPlan(target)
    given = format_of_dtype(plan.declare("x", x).dtype, "the dtype of x")
    computed = declare_epilog(plan, epilog, given, usual_lanes(x), x.shape)
    result = plan.output(out, x.shape, dtype, richer(given, computed))
    add_epilog_pass(plan, x, widened(epilog, computed, result), result)
    return plan


@known_to_torch
def apply(
    x: ArrayT, epilog: EpilogLike, out: ArrayT | None = None, dtype: DTypeLike | None = None
) -> ArrayT:
    """Run an epilog over an array, in one pass.

    Args:
        x: A NumPy, Numba, CuPy or torch array of any shape and strides.
        epilog: The stages. The built-in ones after the last of your own compute at least as wide
            as the result.
        out: An array of x's shape that gets the result. It may be `x` itself.
        dtype: The result's dtype. It defaults to out's, or else to x's, except that what the
            epilog turns from integer to float, or to complex, stays so.

    Returns:
        `out`, or a new array of x's kind.

    Raises:
        ValueError: An operand or `out` has the wrong shape, the arrays lie on different devices,
            or they overlap in a way that cannot work. Nothing has been written.
        TypeError: An argument is no array or no epilog, or has a dtype that is not supported.

    Example:
        y = dk.apply(x, dk.bias(b) | dk.gelu, dtype=np.float32)
    """
    return run(plan_apply, (x, require_epilog("epilog", epilog), out), (dtype,), out)
