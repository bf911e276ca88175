"""Kernels for diagonal storage.

Output i takes input j = i + sign * offset from each diagonal, whose element lies at j if
`follows_input` and at i otherwise. Transposing flips both.
"""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, DeviceEpilog, Vector
from typing_ext.memory.access import load, store
from typing_ext.memory.shifted import load_shifted
from typing_ext.vectors.classes import vector
from typing_ext.vectors.complex_math import multiply_add
from typing_ext.vectors.masks import where

from .arithmetic import Arithmetic


@functools.lru_cache(maxsize=256)
def times_vector(
    arithmetic: Arithmetic, sign: int, follows_input: bool, lanes: int
) -> CUDADispatcher:
    """Return the kernel for a 1-D x, in which a thread computes `lanes` outputs."""
    of_matrix, of_vector = arithmetic.of_matrix, arithmetic.of_vector
    sums = arithmetic.lanes(lanes)
    steps = vector(np.int64, lanes)(*range(lanes))

    @inlined
    def locate(
        x: DeviceArray, data: DeviceArray, offset: int, i: int, is_dense: bool
    ) -> tuple[int, int, bool, bool]:
        """Return the run's places in x and in its diagonal, and two flags.

        They say whether it is far enough from every edge for `load_shifted`, or else meets one.
        """
        j = i + sign * offset
        place = j if follows_input else i
        is_inner = (min(j, place) >= lanes) & (j <= len(x) - 2 * lanes)
        is_inner &= (place <= data.shape[1] - 2 * lanes) & is_dense
        is_near = (j > -lanes) & (j < len(x)) & (place < data.shape[1])
        return j, place, is_inner, is_near & (not is_inner)

    @inlined
    def inner_diagonals(
        x: DeviceArray, data: DeviceArray, offsets: DeviceArray, i: int
    ) -> tuple[Vector, bool]:
        """Return the sum over the runs that are far from the edges, and whether any other counts.

        No branch lies between the loads, since a run that does not count reads a safe one.
        """
        total, meets_edge = sums(0), False
        for d in range(len(offsets)):
            j, place, is_inner, is_edge = locate(x, data, offsets[d], i, True)
            a = load_shifted(data, (d, place if is_inner else lanes), lanes)
            b = load_shifted(x, j if is_inner else lanes, lanes)
            total = where(is_inner, multiply_add(of_matrix(a), of_vector(b), total), total)
            meets_edge |= is_edge
        return total, meets_edge

    @cuda.jit
    def diagonal_product(
        x: DeviceArray,
        data: DeviceArray,
        offsets: DeviceArray,
        epilog: DeviceEpilog,
        out: DeviceArray,
    ) -> None:
        i = cuda.grid(1) * lanes
        is_dense = (x.strides[0] == x.itemsize) & (data.strides[1] == data.itemsize)
        is_dense &= min(len(x), data.shape[1]) >= 3 * lanes
        total, meets_edge = sums(0), True
        if is_dense:
            total, meets_edge = inner_diagonals(x, data, offsets, i)
        for d in range(len(offsets) if meets_edge else 0):
            j, place, _, is_edge = locate(x, data, offsets[d], i, is_dense)
            if is_edge:
                a, b = of_matrix(load(data, (d, place), lanes)), of_vector(load(x, j, lanes))
                counts = (steps >= -j) & (steps < min(len(x) - j, data.shape[1] - place))
                total = where(counts, multiply_add(a, b, total), total)
        store(out, i, epilog(total, i, out.shape))

    return diagonal_product


@functools.lru_cache(maxsize=256)
def times_matrix(
    arithmetic: Arithmetic, sign: int, follows_input: bool, lanes: int
) -> CUDADispatcher:
    """Return the kernel for a 2-D x, in which a thread computes `lanes` columns of one row."""
    of_matrix, of_vector = arithmetic.of_matrix, arithmetic.of_vector
    sums = arithmetic.lanes(lanes)
    pair = arithmetic.entry_lanes(2)

    @cuda.jit
    def diagonal_product(
        x: DeviceArray,
        data: DeviceArray,
        offsets: DeviceArray,
        epilog: DeviceEpilog,
        out: DeviceArray,
    ) -> None:
        i, run = divmod(cuda.grid(1), (out.shape[1] + lanes - 1) // lanes)
        if i >= len(out):
            return
        total = sums(0)
        for d in range(len(offsets)):
            j = i + sign * offsets[d]
            place = j if follows_input else i
            if 0 <= j < len(x) and place < data.shape[1]:
                a = sums(of_matrix(pair(data[d, place]))[0])
                total = multiply_add(a, of_vector(load(x, (j, run * lanes), lanes)), total)
        store(out, (i, run * lanes), epilog(total, (i, run * lanes), out.shape))

    return diagonal_product
