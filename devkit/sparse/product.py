"""The sparse `matmul`, which checks its arguments and chooses a kernel."""

from dataclasses import replace

from typing_ext.compat import CUDADispatcher
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, FLOAT16, FLOAT32, Format, format_of_dtype
from typing_ext.core.promotion import promote

from ..epilogs.chain import Epilog, EpilogLike, optional_epilog
from ..epilogs.fusion import declare_epilog
from ..epilogs.passes import add_epilog_pass
from ..memory.sizes import ceil_div
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayT, DTypeLike
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.overlaps import Role
from ..runtime.operations.plan import LaunchPlan
from . import compressed, diagonal
from .arithmetic import THREADS, Arithmetic
from .matrices import ForeignMatrix, Matrix, matrix
from .prologs import Prolog, entering

_BYTES_A_THREAD, _MOST_LANES = 32, 16


def _compute_format(given: DTypeLike | None, natural: Format) -> Format:
    if given is None:
        return promote(natural, FLOAT32) if not natural.real.is_float else natural.widened
    format = format_of_dtype(arrays.numpy_dtype(given), "compute")
    if not format.real.is_float or format.real.bits < 16 or format is COMPLEX[FLOAT16]:
        raise DTypeError(
            f"compute must be a float of 16 bits or more, complex64 or complex128, not {format}"
        )
    if natural.part and not format.part:
        raise DTypeError(f"compute is {format}, and an operand is complex")
    return format


def _launch(
    plan: LaunchPlan, kernel: CUDADispatcher, threads: int, read: list[Array], *rest: Array | Epilog
) -> None:
    """Add a launch that types its arrays as strided, so that one kernel serves every layout."""
    args = [replace(array, layout="A", writable=False) for array in read]
    written = [replace(x, layout="A") if isinstance(x, Array) else x for x in rest]
    if threads:
        plan.launch(kernel, ceil_div(threads, THREADS), THREADS, [*args, *written])


def _levels(data: Array, indptr: Array) -> int:
    """Return log2 of the threads that share a row. Each takes up to six elements of a mean one."""
    return min(5, (data.size // indptr.size // 6).bit_length())


def _as_matrix(array: Array) -> Array:
    return array if len(array.shape) == 2 else array.with_axes_added([-1])


def _plan(
    target: Target,
    a: Matrix,
    x: Array,
    epilog: Epilog,
    out: Array | None,
    matrix_prolog: Prolog,
    vector_prolog: Prolog,
    dtype: DTypeLike | None,
    compute: DTypeLike | None,
) -> LaunchPlan:
    plan, names = LaunchPlan(target), ("x", "a.data", "a's structure", "a.indptr")
    inputs = [
        plan.declare(*pair, Role.SOURCE) for pair in zip(names, (x, *a._arrays), strict=False)
    ]
    if len(x.shape) not in (1, 2) or x.shape[0] != a.shape[1]:
        raise ValueError(
            f"x has shape {x.shape}; a has shape {a.shape}, so x needs {a.shape[1]} rows"
        )
    stored = format_of_dtype(a.data.dtype), format_of_dtype(x.dtype, "the dtype of x")
    natural, shape = promote(*stored), (a.shape[0], *x.shape[1:])
    computed = _compute_format(compute, natural)
    of_matrix = entering("matrix_prolog", matrix_prolog, computed)
    arithmetic = Arithmetic(computed, of_matrix, entering("vector_prolog", vector_prolog, computed))

    is_vector = len(x.shape) == 1
    lanes = min(_MOST_LANES, _BYTES_A_THREAD // max(format.dtype.itemsize for format in stored))
    lanes = max(2, lanes // 2) if not is_vector else lanes if a.index else 2
    result = declare_epilog(plan, epilog, computed, lanes, shape)
    if natural.bits == 8 or not natural.real.is_float or (result.part and not natural.part):
        natural = result
    out = plan.output(out, shape, dtype, natural)

    runs = ceil_div(shape[-1], lanes) * (1 if is_vector else shape[0])
    if a.index:
        way = -1 if a._is_transposed else 1, (a.index == "column") != a._is_transposed
        kernel_for = diagonal.times_vector if is_vector else diagonal.times_matrix
        _launch(plan, kernel_for(arithmetic, *way, lanes), runs, inputs, epilog, out)
    elif a._is_transposed:
        plan.zero(totals := plan.workspace(shape, computed))
        wide, levels = _as_matrix(x), _levels(a.data, inputs[-1])
        threads = wide.shape[0] * ceil_div(wide.shape[1], lanes) << levels if totals.size else 0
        kernel = compressed.scatter(arithmetic, lanes, levels)
        _launch(plan, kernel, threads, [wide, *inputs[1:]], _as_matrix(totals))
        add_epilog_pass(plan, totals, epilog, out)
    elif is_vector:
        levels = _levels(a.data, inputs[-1])
        _launch(
            plan, compressed.times_vector(arithmetic, levels), runs << levels, inputs, epilog, out
        )
    else:
        _launch(plan, compressed.times_matrix(arithmetic, lanes), runs, inputs, epilog, out)
    return plan


def matmul(
    a: Matrix | ForeignMatrix,
    x: ArrayT,
    *,
    matrix_prolog: Prolog = None,
    vector_prolog: Prolog = None,
    epilog: EpilogLike | None = None,
    out: ArrayT | None = None,
    dtype: DTypeLike | None = None,
    compute: DTypeLike | None = None,
) -> ArrayT:
    """Return epilog(a @ x) for a sparse `a` and a 1-D or 2-D `x`, as an array of x's kind.

    Args:
        a: A `DIA` or `CSR`, or another library's matrix that `matrix` takes.
        x: A vector or a dense matrix, with a row for each column of `a`.
        matrix_prolog: Maps each stored element of `a` first. It is a Python function of one
            number, or C++ source or LTO-IR that defines a C function named `matrix_prolog`.
        vector_prolog: The same for each element of `x`, under the name `vector_prolog`.
        epilog: Stages that run on the sums before they are stored.
        out: An array to write to. It may be an operand of the epilog.
        dtype: The result's type. The default is out's, or the operands' common type, or `compute`
            for FP8 and integers.
        compute: The type of products and sums: by default float32, or wider if an operand is.

    Returns:
        `out`, or a new array.

    Raises:
        ValueError: The shapes do not fit, or `out` overlaps `a` or `x`. Nothing has been written.
        TypeError: `a` is no such matrix, a prolog is no function, or `compute` does not suit.

    Example:
        >>> a = dk.sparse.DIA(np.ones((3, 100), np.float32), [-1, 0, 1], (100, 100))
        >>> y = dk.sparse.matmul(a, np.ones(100, np.float32), epilog=dk.relu)
    """
    arguments = matrix(a), x, optional_epilog(epilog), out
    return run(_plan, arguments, (matrix_prolog, vector_prolog, dtype, compute), out)
