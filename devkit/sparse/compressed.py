"""Kernels for compressed rows. They skip what a broken structure puts out of range."""

import functools

import numpy as np
from numba import cuda

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher
from typing_ext.core.hints import DeviceArray, DeviceEpilog
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.atomics import atomic_add
from typing_ext.threads.shuffles import shuffle_xor
from typing_ext.vectors.classes import vector
from typing_ext.vectors.complex_math import multiply_add
from typing_ext.vectors.masks import where

from .arithmetic import Arithmetic

Integer = int | np.int32 | np.int64


@inlined
def _span(indptr: DeviceArray, row: int, count: int) -> tuple[Integer, Integer]:
    """Return where a row starts and ends among the `count` stored elements."""
    last = len(indptr) - 1
    start, end = np.int64(indptr[min(row, last)]), np.int64(indptr[min(row + 1, last)])
    return max(start, 0), min(end, count)  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def times_vector(arithmetic: Arithmetic, levels: int) -> CUDADispatcher:
    """Return the kernel for a 1-D x. 2^levels threads share two rows, with one in each lane."""
    of_matrix, of_vector = arithmetic.of_matrix, arithmetic.of_vector
    sums, pair = (
        arithmetic.lanes(2),
        arithmetic.entry_lanes(2),
    )
    group, flags = 1 << levels, vector(np.int32, 2)

    @inlined
    def element(
        x: DeviceArray, indices: DeviceArray, place: int, end: int
    ) -> tuple[Integer, Integer, Integer]:
        """Return safe places in the values and in x, and whether the element exists."""
        safe = place if place < end else 0
        column = np.int64(indices[safe])
        exists = (place < end) & (np.uint64(column) < np.uint64(len(x)))
        return safe, column if exists else 0, np.int32(exists)

    @cuda.jit
    def csr_product(
        x: DeviceArray,
        data: DeviceArray,
        indices: DeviceArray,
        indptr: DeviceArray,
        epilog: DeviceEpilog,
        out: DeviceArray,
    ) -> None:
        row, member = (cuda.grid(1) >> levels) * 2, cuda.threadIdx.x & group - 1
        count = len(data) if len(x) else 0
        (p, p_end), (q, q_end) = _span(indptr, row, count), _span(indptr, row + 1, count)
        p, q, total = p + member, q + member, sums(0)
        while (p < p_end) | (q < q_end):
            first, second = element(x, indices, p, p_end), element(x, indices, q, q_end)
            a = of_matrix(pair(data[first[0]], data[second[0]]))
            b = of_vector(pair(x[first[1]], x[second[1]]))
            total = where(flags(first[2], second[2]) != 0, multiply_add(a, b, total), total)
            p, q = p + group, q + group
        for level in unroll(levels):
            total += shuffle_xor(total, 1 << level)
        if member == 0:
            store(out, row, epilog(total, row, out.shape))

    return csr_product


@functools.lru_cache(maxsize=256)
def times_matrix(arithmetic: Arithmetic, lanes: int) -> CUDADispatcher:
    """Return the kernel for a 2-D x, in which a thread computes `lanes` columns of one row."""
    of_matrix, of_vector = arithmetic.of_matrix, arithmetic.of_vector
    sums = arithmetic.lanes(lanes)
    pair = arithmetic.entry_lanes(2)

    @cuda.jit
    def csr_product(
        x: DeviceArray,
        data: DeviceArray,
        indices: DeviceArray,
        indptr: DeviceArray,
        epilog: DeviceEpilog,
        out: DeviceArray,
    ) -> None:
        row, run = divmod(cuda.grid(1), (out.shape[1] + lanes - 1) // lanes)
        start, end = _span(indptr, row, len(data))
        total = sums(0)
        for place in range(start, end):
            column = np.int64(indices[place])
            if 0 <= column < len(x):
                a = sums(of_matrix(pair(data[place]))[0])
                total = multiply_add(a, of_vector(load(x, (column, run * lanes), lanes)), total)
        store(out, (row, run * lanes), epilog(total, (row, run * lanes), out.shape))

    return csr_product


@functools.lru_cache(maxsize=256)
def scatter(arithmetic: Arithmetic, lanes: int, levels: int) -> CUDADispatcher:
    """Return the kernel that adds the transpose's product to `totals`.

    2^levels threads share a run of a row of x.
    """
    of_matrix, of_vector = arithmetic.of_matrix, arithmetic.of_vector
    sums, pair, group = arithmetic.lanes(lanes), arithmetic.entry_lanes(2), 1 << levels

    @cuda.jit
    def csr_scatter(
        x: DeviceArray,
        data: DeviceArray,
        indices: DeviceArray,
        indptr: DeviceArray,
        totals: DeviceArray,
    ) -> None:
        row, run = divmod(cuda.grid(1) >> levels, (x.shape[1] + lanes - 1) // lanes)
        start, end = _span(indptr, row, len(data))
        b = of_vector(load(x, (row, run * lanes), lanes))
        for place in range(start + (cuda.threadIdx.x & group - 1), end, group):
            a = sums(of_matrix(pair(data[place]))[0])
            atomic_add(totals, (np.int64(indices[place]), run * lanes), a * b)

    return csr_scatter
