"""A factor of the product, as kernels take it: with its contiguous axis last."""

from dataclasses import dataclass, replace

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import (
    BFLOAT16,
    FLOAT16,
    INT32,
    INTEGERS,
    UINT8,
    Format,
    format_of_dtype,
)
from typing_ext.core.promotion import promote

from ..mx.argument import Blocks
from ..mx.array import MXArray
from ..mx.formats import ELEMENTS, Element, Scheme
from ..mx.per_tensor import FP8Array
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike
from ..runtime.operations.tiling import Use

Factor = ArrayLike | MXArray | FP8Array
INT8 = INTEGERS["int", 8]


@dataclass(frozen=True)
class Operand:
    """One factor. Its `lines` are a's rows or b's columns. If `is_k_major`, K is its last axis."""

    name: str
    stored: Array | Blocks
    is_k_major: bool

    @property
    def format(self) -> Format | None:
        """The format of the elements, or None for MX."""
        return None if isinstance(self.stored, Blocks) else format_of_dtype(self.stored.dtype)

    @property
    def lines(self) -> int:
        return self.stored.shape[-2 if self.is_k_major else -1]

    @property
    def depth(self) -> int:
        return self.stored.shape[-1 if self.is_k_major else -2]

    @property
    def chunk_lanes(self) -> int:
        """The number of elements that 16 bytes hold."""
        if isinstance(self.stored, Blocks):
            return WIDEST_ACCESS * self.stored.element.packing
        return WIDEST_ACCESS // self.stored.dtype.itemsize

    @property
    def element(self) -> Element | None:
        """The format of the codes, if a kernel can decode them: along K, as FP8 or MX."""
        if isinstance(self.stored, Blocks):
            return self.stored.element if self.is_k_major else None
        found = (e for e in ELEMENTS.values() if e.dtype == self.stored.dtype)
        return next(found, None) if self.is_k_major else None

    @property
    def scheme(self) -> Scheme | None:
        return self.stored.scheme if isinstance(self.stored, Blocks) else None

    def unscaled(self) -> "Operand":
        """Return the operand's elements alone."""
        return replace(self, stored=self.stored.data) if isinstance(self.stored, Blocks) else self

    @property
    def codes(self) -> Array:
        """The elements as bytes."""
        array = self.stored.data if isinstance(self.stored, Blocks) else self.stored
        return replace(array, dtype=UINT8.dtype, writable=False)

    def named_arrays(self) -> dict[str, Array]:
        if isinstance(self.stored, Blocks):
            return {self.name: self.stored.data, f"{self.name}.scales": self.stored.scales}
        return {self.name: self.stored}

    def turned(self) -> "Operand":
        """Return the same factor with its last two axes swapped."""
        assert isinstance(self.stored, Array)
        return Operand(self.name, self.stored.moveaxis(-1, -2), not self.is_k_major)

    @property
    def scale_lanes(self) -> int:
        """The scales that one aligned access reads, if there are any. A tile has runs of 4."""
        if not isinstance(self.stored, Blocks):
            return 0
        most = 4 if self.stored.layout == "tiled" else 16
        return next(
            (n for n in (16, 8, 4, 2) if n <= most and Use(self.stored.scales, n).is_regular()), 1
        )

    def use(self, lanes: int) -> Use | Blocks:
        return self.stored if isinstance(self.stored, Blocks) else Use(self.stored, lanes)


def _without_repeats(array: Array) -> Array:
    """Return the array with an extent of 1 for each batch axis that only repeats a matrix."""
    pairs = zip(array.shape[:-2], array.strides, strict=False)
    return replace(
        array, shape=(*(n if step else min(n, 1) for n, step in pairs), *array.shape[-2:])
    )


def operand(name: str, value: Factor) -> tuple[Operand, tuple[int, ...]]:
    """Return the factor called "a" or "b", and its shape as the caller sees it."""
    k_axis = -1 if name == "a" else -2
    if isinstance(value, MXArray):
        blocks = replace(value._blocks(), tensor_scale=None)  # A stage applies that to the sums.
        if len(blocks.shape) < 2 or value.axis < -2:
            raise ValueError(
                f"{name} must be a matrix with its blocks along one of its last two axes"
            )
        return Operand(name, blocks, value.axis == k_axis), value.shape
    array = given = (
        value._elements() if isinstance(value, FP8Array) else arrays.require(name, value)
    )
    format = format_of_dtype(array.dtype, f"the dtype of {name}")
    if not (format.real.is_float or format is INT8):
        raise DTypeError(f"{name} must hold floats, complex numbers or int8, not {array.dtype}")
    if not array.shape:
        raise ValueError(f"{name} must have at least one axis")
    if len(array.shape) == 1:
        return Operand(name, array.with_axes_added([-2]), True), given.shape
    found = Operand(name, _without_repeats(array), k_axis == -1)
    down, across = (
        abs(step) if n > 1 else float("inf")
        for n, step in zip(array.shape[-2:], array.strides[-2:], strict=True)
    )
    return found.turned() if down < across else found, given.shape


def natural_format(a: Operand, b: Operand) -> Format:
    return product_format(a.format, b.format)


def product_format(a: Format | None, b: Format | None) -> Format:
    """Return the result's format. FP8, and None for MX, take that of the other, or bfloat16."""
    if a is b is INT8:
        return INT32
    wide = {format for format in (a, b) if format and format.bits > 8}
    if len({bool(format.part) for format in wide}) > 1:
        return promote(*wide)
    if len(wide) > 1 or INT8 in (a, b):
        raise DTypeError(
            f"a has dtype {a or 'MX'} and b has dtype {b or 'MX'}; convert one of them"
        )
    return wide.pop() if wide else BFLOAT16


def tensor_format(a: Operand, b: Operand) -> Format | None:
    """Return the narrow type in which tensor cores can multiply them, if there is one."""
    natural = natural_format(a, b)
    return {FLOAT16: FLOAT16, BFLOAT16: BFLOAT16, INT32: INT8}.get(natural)


def sums_format(a: Operand, b: Operand) -> Format:
    """Return the format of the accumulator."""
    return natural_format(a, b).widened
