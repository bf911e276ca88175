"""Sparse matrices that are views of the caller's arrays."""

import copy
import operator
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import format_of_dtype

from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, checks
from ..runtime.arrays.array import HostArray
from ..runtime.arrays.results import copy_beside, to_host
from ..runtime.arrays.trees import Composite


def _array(name: str, value: ArrayLike, rank: int, is_index: bool = False) -> Array:
    array = arrays.require(name, value)
    if len(array.shape) != rank:
        raise ValueError(f"{name} must be {rank}-D, and has shape {array.shape}")
    format = format_of_dtype(array.dtype, f"the dtype of {name}")
    if is_index and not format.is_integer:
        raise DTypeError(f"{name} must hold integers, not {array.dtype}")
    return array


AnyMatrix = TypeVar("AnyMatrix", bound="Matrix")


class ForeignMatrix(Protocol):
    """A sparse matrix of SciPy, CuPy or torch."""

    @property
    def shape(self) -> Sequence[int]: ...


class Matrix(Composite):
    """The base of `DIA` and `CSR`.

    `_arrays` has the values first. They describe the matrix as it was before `.T`.
    """

    _arrays: tuple[Any, ...]
    index: str | None = None

    def __init__(self, shape: Sequence[int]) -> None:
        if len(shape) != 2 or min(map(operator.index, shape)) < 0:
            raise ValueError(f"shape must be two extents, not {shape!r}")
        self.shape, self._is_transposed = (int(shape[0]), int(shape[1])), False

    @property
    def data(self) -> Any:
        """The stored values, in the array that the caller gave."""
        return self._arrays[0]

    @property
    def T(self: AnyMatrix) -> AnyMatrix:
        """The transpose, on the same arrays. Complex values are not conjugated."""
        transposed = copy.copy(self)
        transposed.shape, transposed._is_transposed = self.shape[::-1], not self._is_transposed
        return transposed

    def __repr__(self) -> str:
        return f"{type(self).__name__} matrix of shape {self.shape} and {self.data.dtype}"

    @property
    def _parts(self) -> tuple[Any, ...]:
        return (self.shape, self._is_transposed, self.index), *self._arrays

    @classmethod
    def _of_parts(cls, description: tuple[Any, ...], *held: Array) -> "Matrix":
        made = object.__new__(cls)
        (made.shape, made._is_transposed, made.index), made._arrays = description, held
        made._check()
        return made

    def _check(self) -> list[Array]:
        """Describe the arrays, and refuse them if they do not fit each other."""
        raise NotImplementedError


class DIA(Matrix):
    """A matrix in diagonal storage, where row d of `data` holds the diagonal a[i, i + offsets[d]].

    Args:
        data: A 2-D array with a row for each diagonal, which is not copied. Places outside the
            matrix are never used, and those past the end of a row count as zero.
        offsets: Each diagonal's distance above the main one.
        shape: The number of rows and columns.
        index: With "column", as in SciPy, a[i, i + offsets[d]] is data[d, i + offsets[d]]. With
            "row" it is data[d, i].

    Raises:
        ValueError: The shapes do not fit each other, or `index` is neither choice.
        TypeError: `data` is no array, or `offsets` are no integers.

    Example:
        >>> a = dk.sparse.DIA(np.ones((3, 100), np.float32), [-1, 0, 1], (100, 100))
    """

    def __init__(
        self,
        data: ArrayLike,
        offsets: Sequence[int] | ArrayLike,
        shape: Sequence[int],
        index: Literal["column", "row"] = "column",
    ) -> None:
        super().__init__(shape)
        checks.require_choice("index", index, ("column", "row"))
        if not arrays.is_array(offsets):
            offsets = np.array(offsets, None if np.size(offsets) else np.int64)  # type: ignore[arg-type]
        self._arrays = data, offsets
        values, distances = self._check()
        listed, reach = to_host(distances).tolist(), max(self.shape)
        clipped = np.array([min(max(offset, -reach), reach) for offset in listed], np.int64)
        self.offsets, self.index = tuple(listed), index
        self._arrays = data, copy_beside(values, clipped)

    def _check(self) -> list[Array]:
        values, offsets = _array("data", self.data, 2), _array("offsets", self._arrays[1], 1, True)
        if offsets.size != values.shape[0]:
            raise ValueError(f"data has {values.shape[0]} diagonals, and offsets {offsets.size}")
        return [values, offsets]


