"""The two kernels that quantise: along rows, and down columns."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from typing_ext.access import load
from typing_ext.classes import vector
from typing_ext.define import inlined
from typing_ext.formats import Format
from typing_ext.position import grid_index
from typing_ext.regular import edges_of, index_into
from typing_ext.unroll import unroll

from ..runtime.tiling import is_inside, locate
from .access import clear_padding, store
from .formats import BLOCK


@functools.cache
def along_rows(lanes: int) -> Any:
    @cuda.jit
    def quantize(x: Any, epilog: Any, seed: Any, q: Any, plan: Any) -> None:
        matrix, row, column = place = locate(x, plan, lanes)
        if is_inside(x, plan, matrix, row, column & -BLOCK):
            index = grid_index(x.shape, *place)
            store(q, index, epilog(load(x, index, lanes), index, edges_of(x)), seed=seed)
        elif matrix < plan[2]:
            clear_padding(q, *place)

    return quantize


class Patch(NamedTuple):
    """A thread transposes `rows` by `columns` elements in its registers; `block` is in threads."""

    rows: int
    columns: int
    block: tuple[int, int]


@functools.cache
def down_columns(patch: Patch, axis: int, held: Format, has_stages: bool, both: bool) -> Any:
    """`axis` counts from the front. `down` is the result with it last; `across` has x's axes."""
    height, width, spacing = patch.rows, patch.columns, min(patch.block[0], 32)
    row_of_patch, column_of_patch = vector(held.dtype, width), vector(held.widened.dtype, height)
    shared_columns = BLOCK if both else width  # Threads that share a block leave together.

    @inlined
    def in_x(batch: Any, row: int, column: int) -> Any:
        return batch[:axis] + (row,) + batch[axis:] + (column,)  # noqa: RUF005

    @cuda.jit
    def quantize_columns(x: Any, epilog: Any, seed: Any, down: Any, across: Any, plan: Any) -> None:
        matrix, band, left = locate(x, plan, width)
        top, column = np.int64(index_into(x, band * height)), np.int64(left)
        rows, columns = x.shape[axis], x.shape[-1]
        if top + height > rows or column + width > columns:
            for j in range(width):
                clear_padding(down, matrix, column + j, top)
            for i in range(height):
                clear_padding(across, matrix, top + i, column)
        if top & -BLOCK >= rows or column & -shared_columns >= columns:
            return

        batch = grid_index(down.shape, matrix, 0, 0)[:-2]
        read = cuda.local.array(height, vector(x.dtype, width))
        for i in unroll(height):
            read[i] = 0
            if top + i < rows:
                read[i] = load(x, in_x(batch, top + i, column), width)
        values = cuda.local.array(height, row_of_patch)
        for i in unroll(height):
            values[i] = 0 if has_stages else read[i]
            if has_stages:  # noqa: SIM102  (Numba prunes only a plain test)
                if top + i < rows:
                    values[i] = epilog(read[i], in_x(batch, top + i, column), edges_of(x))

        for j in unroll(width):
            v = column_of_patch(0)
            for i in unroll(height):
                v = v.replace(i, values[i][j])
            store(down, batch + (column + j, top), v, spacing=spacing, seed=seed)  # noqa: RUF005
        if both:
            for i in unroll(height):
                if top + i >= rows:
                    return
                store(across, in_x(batch, top + i, column), values[i], seed=seed)

    return quantize_columns
