"""Copies of arrays that are not where the kernel runs, or not in a form that it can read.

Each context gives the arrays again, at their new addresses, and at its end copies back those that
are writable. Arrays that overlap share one copy, so they still alias inside the kernel.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numba import cuda

from ..device import driver
from .array import ALIGNMENT, Array, HostArray, common_device
from .reading import of_numpy

Key = TypeVar("Key")


def _stretches(
    arrays: Mapping[Key, Array], on_host: bool
) -> Iterator[tuple[int, int, dict[Key, Array]]]:
    """Yield each stretch of memory that the host's or the GPU's arrays cover, with its arrays."""
    chosen = [key for key, a in arrays.items() if (a.device is None) == on_host and a.size]
    group: dict[Key, Array] = {}
    start = end = 0
    for key in sorted(chosen, key=lambda key: arrays[key].span()):
        low, high = arrays[key].span()
        if group and low >= end:
            yield start, end, group
            group = {}
        start, end = (start, max(end, high)) if group else (low, high)
        group[key] = arrays[key]
    if group:
        yield start, end, group


def _shifted(group: Mapping[Key, Array], distance: int, device: int | None) -> dict[Key, Array]:
    return {k: replace(a, address=a.address + distance, device=device) for k, a in group.items()}


def _bits(array: Array) -> HostArray:
    size = math.gcd(array.dtype.itemsize, 8)
    shape, strides = (*array.shape, array.dtype.itemsize // size), (*array.strides, size)
    return replace(array, shape=shape, strides=strides, dtype=np.dtype(f"u{size}")).as_numpy()


def write_back(array: Array, copy: Array) -> None:
    """Write only if the copy differs, since a CPU tensor may lie on read-only memory unflagged."""
    if array.writable:
        values = copy.as_numpy().astype(array.dtype, copy=False)
        if not np.array_equal(_bits(array), _bits(of_numpy(values))):
            array.as_numpy()[...] = values


def _is_readable(array: Array) -> bool:
    return array.dtype.isnative and array.as_numpy().flags.aligned


@contextlib.contextmanager
def readable(arrays: Mapping[Key, Array]) -> Iterator[dict[Key, Array]]:
    """Give host arrays in the machine's byte order, and aligned."""
    copies: dict[Key, Array] = {}
    for start, end, group in _stretches(arrays, on_host=True):
        if all(map(_is_readable, members := list(group.values()))):
            continue
        dtype, size = members[0].dtype, members[0].dtype.itemsize
        steps = [n for array in members for n in (array.address - start, *array.strides)]
        if all(a.dtype == dtype for a in members) and not any(n % size for n in steps):
            whole = Array(None, "numpy", start, ((end - start) // size,), (size,), dtype).as_numpy()
            whole = whole.astype(dtype.newbyteorder("="))
            for key, array in _shifted(group, whole.ctypes.data - start, None).items():
                copies[key] = replace(array, owner=whole, dtype=whole.dtype)
        elif any(a.overlaps(b) for a in members if a.writable for b in members if b is not a):
            raise ValueError("byte-swapped or misaligned arrays can overlap only as one dtype")
        else:
            for key, array in group.items():
                copies[key] = of_numpy(array.as_numpy().astype(array.dtype.newbyteorder("=")))
    yield dict(arrays) | {
        key: replace(arrays[key], address=copy.address, strides=copy.strides, dtype=copy.dtype)
        for key, copy in copies.items()
    }
    for key, copy in copies.items():
        write_back(arrays[key], copy)


@contextlib.contextmanager
def on_gpu(arrays: Mapping[Key, Array], stream: int) -> Iterator[dict[Key, Array]]:
    """Give host arrays on the current GPU. If there are any, wait for the stream at the end."""
    moved, copies = dict(arrays), []
    for start, end, group in _stretches(arrays, on_host=True):
        context = cuda.current_context()
        memory = context.memalloc(end - start + ALIGNMENT)
        address = int(memory.device_pointer) + (start - int(memory.device_pointer)) % ALIGNMENT
        driver.copy(address, start, end - start, stream)
        moved |= _shifted(group, address - start, context.device.id)
        copies.append((start, end, group, address, memory))
    yield moved
    if copies:
        driver.synchronize(stream)
    for start, end, group, address, _ in copies:
        written = [a for a in group.values() if a.writable]
        if any(
            a.kind == "numpy" and a.is_contiguous("C") and a.span() == (start, end) for a in written
        ):
            driver.copy(start, address, end - start, stream)
        elif written:  # What lies between a view's elements is not ours to write.
            result = np.empty(end - start, np.uint8)
            driver.copy(result.ctypes.data, address, end - start, stream)
            for key, copy in _shifted(group, result.ctypes.data - start, None).items():
                write_back(group[key], copy)


@contextlib.contextmanager
def on_host(arrays: Mapping[Key, Array]) -> Iterator[dict[Key, Array]]:
    """Give device arrays on the host, for the emulator."""
    moved, copies = dict(arrays), []
    for start, end, group in _stretches(arrays, on_host=False):
        memory, device = np.empty(end - start + ALIGNMENT, np.uint8), common_device(group.values())
        address = memory.ctypes.data + (start - memory.ctypes.data) % ALIGNMENT
        with driver.on_device(device) as context:
            context.synchronize()
            driver.copy(address, start, end - start, 0)
        moved |= _shifted(group, address - start, None)
        copies.append((start, end, group, address, device, memory))
    yield moved
    for start, end, group, address, device, _ in copies:
        if any(array.writable for array in group.values()):
            with driver.on_device(device):
                driver.copy(start, address, end - start, 0)