class CSR(Matrix):
    """A matrix in compressed rows. The arrays are not copied.

    Args:
        data: The stored values, row after row.
        indices: The column of each value, in any integer type.
        indptr: Where the rows start: row i has data[indptr[i]:indptr[i + 1]].
        shape: The number of rows and columns.

    Raises:
        ValueError: The lengths do not fit, the arrays lie on different devices, or host arrays
            hold an index that is out of range. On a GPU, products skip such entries.
        TypeError: An argument is no array, or `indices` or `indptr` holds no integers.

    Example:
        >>> a = dk.sparse.CSR(np.ones(2, np.float32), np.array([0, 2]), np.array([0, 1, 2]), (2, 3))
    """

    def __init__(
        self, data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, shape: Sequence[int]
    ) -> None:
        super().__init__(shape)
        self._arrays = data, indices, indptr
        values, columns, starts = self._check()
        if values.device is None:
            _check_structure(columns.as_numpy(), starts.as_numpy(), self.shape[1])

    def _check(self) -> list[Array]:
        (data, indices, indptr), rows = self._arrays, self.shape[self._is_transposed]
        values, columns = _array("data", data, 1), _array("indices", indices, 1, is_index=True)
        starts = _array("indptr", indptr, 1, is_index=True)
        checks.require_usable_together({"data": values, "indices": columns, "indptr": starts})
        if columns.shape != values.shape:
            raise ValueError(f"data has {values.size} elements, and indices {columns.size}")
        if starts.size != rows + 1:
            raise ValueError(f"indptr needs {rows + 1} elements, and has {starts.size}")
        return [values, columns, starts]


def _check_structure(indices: HostArray, indptr: HostArray, width: int) -> None:
    if indptr[0] < 0 or indptr[-1] > len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"indptr must rise, and stay within the {len(indices)} elements of data")
    used = indices[indptr[0] : indptr[-1]]
    if used.size and not 0 <= used.min() <= used.max() < width:
        raise ValueError(f"indices run from {used.min()} to {used.max()}, in {width} columns")


def _wrapped(a: Any) -> Matrix:
    """Recognise a matrix by its attributes, so that its library need not be imported."""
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
        return CSR(a.data, a.indices, a.indptr, a.shape[::-1]).T
    raise TypeError(
        "a must be a DIA or CSR matrix of devkit, SciPy, CuPy or torch, or a CSC one of SciPy or "
        f"CuPy, not {type(a).__name__}"
    )


def matrix(a: Matrix | ForeignMatrix, like: ArrayLike | None = None) -> Matrix:
    """Return a `DIA` or `CSR` on the arrays of SciPy's, CuPy's or torch's matrix.

    Args:
        a: A DIA, CSR or CSC matrix of SciPy or CuPy, a CSR tensor of torch, or one of devkit's.
        like: If given, the result holds copies of the arrays, of this one's kind and on its device.

    Raises:
        TypeError: `a` has another format, or `like` is no array.
        ValueError: The arrays of `a` do not fit each other.

    Example:
        >>> a = dk.sparse.matrix(scipy.sparse.eye(100, format="csr"), like=cupy.empty(0))
    """
    wrapped = _wrapped(a)
    if like is not None:
        wrapped, beside = copy.copy(wrapped), arrays.require("like", like)
        on_host = (to_host(arrays.require("", part)) for part in wrapped._arrays)
        wrapped._arrays = tuple(copy_beside(beside, part) for part in on_host)
    return wrapped
