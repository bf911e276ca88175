"""Sparse matrices on the caller's arrays."""

import copy
import operator
from typing import Any

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import format_of_dtype

from ..runtime import arrays, checks
from ..runtime.arrays import Array
from ..runtime.results import copy_beside, to_host


def _array(name: str, value: Any, rank: int, is_index: bool = False) -> Array:
    array = arrays.require(name, value)
    if len(array.shape) != rank:
        raise ValueError(f"{name} must be {rank}-D, and has shape {array.shape}")
    format = format_of_dtype(array.dtype, f"the dtype of {name}")
    if is_index and not format.is_integer:
        raise DTypeError(f"{name} must hold integers, not {array.dtype}")
    return array


class Matrix:
    """`_parts` are the arrays, values first. They describe the matrix before `.T`."""

    _parts: tuple[Any, ...]

    def __init__(self, shape: Any) -> None:
        if len(shape) != 2 or min(map(operator.index, shape)) < 0:
            raise ValueError(f"shape must be two extents, not {shape!r}")
        self.shape, self._is_transposed = (int(shape[0]), int(shape[1])), False

    @property
    def data(self) -> Any:
        return self._parts[0]

    @property
    def T(self) -> Any:
        """The transpose, on the same arrays. Complex values are not conjugated."""
        transposed = copy.copy(self)
        transposed.shape, transposed._is_transposed = self.shape[::-1], not self._is_transposed
        return transposed

    def __repr__(self) -> str:
        return f"{type(self).__name__} matrix of shape {self.shape} and {self.data.dtype}"


class DIA(Matrix):
    """Diagonal storage: row d of `data` holds the diagonal a[i, i + offsets[d]].

    With `index="column"`, as in SciPy, that element is data[d, i + offsets[d]]; with "row" it
    is data[d, i]. Places outside the matrix are never used, and those past `data` are zero.
    """

    def __init__(self, data: Any, offsets: Any, shape: Any, index: str = "column") -> None:
        super().__init__(shape)
        checks.require_choice("index", index, ("column", "row"))
        values = _array("data", data, 2)
        if arrays.describe(offsets) is None:
            offsets = np.array(offsets, None if len(offsets) else np.int64)
        listed = to_host(_array("offsets", offsets, 1, is_index=True)).tolist()
        if len(listed) != values.shape[0]:
            raise ValueError(f"data has {values.shape[0]} diagonals, and offsets {len(listed)}")
        reach = max(self.shape)
        clipped = np.array([min(max(offset, -reach), reach) for offset in listed], np.int64)
        self.offsets, self.index = tuple(listed), index
        self._parts = data, copy_beside(values, clipped)


class CSR(Matrix):
    """Compressed rows: row i has data[p] in column indices[p], for p in indptr[i]:indptr[i + 1]."""

    def __init__(self, data: Any, indices: Any, indptr: Any, shape: Any) -> None:
        super().__init__(shape)
        values, columns = _array("data", data, 1), _array("indices", indices, 1, is_index=True)
        starts = _array("indptr", indptr, 1, is_index=True)
        checks.require_usable_together([("data", values), ("indices", columns), ("indptr", starts)])
        if columns.shape != values.shape:
            raise ValueError(f"data has {values.size} elements, and indices {columns.size}")
        if starts.size != self.shape[0] + 1:
            raise ValueError(f"indptr needs {self.shape[0] + 1} elements, and has {starts.size}")
        if values.device is None:
            _check_structure(columns.as_numpy(), starts.as_numpy(), self.shape[1])
        self._parts = data, indices, indptr


def _check_structure(indices: Any, indptr: Any, width: int) -> None:
    if indptr[0] < 0 or indptr[-1] > len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"indptr must rise, and stay within the {len(indices)} elements of data")
    used = indices[indptr[0] : indptr[-1]]
    if used.size and not 0 <= used.min() <= used.max() < width:
        raise ValueError(f"indices run from {used.min()} to {used.max()}, in {width} columns")


def _wrapped(a: Any) -> Matrix:
    if isinstance(a, Matrix):
        return a
    if str(getattr(a, "layout", "")) == "torch.sparse_csr":
        return CSR(a.values(), a.col_indices(), a.crow_indices(), a.shape)
    format = getattr(a, "format", None)
    if format == "dia":
        return DIA(a.data, a.offsets, a.shape)
    if format == "csr":
        return CSR(a.data, a.indices, a.indptr, a.shape)
    if format == "csc":
        return CSR(a.data, a.indices, a.indptr, a.shape[::-1]).T  # type: ignore[no-any-return]
    raise TypeError(
        "a must be a DIA or CSR matrix of devkit, SciPy, CuPy or torch, or a CSC one of SciPy or "
        f"CuPy, not {type(a).__name__}"
    )


def matrix(a: Any, like: Any = None) -> Any:
    """A `DIA` or `CSR` on the arrays of SciPy's, CuPy's or torch's matrix, or on copies of them.

    Those are made if `like` is given, of its kind and on its device.
    """
    wrapped = _wrapped(a)
    if like is not None:
        wrapped, beside = copy.copy(wrapped), arrays.require("like", like)
        on_host = (to_host(arrays.require("", part)) for part in wrapped._parts)
        wrapped._parts = tuple(copy_beside(beside, part) for part in on_host)
    return wrapped
