"""Products of whole shared tiles into an accumulator."""

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, INTEGERS
from typing_ext.core.hints import Vector
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector as VectorType
from typing_ext.core.types import constant
from typing_ext.language.unroll import unroll
from typing_ext.memory.shared_memory import is_emulated
from typing_ext.tensor_cores import signatures
from typing_ext.tensor_cores import wgmma as native
from typing_ext.tensor_cores.accumulators import require_accumulator
from typing_ext.tensor_cores.algebra import as_operand
from typing_ext.tensor_cores.fragments import Spread
from typing_ext.tensor_cores.hints import Sums, Tile
from typing_ext.tensor_cores.tiles import Layout, layout_of
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from ..reduce.warp import thread_rank
from .fragments import fragment_place, load_a, load_b
from .instructions import SUMS_OF, as_multiplied, mma

WARPGROUP_ROWS = 64


def _operands(what: str, sums: types.Type, a: types.Type, b: types.Type) -> tuple[Layout, Layout]:
    require_accumulator(what, sums)
    left, right = layout_of(what, a), layout_of(what, b)
    is_fp8 = {left.format, right.format} <= {E4M3, E5M2}
    if left.shape[1] != right.shape[0] or not (is_fp8 or left.format is right.format):
        raise refuse(f"{what} cannot multiply a {a} by a {b}")
    if sums.format is not SUMS_OF.get(left.format, FLOAT32):
        raise refuse(f"{what} cannot add products of {left.format} to an {sums}")
    return left, right


def _require_fragments(what: str, sums: types.Type, a: Spread, b: types.Type) -> None:
    total, right = require_accumulator(what, sums), layout_of(what, b)
    if a.format is not right.format or a.format not in (FLOAT16, BFLOAT16):
        raise refuse(
            f"{what} takes fragments of its tile's type, which is float16 or bfloat16, and got {a} "
            f"and a {b}; convert them with astype()"
        )
    if (a.rows, a.columns, total.format) != (total.rows, right.shape[0], FLOAT32):
        raise refuse(f"{what} cannot add the product of {a} and a {b} to an {sums}")
    if total.columns > right.shape[1]:
        raise refuse(f"{what} cannot fill an {sums} from a {b}")


