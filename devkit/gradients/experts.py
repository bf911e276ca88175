"""What the backward pass of a grouped product needs. Nothing here reads the ends on the host."""

import torch

from typing_ext.core.hints import DeviceArray, Position, Vector
from typing_ext.memory.access import load

from ..epilogs.apply import apply
from ..epilogs.chain import builtin, identity
from ..gemm.job import Settings
from ..gemm.matmul import multiply
from ..gemm.pieces import DEPTH_UNIT
from ..gemm.planning import Product


@builtin
def _from_rows(v: Vector, at: Position, source: DeviceArray, rows: DeviceArray) -> Vector:
    return load(source, (rows[at.row], at.column), len(v))


def _gathered(source: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return those rows of a matrix, with zeros for a row of -1."""
    made = source.new_empty(len(rows), source.shape[1])
    return apply(made, _from_rows(source, rows), made)


class Groups:
    """The groups of so many rows, with their ends as the forward kernel understands them."""

    def __init__(self, ends: object, rows: int, device: torch.device) -> None:
        self._ends = torch.as_tensor(ends, device=device).long().clamp(0, rows).cummax(0).values
        self._rows = torch.arange(rows, device=device)
        self._of_row = torch.searchsorted(self._ends, self._rows, right=True)

    def masked(self, x: torch.Tensor) -> torch.Tensor:
        """Return a matrix with zeros in the rows that belong to no group."""
        return _gathered(x, torch.where(self._of_row < len(self._ends), self._rows, -1))

    def _places(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._of_row.clamp(max=len(x) - 1), self._rows.clamp(max=x.shape[1] - 1)

    def by_rows(self, x: torch.Tensor) -> torch.Tensor:
        """Return a matrix in which each row has its own group's row of `x`, of three axes."""
        return x[self._places(x)]

    def summed(self, g: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Return the gradient of an array from that of its `by_rows`."""
        totals = g.new_zeros(like.shape, dtype=torch.promote_types(g.dtype, torch.float32))
        return totals.index_put_(self._places(like), g.to(totals.dtype), accumulate=True).to(
            like.dtype
        )

    def products(
        self, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, settings: Settings
    ) -> None:
        """Write a.T @ b for each group's rows. Those are first padded to whole steps."""
        ends, count = self._ends, len(self._ends)
        starts, total = torch.cat([ends.new_zeros(1), ends[:-1]]), len(a) // DEPTH_UNIT + count
        units = ((ends - starts + DEPTH_UNIT - 1) // DEPTH_UNIT).clamp(min=1).cumsum(0)
        depths = torch.cat([units.new_zeros(1), units, units.new_full((1,), total)])
        padded = torch.arange(total * DEPTH_UNIT, device=a.device)
        group = torch.searchsorted(units, padded // DEPTH_UNIT, right=True).clamp(max=count - 1)
        rows = starts[group] + padded - depths[group] * DEPTH_UNIT
        left, right = (_gathered(x, torch.where(rows < ends[group], rows, -1)) for x in (a, b))
        product = Product(left.T.expand(count, -1, -1), right, identity, out, depths=depths.int())
        multiply(product, (None, "halves", settings))
