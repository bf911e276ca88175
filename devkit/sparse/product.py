"""`matmul`: the checks, and the choice of a kernel."""

from dataclasses import replace
from typing import Any

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, FLOAT16, FLOAT32, Format, format_of_dtype
from typing_ext.core.promotion import promote

from ..epilogs.apply import apply, plain_target
from ..epilogs.chain import optional_epilog
from ..epilogs.fusion import check_epilog
from ..runtime import arrays, checks
from ..runtime.arrays import Array
from ..runtime.launch import start
from ..runtime.replay import Outcome, produce
from ..runtime.results import Allocation, empty_beside
from ..runtime.tiling import Launches
from . import compressed, diagonal
from .arithmetic import THREADS, Arithmetic
from .matrices import DIA, matrix
from .prologs import entering

_BYTES_A_THREAD, _MOST_LANES = 32, 16


def _compute_format(given: Any, natural: Format) -> Format:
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


def _launch(kernel: Any, threads: int, read: list[Array], *rest: Any) -> Launches:
    """One kernel serves every layout."""
    args = tuple(replace(array, layout="A", writable=False) for array in read)
    args += tuple(replace(x, layout="A") if isinstance(x, Array) else x for x in rest)
    return [(start(kernel, -(-threads // THREADS), THREADS, args), args)] if threads else []


def _levels(data: Array, indptr: Array) -> int:
    """log2 of the threads that share a row: each takes up to six elements of an average one."""
    return min(5, (data.size // indptr.size // 6).bit_length())


def _as_matrix(array: Array) -> Array:
    return array if len(array.shape) == 2 else array.with_axes_added([-1])


def _multiply(
    x: Any,
    data: Any,
    structure: Any,
    indptr: Any,
    epilog: Any,
    out: Any,
    shape: tuple[int, int],
    index: str | None,
    is_transposed: bool,
    prologs: tuple[Any, Any],
    dtype: Any,
    compute: Any,
) -> Outcome:
    """`index` is None for compressed rows."""
    parts = {"x": x, "a.data": data, "a's structure": structure, "a.indptr": indptr}
    read = {
        name: arrays.require(name, part)
        for name, part in parts.items()
        if part is not None or name == "x"
    }
    source, values, *_ = inputs = list(read.values())
    if len(source.shape) not in (1, 2) or source.shape[0] != shape[1]:
        raise ValueError(
            f"x has shape {source.shape}; a has shape {shape}, so x needs {shape[1]} rows"
        )
    stored = format_of_dtype(values.dtype), format_of_dtype(source.dtype, "the dtype of x")
    natural, result_shape = promote(*stored), (shape[0], *source.shape[1:])
    computed = _compute_format(compute, natural)
    names = "matrix_prolog", "vector_prolog"
    arithmetic = Arithmetic(
        computed, *(entering(*p, computed) for p in zip(names, prologs, strict=True))
    )

    is_vector = len(source.shape) == 1
    lanes = min(_MOST_LANES, _BYTES_A_THREAD // max(format.dtype.itemsize for format in stored))
    lanes = max(2, lanes // 2) if not is_vector else lanes if index else 2
    written = {} if out is None else {"out": arrays.require("out", out)}
    for name, array in written.items():
        checks.require_output(name, array, result_shape)
    result = check_epilog(epilog, computed, lanes, result_shape, read, written, in_place=())
    if natural.bits == 8 or not natural.real.is_float or (result.part and not natural.part):
        natural = result
    target, results = plain_target(
        replace(source, shape=result_shape), written.get("out"), dtype, natural
    )

    runs = -(-result_shape[-1] // lanes) * (1 if is_vector else shape[0])
    if index:
        way = -1 if is_transposed else 1, (index == "column") != is_transposed
        if is_vector:
            kernel = diagonal.times_vector(arithmetic, *way, lanes)
        else:
            kernel = diagonal.times_matrix(arithmetic, *way, lanes)
    elif is_transposed:
        totals = empty_beside(source, Allocation(result_shape, computed, is_zeroed=True))
        wide, levels = _as_matrix(source), _levels(values, inputs[-1])
        threads = wide.shape[0] * -(-wide.shape[1] // lanes) << levels
        kernel = compressed.scatter(arithmetic, lanes, levels)
        _launch(kernel, threads, [wide, *inputs[1:]], _as_matrix(totals))
        apply(totals, epilog, target)
        return Outcome(source, results, [])
    elif is_vector:
        levels = _levels(values, inputs[-1])
        kernel, runs = compressed.times_vector(arithmetic, levels), runs << levels
    else:
        kernel = compressed.times_matrix(arithmetic, lanes)
    return Outcome(source, results, _launch(kernel, runs, inputs, epilog, target))


def matmul(
    a: Any,
    x: Any,
    *,
    matrix_prolog: Any = None,
    vector_prolog: Any = None,
    epilog: Any = None,
    out: Any = None,
    dtype: Any = None,
    compute: Any = None,
) -> Any:
    """epilog(a @ x) for a sparse `a` and a 1-D or 2-D `x`, as an array of x's kind.

    A prolog maps each stored element of `a`, or each element of `x`, first. It is a Python
    function of one number, or C++ source or LTO-IR that defines a C function of the argument's
    name. Sums run in `compute`: by default float32, or wider if an operand is.
    """
    a = matrix(a)
    index = a.index if isinstance(a, DIA) else None
    inputs, prologs = (x, *a._parts, None)[:4], (matrix_prolog, vector_prolog)
    options = a.shape, index, a._is_transposed, prologs, dtype, compute
    made = produce(_multiply, inputs, optional_epilog(epilog), (), (out,), *options)
    return made[0] if made else out
