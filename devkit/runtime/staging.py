"""Copies of arrays that are not where the kernel runs, or not in a form that it can read.

Arrays that overlap share one copy, so they still alias inside the kernel.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from .arrays import Array, of_numpy
from .device import driver

Moves = dict[Array, Array]
_ALIGNMENT = 16


def _overlapping(arrays: Iterable[Array]) -> Iterator[tuple[int, int, list[Array]]]:
    """Each stretch of memory that the arrays cover, with the arrays in it."""
    group: list[Array] = []
    start = end = 0
    for array in sorted((a for a in arrays if a.size), key=Array.span):
        low, high = array.span()
        if group and low >= end:
            yield start, end, group
            group = []
        start, end = (start, max(end, high)) if group else (low, high)
        group.append(array)
    if group:
        yield start, end, group


def _bytes_at(start: int, end: int, dtype: Any = np.uint8) -> np.ndarray[Any, Any]:
    dtype = np.dtype(dtype)
    shape = ((end - start) // dtype.itemsize,)
    return Array(None, "numpy", start, shape, (dtype.itemsize,), dtype).as_numpy()


def _rebased(array: Array, start: int, copy: Any, address: int, **changes: Any) -> Array:
    return replace(array, owner=copy, address=address + array.address - start, **changes)


def _is_readable(array: Array) -> bool:
    return array.dtype.isnative and array.as_numpy().flags.aligned


@contextlib.contextmanager
def native(arrays: Iterable[Array]) -> Iterator[Moves]:
    """Host arrays in the machine's byte order and aligned, written back at the end."""
    moves: Moves = {}
    for start, end, group in _overlapping(a for a in arrays if a.device is None):
        if all(map(_is_readable, group)):
            continue
        dtype = group[0].dtype
        steps = [n for array in group for n in (array.address - start, *array.strides)]
        if all(a.dtype == dtype for a in group) and not any(n % dtype.itemsize for n in steps):
            copy = _bytes_at(start, end, dtype).astype(dtype.newbyteorder("="))
            moves |= {
                a: _rebased(a, start, copy, copy.ctypes.data, dtype=copy.dtype) for a in group
            }
        elif not _write_to_shared_elements(group):
            moves |= {a: of_numpy(a.as_numpy().astype(a.dtype.newbyteorder("="))) for a in group}
        else:
            raise ValueError("byte-swapped or misaligned arrays can overlap only as one dtype")
    yield moves
    for array, moved in moves.items():
        if array.writable:
            array.as_numpy()[...] = moved.as_numpy()


def _write_to_shared_elements(group: list[Array]) -> bool:
    pairs = ((a, b) for a in group if a.writable for b in group if b is not a)
    return any(np.shares_memory(a.as_numpy(), b.as_numpy()) for a, b in pairs)


@contextlib.contextmanager
def on_gpu(arrays: Iterable[Array], stream: int) -> Iterator[Moves]:
    """Host arrays on the current GPU, written back at the end."""
    moves: Moves = {}
    copies = []
    context = cuda.current_context()
    for start, end, group in _overlapping(a for a in arrays if a.device is None):
        memory = context.memalloc(end - start + _ALIGNMENT)
        address = int(memory.device_pointer)
        address += (start - address) % _ALIGNMENT
        driver.copy(address, start, end - start, stream)
        moves |= {a: _rebased(a, start, memory, address, device=context.device.id) for a in group}
        copies.append((start, end, address, [a for a in group if a.writable]))
    yield moves
    if copies:
        driver.synchronize(stream)
    for start, end, address, written in copies:
        if any(a.is_contiguous("C") and a.span() == (start, end) for a in written):
            driver.copy(start, address, end - start, stream)
        elif written:  # What lies between a view's elements is not ours to write.
            result = np.empty(end - start, np.uint8)
            driver.copy(result.ctypes.data, address, end - start, stream)
            for array in written:
                array.as_numpy()[...] = _rebased(
                    array, start, result, result.ctypes.data
                ).as_numpy()


@contextlib.contextmanager
def on_host(arrays: Iterable[Array]) -> Iterator[Moves]:
    """Device arrays on the host, for the emulator, written back at the end."""
    moves: Moves = {}
    copies = []
    for start, end, group in _overlapping(a for a in arrays if a.device is not None):
        memory = np.empty(end - start + _ALIGNMENT, np.uint8)
        address = memory.ctypes.data + (start - memory.ctypes.data) % _ALIGNMENT
        with driver.on_device(group[0].device) as context:
            context.synchronize()
            driver.copy(address, start, end - start, 0)
        moves |= {a: _rebased(a, start, memory, address, device=None) for a in group}
        copies.append((start, end, address, group))
    yield moves
    for start, end, address, group in copies:
        if any(array.writable for array in group):
            with driver.on_device(group[0].device):
                driver.copy(start, address, end - start, 0)
