"""The kernels that take an array through an epilog: straight, with totals, or transposing it."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.formats import Format
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Index, Vector
from typing_ext.language.epilog import EpilogType
from typing_ext.language.totals import collecting
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.position import as_tuple, grid_index, position
from typing_ext.memory.regular import as_regular, index_into
from typing_ext.vectors.classes import vector

from ..runtime.operations.tiling import Matrices, is_inside, locate
from .reductions import flush_block, flush_row

MOST_THREADS = 256


class Sink(NamedTuple):
    """What becomes of the values, in a kernel whose argument `out` these functions get first.

    `write(out, index, v)` takes each run. `skip(out, matrix, row, column)` takes those outside the
    result. The threads of `together` columns all write, or all skip.
    """

    write: DeviceFunction
    skip: DeviceFunction = inlined(lambda out, matrix, row, column: None)
    together: int = 1


INTO_ARRAY, NOWHERE = Sink(store), Sink(inlined(lambda out, index, v: None))


@specialised
def _through(epilog: EpilogType, v: types.Type, at: types.Type) -> DeviceFunction:
    """Run the stages. With none, narrow floats stay packed, which some sinks are faster on."""
    return (lambda epilog, v, at: epilog(v, at)) if epilog.stages else lambda v: v


@functools.cache
def _visitor(lanes: int, sink: Sink, is_flat: bool) -> DeviceFunction:
    """Make the function that takes the run at a place from `x` to the sink."""
    write, skip, together = sink

    @inlined
    def visit(
        x: DeviceArray, epilog: DeviceEpilog, out: DeviceArray, extents: Index, place: Matrices
    ) -> None:
        matrix, row, column = place
        if is_inside(x, extents, matrix, row, column & -together):
            index = grid_index(x.shape, *place)
            at = position(index, lanes, x.shape[-1], is_flat)
            write(out, index, _through(epilog, load(x, index, lanes), at))
        elif matrix < extents[2]:
            skip(out, matrix, row, column)

    return visit


@functools.cache
def straight(lanes: int, sink: Sink, is_flat: bool) -> CUDADispatcher:
    """Make the kernel in which a thread takes one run."""
    visit = _visitor(lanes, sink, is_flat)

    @cuda.jit
    def apply_epilog(
        x: DeviceArray, epilog: DeviceEpilog, out: DeviceArray, extents: Index
    ) -> None:
        visit(x, epilog, out, extents, locate(x, extents, lanes))

    return apply_epilog


@functools.cache
def with_totals(lanes: int, sink: Sink, is_flat: bool) -> CUDADispatcher:
    """Make the kernel in which a thread takes `turns` of runs down and across, a grid apart."""
    visit = _visitor(lanes, sink, is_flat)

    @cuda.jit(launch_bounds=MOST_THREADS)
    def apply_with_totals(
        x: DeviceArray, stages: DeviceEpilog, out: DeviceArray, turns: Index, extents: Index
    ) -> None:
        epilog, (matrix, row, first) = collecting(stages, lanes), locate(x, extents, lanes)
        across, down = cuda.gridsize(2)
        for _ in range(turns[0]):
            column = first
            for _ in range(turns[1]):
                visit(x, epilog, out, extents, (matrix, row, column))
                column = index_into(x, column + across * lanes)
            flush_row(epilog, grid_index(x.shape, matrix, row, first))
            row = index_into(x, row + down)
        flush_block(epilog, grid_index(x.shape, matrix, row, first))

    return apply_with_totals


class Panel(NamedTuple):
    """A square of elements that passes through shared memory, in chunks of 16 bytes."""

    format: Format
    side: int

    @property
    def lanes(self) -> int:
        return max(2, WIDEST_ACCESS // self.format.dtype.itemsize)


class _PanelSteps(NamedTuple):
    """A panel's device functions. It lies transposed: a line is one column of the result."""

    fill: DeviceFunction
    read: DeviceFunction
    write: DeviceFunction
    drain: DeviceFunction


