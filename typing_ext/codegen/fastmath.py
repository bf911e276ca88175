"""Which arithmetic `fastmath=True` applies to.

As for Numba's scalars, the option acts in two places. A kernel's option reaches all of its code,
which then flushes subnormals, fuses products into sums, and approximates division and square
roots. A function's own option also picks the hardware's sine, exponential and so on. Numba lowers a
device function once for every kernel, so the kernel's option is read inside NVVM.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from ..compat import BaseContext
from ..compat.exact_floats import FOR_USERS, PACKAGES, marking
from ..compat.temporary import replaced
from .asm import inline_function


class Precision(enum.Enum):
    """How the arithmetic that is being written may round."""

    EXACT = "devkit's own, which no option changes"
    AS_THE_KERNEL = "a user's, which is exact unless the kernel has fastmath"
    FAST = "a user's, in a function that has fastmath"


def precision_of(builder: ir.IRBuilder) -> Precision:
    return getattr(builder, "precision", Precision.EXACT)


@contextlib.contextmanager
def writing(context: BaseContext, builder: ir.IRBuilder, follows_fastmath: bool) -> Iterator[None]:
    """Set the precision for one operation. What an exact operation calls is exact too."""
    module = getattr(getattr(context, "fndesc", None), "modname", None) or ""
    is_inside_an_exact_one = getattr(builder, "precision", None) is Precision.EXACT
    if module.partition(".")[0] in PACKAGES or is_inside_an_exact_one:
        yield
    elif follows_fastmath:
        precision = Precision.FAST if context.fastmath else Precision.AS_THE_KERNEL
        with replaced(builder, "precision", precision):
            yield
    else:
        with replaced(builder, "precision", Precision.EXACT), marking(builder):
            yield


def helper_function(
    builder: ir.IRBuilder,
    name: str,
    result: ir.Type,
    args: Sequence[ir.Value],
    body: Callable[..., ir.Value | None],
) -> ir.Value:
    """Call an `inline_function` whose arithmetic has the precision of its caller's."""
    precision = precision_of(builder)

    def with_precision(inner: ir.IRBuilder, *parameters: ir.Value) -> ir.Value | None:
        with replaced(inner, "precision", precision):
            return body(inner, *parameters)

    prefix = "" if precision is Precision.EXACT else f"{FOR_USERS}{precision.name.lower()}_"
    return inline_function(builder, prefix + name, result, args, with_precision)