def _of_fragments(sums: types.Type, a: Spread, b: types.Type) -> DeviceFunction:
    _require_fragments("multiply()", sums, a, b)

    def product(sums: Sums, a: Sums, b: Tile, column: int) -> None:
        for k in unroll(0, a.columns, 16):
            for j in unroll(0, sums.columns, 16):
                left, right = load_b(b, k, column + j)
                for i in unroll(sums.rows // 16):
                    held = as_operand(a, i, k)
                    sums[i, j // 8] = mma(held, left, sums[i, j // 8])
                    sums[i, j // 8 + 1] = mma(held, right, sums[i, j // 8 + 1])

    return product


@called_as(signatures.multiply)
@specialised
def multiply(
    sums: types.Type, a: types.Type, b: types.Type, row: types.Type = 0, column: types.Type = 0
) -> DeviceFunction:
    """Add a part of the product of two tiles to a warp's sums, with mma.sync.

    Args:
        sums: The warp's accumulator, whose shape is that of the part.
        a: An M x K tile that `load_a` takes, where K fills a multiple of 32 bytes. It may also be
            the warp's own rows, as fragments of float16 or bfloat16.
        b: A K x N tile of the same type.
        row: The part's first row in the product.
        column: The part's first column in the product.

    Raises:
        KernelTypeError: If the tiles' shapes or types do not match.

    Example:
        >>> sums = tile.accumulator(32, 64)
        >>> tile.multiply(sums, a_tile, b_tile, 32 * warp)
    """
    if isinstance(a, Spread):
        return _of_fragments(sums, a, b)
    depth = _operands("multiply()", sums, a, b)[0].shape[1]
    step = 32 // a.layout.format.dtype.itemsize
    if depth % step:
        raise refuse(
            f"multiply() needs a multiple of {step} columns in its first tile, not {depth}"
        )
    down, operand = sums.rows // 16, vector(a.layout.format.dtype, step // 2)

    def product(sums: Sums, a: Tile, b: Tile, row: int, column: int) -> None:
        held = cuda.local.array(down, operand)
        for k in unroll(0, depth, step):
            for i in unroll(down):
                held[i] = load_a(a, row + 16 * i, k)
            for j in unroll(0, sums.columns, 16):
                left, right = load_b(b, k, column + j)
                for i in unroll(down):
                    sums[i, j // 8] = mma(held[i], left, sums[i, j // 8])
                    sums[i, j // 8 + 1] = mma(held[i], right, sums[i, j // 8 + 1])

    return product


@specialised
def _along_k(tile: types.Type, row: types.Type, k: types.Type) -> DeviceFunction:
    """Return eight elements of a row as the hardware sees them, however the tile is stored."""
    if not tile.layout.is_transposed:
        return lambda tile, row, k: as_multiplied(tile.load(row, k, 8))
    zeros = vector(np.float32, 8)

    def gather(tile: Tile, row: int, k: int) -> Vector:
        v = zeros(0)
        for lane in range(8):
            v = v.replace(lane, tile.load(row & ~1, k + lane, 2)[row & 1])
        return v

    return gather


def _from_registers(sums: types.Type, a: VectorType, b: types.Type) -> DeviceFunction:
    right, total = layout_of("wgmma()", b), require_accumulator("wgmma()", sums)
    depth, columns = right.shape
    fits = (total.rows, total.columns, total.format, a.format) == (
        16,
        columns,
        FLOAT32,
        right.format,
    )
    if not fits or a.format not in (FLOAT16, BFLOAT16) or depth != 2 * a.count or columns > 256:
        raise refuse(
            f"wgmma() takes K / 2 lanes of float16 or bfloat16 by K x N into 16 x N, N to 256, "
            f"not {a}, {b} and {sums}"
        )
    steps = depth // 16

    @inlined
    def add_step(sums: Sums, a: Vector, b: Tile, k: int, accumulate: bool) -> None:
        for j in range(0, columns // 8, 2):
            operands = load_b(b, k, 8 * j)
            for side in range(2):
                before = sums[0, j + side]
                sums[0, j + side] = mma(
                    a, operands[side], before if accumulate else before.dtype(0)
                )

    def product(sums: Sums, a: Vector, b: Tile, accumulate: bool) -> None:
        if not is_emulated():
            return native.issue(sums, a, b, accumulate)
        for step in range(steps):
            add_step(sums, a[:8], b, 16 * step, accumulate or step > 0)
            a = rotated(a)

    rotated = inlined((lambda a: concat(a[8:], a[:8])) if steps > 1 else lambda a: a)
    return product


def _from_fragments(sums: types.Type, a: Spread, b: types.Type) -> DeviceFunction:
    _require_fragments("wgmma()", sums, a, b)
    if (sums.rows, sums.columns) != (16, b.layout.shape[1]) or sums.columns > 256:
        raise refuse(
            f"wgmma() takes 16 x K by K x N into 16 x N, N to 256, not {a}, {b} and {sums}"
        )

    def product(sums: Sums, a: Sums, b: Tile, accumulate: bool) -> None:
        if not is_emulated():
            return native.issue(sums, a, b, accumulate)
        if not accumulate:
            sums[:] = 0
        return multiply(sums, a, b)

    return product


@called_as(signatures.wgmma)
@specialised
def wgmma(
    sums: types.Type, a: types.Type, b: types.Type, accumulate: types.Type = True
) -> DeviceFunction:
    """Start multiplying two tiles on a warpgroup of four warps. This needs Hopper.

    Until `wgmma_wait`, nothing else may touch the sums or the tiles.

    Args:
        sums: Each warp's accumulator of 16 x N, for its own 16 rows. N is at most 256.
        a: A 64 x K tile of float16, bfloat16, FP8, int8 or float32, which counts as TF32. For the
            first two it may be in registers: each warp's fragments of 16 x K, or a vector with the
            lanes of `load_a` for each 16 of K.
        b: A K x N tile. All but 16-bit types must be stored along K, so `b` is then a tile's `.T`.
        accumulate: Whether to add the product to the sums, or to replace them.

    Raises:
        KernelTypeError: If the shapes, types or orientations are not those.

    Example:
        >>> tile.wgmma(sums, a_tile, b_tile.T)
        >>> tile.wgmma_wait(sums)
    """
    if isinstance(a, Spread):
        return _from_fragments(sums, a, b)
    if isinstance(a, VectorType):
        return _from_registers(sums, a, b)
    left, right = _operands("wgmma()", sums, a, b)
    if left.format not in (FLOAT16, BFLOAT16, E4M3, E5M2, INTEGERS["int", 8], FLOAT32):
        raise refuse(f"wgmma() takes float16, bfloat16, FP8, int8 or float32, not {left.format}")
    if (
        (left.shape[0], sums.rows, sums.columns) != (WARPGROUP_ROWS, 16, right.shape[1])
        or sums.columns > 256
        or left.shape[1] % 16
    ):
        raise refuse(
            f"wgmma() takes 64 x K by K x N into 16 x N, N to 256, not {a}, {b} and {sums}"
        )
    if left.format.bits != 16 and (left.is_transposed or not right.is_transposed):
        name = "FP8" if left.format in (E4M3, E5M2) else left.format
        raise refuse(f"wgmma() needs {name} stored along K: a as it is, and b as a tile's .T")
    fragment = vector(sums.format.dtype, 4)

    def product(sums: Sums, a: Tile, b: Tile, accumulate: bool) -> None:
        if not is_emulated():
            return native.issue(sums, a, b, accumulate)
        row, column = fragment_place()
        row += thread_rank() >> 1 & 48
        for k in range(0, a.columns, 8):
            top, bottom = _along_k(a, row, k), _along_k(a, row + 8, k)
            for j in range(sums.columns // 8):
                x, y = _along_k(b.T, 8 * j + column, k), _along_k(b.T, 8 * j + column + 1, k)
                part = fragment(
                    (top * x).sum(), (top * y).sum(), (bottom * x).sum(), (bottom * y).sum()
                )
                sums[0, j] = sums[0, j] + part if accumulate or k else part

    return product


@called_as(signatures.wgmma_wait)
@specialised
def wgmma_wait(
    sums: types.Type, pending: types.Type = 0, done: types.Type = False
) -> DeviceFunction:
    """Wait for the products that `wgmma` has started.

    Args:
        sums: Their accumulator, which can be read once none is pending.
        pending: The constant number of the latest products that may still be running.
        done: True if those are all products into other accumulators, so that `sums` can be read.

    Raises:
        KernelTypeError: If `sums` is no accumulator, or `pending` is not constant.

    Example:
        >>> tile.wgmma_wait(sums)
    """
    require_accumulator("wgmma_wait()", sums)
    count = constant("pending", pending)
    is_done = int(constant("done", done) or not count)

    def wait(sums: Sums) -> None:
        if is_emulated():
            cuda.threadfence_block()
        else:
            native.wait(sums, count, is_done)

    return wait