@functools.cache
def _panel_steps(panel: Panel, lanes: int, threads: int) -> _PanelSteps:
    side, width, dtype = panel.side, panel.lanes, panel.format.dtype
    chunks = side // width
    chunk = vector(dtype, width)
    run = vector(panel.format.widened.dtype, lanes)
    turns, lines = side * chunks // threads, threads // chunks

    @inlined
    def slot(line: int, row: int) -> tuple[np.uint32, np.uint32]:
        """Permute each line's chunks, so that the lines of neighbouring runs use other banks."""
        return np.uint32(line), np.uint32(row ^ (np.uint32(line) // width & 7) * width)

    @inlined
    def own_chunk(turn: int) -> tuple[np.uint32, np.uint32]:
        thread = np.uint32(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x)
        return np.uint32(thread // chunks + turn * lines), np.uint32(thread % chunks * width)

    @inlined
    def in_array(turned: DeviceArray, corner: Matrices, turn: int) -> tuple[bool, Index]:
        (line, row), (matrix, top, left) = own_chunk(turn), corner
        line, row = index_into(turned, left + line), index_into(turned, top + row)
        is_there = (line < turned.shape[-2]) & (row < turned.shape[-1])
        return is_there, grid_index(turned.shape, matrix, line, row)

    @inlined
    def fill(staged: DeviceArray, turned: DeviceArray, corner: Matrices) -> None:
        held = cuda.local.array(turns, chunk)
        for turn in unroll(turns):
            is_there, index = in_array(turned, corner, turn)
            held[turn] = load(turned, index, width) if is_there else chunk(0)
        for turn in unroll(turns):
            store(staged, slot(*own_chunk(turn)), held[turn])
        cuda.syncthreads()

    @inlined
    def drain(staged: DeviceArray, turned: DeviceArray, corner: Matrices) -> None:
        cuda.syncthreads()
        for turn in range(turns):
            is_there, index = in_array(turned, corner, turn)
            if is_there:
                store(turned, index, load(staged, slot(*own_chunk(turn)), width))

    @inlined
    def read(staged: DeviceArray, row: int, column: int) -> Vector:
        v = run(0)
        for lane in unroll(lanes):
            v = v.replace(lane, load(staged, slot(column | lane, row), 1)[0])
        return v

    @inlined
    def write(staged: DeviceArray, row: int, column: int, v: Vector) -> None:
        for lane in unroll(lanes):
            store(staged, slot(column | lane, row), v[lane])

    return _PanelSteps(fill, read, write, drain)


def transposing_block(side: int, lanes: int) -> tuple[int, int, int]:
    return side // lanes, min(side, MOST_THREADS * lanes // side), 1


@functools.cache
def transposing(
    lanes: int, sink: Sink, axis: int, source: Panel | None, target: Panel | None
) -> CUDADispatcher:
    """Make the kernel for arrays that are contiguous along `axis`, which counts from the front.

    `x` comes with that axis last and the result's columns before it if there is a `source` panel,
    and likewise `out` for a `target`. Otherwise they come as they are. `shape` is the result's,
    with `axis` moved to its rows.
    """
    panel, (write, skip, _) = source or target, sink
    assert panel
    side, (across, down, _) = panel.side, transposing_block(panel.side, lanes)
    given, made = (_panel_steps(own or panel, lanes, across * down) for own in (source, target))
    fill, read, stage, drain = given.fill, given.read, made.write, made.drain
    source_dtype, target_dtype = ((own or panel).format.dtype for own in (source, target))
    has_source, has_target = bool(source), bool(target)

    @cuda.jit(launch_bounds=across * down)
    def apply_transposing(
        x: DeviceArray, stages: DeviceEpilog, out: DeviceArray, shape: Index, extents: Index
    ) -> None:
        epilog, (matrix, first_row, first) = collecting(stages, lanes), locate(x, extents, lanes)
        top, left = (first_row - cuda.threadIdx.y) // down * side, cuda.blockIdx.x * side
        corner, column = (matrix, top, left), np.uint32(cuda.threadIdx.x * lanes)
        batch = grid_index(shape, matrix, 0, 0)[:-2]
        if has_source:
            read_from = as_regular(cuda.shared.array((side, side), source_dtype, alignment=16))
            fill(read_from, x, corner)
        if has_target:
            written_to = as_regular(cuda.shared.array((side, side), target_dtype, alignment=16))
        for turn in range(side // down):
            row = np.uint32(cuda.threadIdx.y + turn * down)
            place = index_into(x, top + row)
            index = batch[:axis] + as_tuple(place) + batch[axis:] + as_tuple(first)
            if (place < shape[-2]) & (first < shape[-1]):
                v = read(read_from, row, column) if has_source else load(x, index, lanes)
                result = epilog(v, position(index, lanes, shape[-1]))
                if has_target:
                    stage(written_to, row, column, result)
                else:
                    write(out, index, result)
            else:
                skip(out, matrix, place, first)
            flush_row(epilog, index)
        flush_block(epilog, batch + as_tuple((0, first)))
        if has_target:
            drain(written_to, out, corner)

    return apply_transposing
