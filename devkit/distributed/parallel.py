"""A matrix product whose weights are shared out among the ranks, evenly or not."""

from typing import TYPE_CHECKING, Any, TypedDict

from ..epilogs.chain import EpilogLike
from ..gemm.gating import Pairs
from ..gemm.matmul import matmul
from ..gemm.operands import Factor
from ..gemm.scaling import Scale
from ..runtime.arrays import ArrayLike, DTypeLike
from .agreement import on_every_rank
from .collectives import all_gather, all_reduce, reduce_scatter
from .context import require_context
from .transports import Backend
from .wire import WireFormat

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MatmulOptions(TypedDict, total=False):
    """The keywords of `dk.matmul`, which are passed on as they are."""

    alpha: complex
    c: ArrayLike | None
    beta: complex | None
    a_scale: Scale | None
    b_scale: Scale | None
    gate: EpilogLike | None
    pairs: Pairs
    fast_accumulation: bool
    memory_limit: int | str | None
    sm_count: int | None
    tune: bool


def column_parallel_matmul(
    x: Factor,
    columns: Factor,
    epilog: EpilogLike | None = None,
    out: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    format: WireFormat = "e4m3",
    backend: Backend | None = None,
    **options: "Unpack[MatmulOptions]",
) -> Any:
    """Return epilog(x @ w) on every rank, where each holds all of `x` and some `columns` of w.

    The epilog and `matmul`'s other `options` apply to the rank's own columns, before the wire.
    `out`, `dtype`, `format` and `backend` are as for `all_reduce`. What `matmul` or `all_gather`
    raises on one rank is raised on all.

        hidden = distributed.column_parallel_matmul(x, own_columns, dk.gelu)
    """
    group = require_context().process_group
    own = on_every_rank(
        group, "column_parallel_matmul", lambda: matmul(x, columns, epilog, dtype=dtype, **options)
    )
    return all_gather(own, None, out, axis=-1, uneven=True, format=format, backend=backend)


def row_parallel_matmul(
    x: Factor,
    rows: Factor,
    epilog: EpilogLike | None = None,
    out: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    scatter: bool = False,
    format: WireFormat = "e4m3",
    backend: Backend | None = None,
    **options: "Unpack[MatmulOptions]",
) -> Any:
    """Return epilog(x @ w), where each rank holds some `rows` of w, and those columns of `x`.

    The epilog runs on the sum, and `matmul`'s other `options` on each term. With `scatter`, a
    rank gets only its share of the first axis, as from `reduce_scatter`. `out`, `dtype`, `format`
    and `backend` are as for `all_reduce`.

    Raises ValueError for a `gate`. What `matmul` or the sum raises on one rank is raised on all.

        y = distributed.row_parallel_matmul(own_hidden, own_rows, dk.bias(b))
    """

    def multiply() -> ArrayLike:
        if options.get("gate") is not None:
            raise ValueError("a gate needs whole sums, so it belongs to column_parallel_matmul")
        return matmul(x, rows, **options)

    term = on_every_rank(require_context().process_group, "row_parallel_matmul", multiply)
    add = reduce_scatter if scatter else all_reduce
    return add(term, epilog, out, dtype, format=format, backend=backend)
