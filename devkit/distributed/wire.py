"""Packets, and the kernels at both ends of the wire.

A packet holds a shard, flattened: its FP8 elements in blocks of 32, then a scale byte for each
block, padded to 16 bytes. A buffer of packets is a 2-D MX array, with a row for each.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, DeviceEpilog, DeviceMXArray, Index, Vector
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.position import grid_index, unravel
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import vector

from ..epilogs.chain import Epilog
from ..memory.sizes import ceil_div, round_up
from ..mx.argument import Blocks
from ..mx.formats import BLOCK, Element, scheme_of
from ..mx.scales import decode_scale
from ..runtime.arrays import Array
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan
from ..runtime.operations.tiling import THREADS, Use, cover, is_inside, locate, matrices_of, runs_of

WireFormat = Literal["e4m3", "e5m2"]
LANES = 8  # An epilog sees this many elements at a time.
_TURNS = 4  # A thread unpacks this many runs, a block's width apart. One is too little work.
_VALUES, _SUMS = vector(np.float32, LANES), vector(np.float32, BLOCK)


def packet_bytes(elements: int) -> int:
    blocks = ceil_div(elements, BLOCK)
    return blocks * BLOCK + round_up(blocks, WIDEST_ACCESS)


def packets_in(buffer: Array, elements: int, element: Element) -> Blocks:
    """Return a byte buffer as packets that each have room for that many `elements`."""
    room, size = round_up(elements, BLOCK), packet_bytes(elements)
    count = buffer.size // size
    data = replace(buffer, shape=(count, room), strides=(size, 1), dtype=element.dtype)
    scales = replace(
        buffer, address=buffer.address + room, shape=(count, room // BLOCK), strides=(size, 1)
    )
    return Blocks(data, scales, (count, room), scheme_of(element.name), "rows")


def _argument(packets: Blocks, is_written: bool = False) -> Blocks:
    packets = replace(packets, is_written=is_written)
    return packets.argument("regular" if packets.is_regular() else "A")


def _grid(packets: Blocks, lanes: int, count: int = 1) -> tuple[int, int]:
    return ceil_div(packets.shape[1], lanes * THREADS), count


def _plan_launch(
    target: Target, args: tuple[object, ...], kernel: CUDADispatcher, grid: tuple[int, int]
) -> LaunchPlan:
    plan = LaunchPlan(target)
    plan.launch(kernel, grid, THREADS, args)
    return plan


def _start(kernel: CUDADispatcher, grid: tuple[int, int], *args: object) -> None:
    run(_plan_launch, (args,), (kernel, grid))


@cuda.jit
def _pack(x: DeviceArray, packets: DeviceMXArray, first: int, size: int) -> None:
    column, shard = cuda.grid(1) * BLOCK, cuda.blockIdx.y
    if column < packets.shape[1]:
        store(packets, (first + shard, column), load(x, shard * size + column, BLOCK))


def pack(flat: Array, packets: Blocks, first: int = 0, count: int = 1, size: int = 0) -> None:
    """Quantise into `count` packets from `first` on. Shards start `size` apart, on whole blocks."""
    args = Use(flat, 1).argument("A"), _argument(packets, True), first, size
    _start(_pack, _grid(packets, BLOCK, count), *args)


@inlined
def _total(packets: DeviceMXArray, column: int) -> Vector:
    """Return the sum of a block over the packets, in the order of the ranks."""
    total = _SUMS(0)
    for rank in range(packets.shape[0]):
        scale = decode_scale(packets.scales[np.uint32(rank), np.uint64(column >> 5)])  # type: ignore[index]
        total = fma(load(packets.data, (rank, column), BLOCK).astype(np.float32), scale, total)
    return total


@inlined
def _column(turn: int) -> int:
    return ((cuda.blockIdx.x * _TURNS + turn) * THREADS + cuda.threadIdx.x) * LANES


@inlined
def _write(out: DeviceArray, place: int, epilog: DeviceEpilog, v: Vector) -> None:
    """Store `v`, put through the epilog, at a place of `out` that counts in row-major order."""
    if place < out.size:
        index = unravel(out.shape, place)
        store(out, index, epilog(v, index, out.shape))


@cuda.jit
def _unpack(packets: DeviceMXArray, epilog: DeviceEpilog, out: DeviceArray, size: int) -> None:
    shard, last = np.uint32(cuda.blockIdx.y), packets.shape[1] - LANES
    held = cuda.local.array(_TURNS, _VALUES)
    for turn in unroll(_TURNS):
        held[turn] = load(packets, (shard, np.uint64(min(_column(turn), last))), LANES)
    for turn in unroll(_TURNS):
        if _column(turn) < size:
            _write(out, shard * size + _column(turn), epilog, held[turn])


def unpack(packets: Blocks, size: int, epilog: Epilog, out: Array) -> None:
    """Dequantise shards of `size` end to end. They, and any rows of `out`, must hold whole runs."""
    args = _argument(packets), epilog, Use(out, 1, is_written=True).argument("A"), size
    _start(_unpack, _grid(packets, LANES * _TURNS, packets.shape[0]), *args)


@cuda.jit
def _sum(packets: DeviceMXArray, epilog: DeviceEpilog, out: DeviceArray) -> None:
    column = cuda.grid(1) * BLOCK
    if column < packets.shape[1]:
        total = _total(packets, column)
        for first in unroll(0, BLOCK, LANES):
            _write(out, column + first, epilog, total[first : first + LANES])


def add_up(packets: Blocks, epilog: Epilog, out: Array) -> None:
    """Sum the packets in the order of the ranks, into an `out` such as `unpack` takes."""
    args = _argument(packets), epilog, Use(out, 1, is_written=True).argument("A")
    _start(_sum, _grid(packets, BLOCK), *args)


@cuda.jit
def _sum_and_pack(packets: DeviceMXArray, packet: DeviceMXArray) -> None:
    column = cuda.grid(1) * BLOCK
    if column < packets.shape[1]:
        store(packet, (0, column), _total(packets, column))


def add_up_into(packets: Blocks, packet: Blocks) -> None:
    """Sum the packets in the order of the ranks, and quantise the sum into one packet."""
    _start(_sum_and_pack, _grid(packets, BLOCK), _argument(packets), _argument(packet, True))


@cuda.jit
def _unpack_one(out: DeviceArray, packets: DeviceMXArray, shard: int, extents: Index) -> None:
    matrix, row, column = locate(out, extents, LANES)
    if is_inside(out, extents, matrix, row, column):
        place = (matrix * extents[3] + row) * extents[4] + column
        store(out, grid_index(out.shape, matrix, row, column), load(packets, (shard, place), LANES))


def _plan_unpack_one(target: Target, packets: Blocks, shard: object, out: Array) -> LaunchPlan:
    plan, args = LaunchPlan(target), (Use(out, LANES, is_written=True), packets, shard)
    cover(plan, _unpack_one, args, runs_of(matrices_of(out.shape), LANES))
    return plan


def unpack_one(packets: Blocks, shard: int, out: Array) -> None:
    """Unpack one shard into any view."""
    run(_plan_unpack_one, (packets, shard, out), ())
