"""How the mma.sync kernel fills a stage and multiplies it: as it is, decoded, or as doubles."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda
from numpy.typing import DTypeLike

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import COMPLEX, FLOAT64
from typing_ext.core.hints import DeviceArray, Index, Vector
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.position import broadcast_index
from typing_ext.memory.shared_memory import load_shared, shared_address
from typing_ext.tensor_cores.tiles import PANEL_BYTES
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import bitcast, concat, map_lanes

from .. import tile
from .configs import DoublesConfig, WarpsConfig
from .decoders import STEP, Decoder
from .hints import Accumulator, Coded, Matrix, Tile
from .variant import Variant, corner_finder, orienter, stored_shape

_DOUBLE = vector(np.float64, 1)
_FRAGMENTS, HELD = 8, 4  # A warp has so many fragments of B, and holds back the last ones.
Held = tuple[DeviceArray, DeviceArray]  # These are fragments of A, and of B.


class Feed(NamedTuple):
    """`fill(stage, step, a, b, second, index, batch)` starts a step's copies, and
    `multiply(stage, step, sums, held, row, column)` adds its products to sums of `dtype`.

    The operands of a step's last products wait in `held`, so that the tensor cores have work right
    after the next barrier. Those are vectors of the `operands` classes, of A and of B, and
    `flush(sums, held)` multiplies them. The schedule counts `steps` of these steps as one.
    """

    fill: DeviceFunction
    multiply: DeviceFunction
    flush: DeviceFunction
    operands: tuple[DeviceFunction, DeviceFunction]
    dtype: DTypeLike
    steps: int = 1


def _stages_of(variant: Variant, side: int, lines: int, offset: int, pitch: int) -> DeviceFunction:
    """Return the function that gives a stage's tile of a or b, as it is stored."""
    dtype = variant.formats[side].dtype
    rows, columns = stored_shape(variant.is_k_major[side], lines, PANEL_BYTES // dtype.itemsize)
    return inlined(lambda stage: tile.shared(dtype, rows, columns, offset + stage * pitch))


@functools.cache
def _line_finder(variant: Variant, config: WarpsConfig) -> DeviceFunction:
    """Return the function that says which line of B's tile is a warp's j-th, of 64."""
    distance = config.columns // 2 if variant.is_gated else 32
    return inlined(lambda column, j: column + j % 32 + j // 32 * distance)


def _filler(variant: Variant, config: WarpsConfig) -> tuple[DeviceFunction, ...]:
    """Return the function that fills a stage, and those that give its tiles as M x K and N x K."""
    pitch, threads = (config.rows + config.columns) * PANEL_BYTES, config.threads
    a_at = _stages_of(variant, 0, config.rows, 0, pitch)
    b_at = _stages_of(variant, 1, config.columns, config.rows * PANEL_BYTES, pitch)
    a_corner, b_corner = map(corner_finder, variant.is_k_major)
    depth = PANEL_BYTES // variant.formats[0].dtype.itemsize
    as_a, as_b = (orienter(not is_k_major) for is_k_major in variant.is_k_major)
    parts, axis = 1 + variant.is_gated, int(not variant.is_k_major[1])

    @inlined
    def fill(
        stage: int, step: int, a: Matrix, b: Matrix, second: Matrix, index: Index, batch: Index
    ) -> None:
        tile.copy_async(a_at(stage), a, a_corner(a.shape, index, index[-2], step * depth), threads)
        corner = b_corner(b.shape, batch, index[-1], step * depth)
        for part in unroll(parts):
            tile.copy_async(
                b_at(stage).part(part, parts, axis), second if part else b, corner, threads
            )

    return fill, inlined(lambda stage: as_a(a_at(stage))), inlined(lambda stage: as_b(b_at(stage)))


def _half_a_unit_up(x: np.float32) -> np.uint32:
    bits = bitcast(x, np.uint32)
    return np.uint32(bits + 0x1000 if x == x else bits)


_lane_to_tf32 = ptx(
    "cvt.rna.tf32.f32 $0, $1;",
    np.uint32,
    np.float32,
    portable=_half_a_unit_up,
    cc=(8, 0),
    pure=True,
)


@inlined
def _to_tf32(v: Vector) -> Vector:
    """The tensor cores drop the low bits, which alone would shrink every product."""
    return map_lanes(_lane_to_tf32, v).view(np.float32)


def _feed_of(
    variant: Variant,
    config: WarpsConfig,
    of_a: DeviceFunction,
    of_b: DeviceFunction,
    dtype: DTypeLike,
    lanes: int,
    turns: int,
) -> Feed:
    """Return the feed whose step is so many `turns` of mma.sync, with `lanes` of A in each.

    `of_a(tile, row, turn)` loads a fragment of A, and `of_b(tile, line, turn)` two of B.
    """
    (fill, a_at, b_at), line_of = _filler(variant, config), _line_finder(variant, config)
    first, second, down = vector(dtype, lanes), vector(dtype, lanes // 2), config.warp_rows // 16
    at_once = _FRAGMENTS - HELD

    @inlined
    def flush(sums: Accumulator, held: Held) -> None:
        for j in unroll(HELD):
            for i in unroll(down):
                sums[i, at_once + j] = tile.mma(held[0][i], held[1][j], sums[i, at_once + j])

    @inlined
    def multiply(
        stage: int, step: int, sums: Accumulator, held: Held, row: int, column: int
    ) -> None:
        a, b = a_at(stage), b_at(stage)
        flush(sums, held)
        for turn in unroll(turns):
            for i in unroll(down):
                held[0][i] = of_a(a, row + 16 * i, turn)
            for j in unroll(0, _FRAGMENTS, 2):
                pair = of_b(b, line_of(column, 8 * j), turn)
                for side in unroll(2):
                    if turn == turns - 1 and j >= at_once:
                        held[1][j + side - at_once] = pair[side]
                    else:
                        for i in unroll(down):
                            sums[i, j + side] = tile.mma(held[0][i], pair[side], sums[i, j + side])

    is_double = isinstance(config, DoublesConfig)
    return Feed(fill, multiply, flush, (first, second), dtype if is_double else variant.sums.dtype)


def _direct(variant: Variant, config: WarpsConfig) -> Feed:
    dtype = variant.formats[0].dtype
    depth, rounded = 32 // dtype.itemsize, _to_tf32 if dtype == np.float32 else inlined(lambda v: v)

    @inlined
    def of_b(b: Tile, line: int, turn: int) -> tuple[Vector, Vector]:
        left, right = tile.load_b(b.T, turn * depth, line)
        return rounded(left), rounded(right)

    of_a = inlined(lambda a, row, turn: rounded(tile.load_a(a, row, turn * depth)))
    return _feed_of(variant, config, of_a, of_b, dtype, depth // 2, 4)


def _decoded(variant: Variant, config: WarpsConfig, decoder: Decoder) -> Feed:
    """A raw tile serves several steps, so two of them take turns beside the stages of A."""
    (read, stash, share), steps, depth = decoder.functions, decoder.steps, decoder.depth
    lines, threads, down = config.columns, config.threads, config.warp_rows // 16
    a_at = _stages_of(variant, 0, config.rows, 0, config.rows * PANEL_BYTES)
    a_corner, as_a = corner_finder(variant.is_k_major[0]), orienter(not variant.is_k_major[0])
    offset, line_of = config.stages * config.rows * PANEL_BYTES, _line_finder(variant, config)
    parts, is_scaled = 1 + variant.is_gated, decoder.is_scaled
    operand, pitch = vector(decoder.format.dtype, 8), decoder.factor_bytes

    @inlined
    def raw_at(step: int) -> tuple[Tile, int]:
        turn = step // steps & 1
        factors = shared_address(offset + lines * (2 * PANEL_BYTES + turn * pitch))
        return tile.shared(np.uint8, lines, PANEL_BYTES, offset)[turn], factors

    @inlined
    def fill(
        stage: int, step: int, a: Matrix, b: Coded, second: Coded, index: Index, batch: Index
    ) -> None:
        tile.copy_async(a_at(stage), a, a_corner(a.shape, index, index[-2], step * STEP), threads)
        if step % steps == 0:
            (raw, factors), turn = raw_at(step), step // steps
            corner = broadcast_index(b[0].shape, batch, index[-1], turn * PANEL_BYTES)
            for part in unroll(parts):
                tile.copy_async(raw.part(part, parts), second[0] if part else b[0], corner, threads)
            if is_scaled:
                for line in range(cuda.threadIdx.x, lines, threads):
                    side, own = divmod(line, lines // parts)
                    scales = read(second[1] if side else b[1], batch, index[-1] + own, turn * depth)
                    stash(factors + line * pitch, scales)

    @inlined
    def multiply(stage: int, step: int, sums: Accumulator, _: Held, row: int, column: int) -> None:
        a, (raw, factors) = as_a(a_at(stage)), raw_at(step)
        held = cuda.local.array((down, 4), operand)
        for i in unroll(down):
            for k in unroll(4):
                held[i, k] = tile.load_a(a, row + 16 * i, 16 * k)
        for j in unroll(8):
            b = share(raw, factors, column + (cuda.laneid >> 2), line_of(0, 8 * j), step % steps)
            for k in unroll(4):
                for i in unroll(down):
                    sums[i, j] = tile.mma(held[i, k], b[4 * k : 4 * k + 4], sums[i, j])

    return Feed(
        fill, multiply, inlined(lambda sums, held: None), (operand, operand), np.float32, steps
    )


@inlined
def _one_by_one(a: Tile, row: int, k: tuple[int, int], skip: int) -> Vector:
    """Load a first operand's doubles in their order. Merged loads would need moves at every use."""
    return concat(
        load_shared(a.address(row, k[0]) + skip, _DOUBLE, True),
        load_shared(a.address(row + 8, k[0]) + skip, _DOUBLE, True),
        load_shared(a.address(row, k[1]) + skip, _DOUBLE, True),
        load_shared(a.address(row + 8, k[1]) + skip, _DOUBLE, True),
    )


def _doubles(variant: Variant, config: WarpsConfig) -> Feed:
    """Both operands may order K as they like, so each thread takes the places that load fastest.

    Those are neighbours, or for float64 places that meet no bank twice however a tile lies.
    """
    format = variant.formats[0]
    dtype = (COMPLEX[FLOAT64] if format.part else FLOAT64).dtype
    own, operand = PANEL_BYTES // format.dtype.itemsize // 4, vector(dtype, 4)
    are_neighbours = format is not FLOAT64

    @inlined
    def places(turn: int) -> tuple[int, int]:
        t = cuda.laneid & 3
        if are_neighbours:
            return t * own + 2 * turn, t * own + 2 * turn + 1
        k = t & 1 | (t ^ 2 * turn) << 1 | t >> 1 << 3
        return k, k ^ 2

    def pair_reader(is_k_major: bool) -> DeviceFunction:
        if is_k_major and are_neighbours:
            return inlined(lambda t, line, k: t.load(line, k[0], 2).astype(dtype))
        return inlined(
            lambda t, line, k: concat(t.load(line, k[0], 1), t.load(line, k[1], 1)).astype(dtype)
        )

    a_pair, b_pair = map(pair_reader, variant.is_k_major)

    @inlined
    def converted(a: Tile, row: int, k: tuple[int, int]) -> Vector:
        top, bottom = a_pair(a, row, k), a_pair(a, row + 8, k)
        return concat(top[:1], bottom[:1], top[1:], bottom[1:])

    def of_complex128(a: Tile, row: int, k: tuple[int, int]) -> Vector:
        return operand(_one_by_one(a, row, k, 0), _one_by_one(a, row, k, 8))

    of_doubles = of_complex128 if format.part else lambda a, row, k: _one_by_one(a, row, k, 0)
    read_a = inlined(of_doubles) if format.real is FLOAT64 else converted

    @inlined
    def of_b(b: Tile, line: int, turn: int) -> tuple[Vector, Vector]:
        first = line + (cuda.laneid >> 2 & 7)
        return b_pair(b, first, places(turn)), b_pair(b, first + 8, places(turn))

    of_a = inlined(lambda a, row, turn: read_a(a, row + (cuda.laneid >> 2 & 7), places(turn)))
    return _feed_of(variant, config, of_a, of_b, dtype, 4, own // 2)


def feed_for(variant: Variant, config: WarpsConfig, decoder: Decoder | None) -> Feed:
    if decoder:
        return _decoded(variant, config, decoder)
    return (_doubles if isinstance(config, DoublesConfig) else _direct)(variant, config)
