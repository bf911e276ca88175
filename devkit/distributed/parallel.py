"""A matrix product whose weights are shared out among the ranks, evenly or not."""

from typing import Any

from ..gemm.matmul import matmul
from .agreement import on_every_rank
from .collectives import all_gather, all_reduce, reduce_scatter
from .context import require_context


def column_parallel_matmul(
    x: Any,
    columns: Any,
    epilog: Any = None,
    out: Any = None,
    dtype: Any = None,
    *,
    format: str = "e4m3",
    backend: str | None = None,
    **options: Any,
) -> Any:
    """epilog(x @ w) on every rank, where each holds all of `x` and some `columns` of w.

    The epilog and `matmul`'s other `options` apply to the rank's own columns, before the wire.
    """
    group = require_context().process_group
    own = on_every_rank(
        group, "column_parallel_matmul", lambda: matmul(x, columns, epilog, dtype=dtype, **options)
    )
    return all_gather(own, None, out, axis=-1, uneven=True, format=format, backend=backend)


def row_parallel_matmul(
    x: Any,
    rows: Any,
    epilog: Any = None,
    out: Any = None,
    dtype: Any = None,
    *,
    scatter: bool = False,
    format: str = "e4m3",
    backend: str | None = None,
    **options: Any,
) -> Any:
    """epilog(x @ w), where each rank holds some `rows` of w, and those columns of `x`.

    The epilog runs on the sum, and `matmul`'s other `options` on each term. With `scatter`, a
    rank gets only its share of the first axis, as from `reduce_scatter`.
    """

    def multiply() -> Any:
        if options.get("gate") is not None:
            raise ValueError("a gate needs whole sums, so it belongs to column_parallel_matmul")
        return matmul(x, rows, **options)

    term = on_every_rank(require_context().process_group, "row_parallel_matmul", multiply)
    add = reduce_scatter if scatter else all_reduce
    return add(term, epilog, out, dtype, format=format, backend=backend)
