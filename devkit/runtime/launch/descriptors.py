"""Encoding tensor maps, for boxes one swizzled panel wide."""

import ctypes
import functools
from collections.abc import Callable

from cuda.bindings import driver as api

from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.tensor_cores.kernel_notes import DESCRIPTOR_BYTES, Descriptor
from typing_ext.tensor_cores.tiles import PANEL_BYTES

from ...memory.driver import checked
from ..arrays import Array

_KINDS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


def _steps(array: Array) -> tuple[int, ...]:
    """Return the strides before the last. That of an axis of one element is never used."""
    pairs = zip(array.shape[:-1], array.strides, strict=False)
    return tuple(stride if extent > 1 else WIDEST_ACCESS for extent, stride in pairs)


def obstacle(array: Array) -> str | None:
    """Return what the copy engine asks of an array and this one lacks, if there is anything."""
    if not 2 <= len(array.shape) <= 5 or not 0 < min(array.shape) <= max(array.shape) < 2**31:
        return "has 2 to 5 axes of 1 to 2^31 - 1 elements"
    if array.dtype.itemsize not in _KINDS or not array.dtype.isnative:
        return "has elements of at most 8 bytes, in the machine's byte order"
    if array.shape[-1] > 1 and array.strides[-1] != array.dtype.itemsize:
        return "is contiguous along its last axis"
    steps = _steps(array)
    if any(n % WIDEST_ACCESS for n in (array.address, *steps)) or min(steps) <= 0:
        return f"starts and steps forward by multiples of {WIDEST_ACCESS} bytes"
    if max(steps) >= 2**40:
        return "steps by less than 2^40 bytes"
    return None


@functools.lru_cache(maxsize=4096)
def _encode(
    shape: tuple[int, ...], steps: tuple[int, ...], size: int, kind: str, rows: int, address: int
) -> bytes:
    box = [PANEL_BYTES // size, rows, 1, 1, 1][: len(shape)]
    encoded = checked(
        api.cuTensorMapEncodeTiled,
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(shape),
        address,
        list(map(api.cuuint64_t, shape[::-1])),
        list(map(api.cuuint64_t, steps[::-1])),
        list(map(api.cuuint32_t, box)),
        [api.cuuint32_t(1)] * len(shape),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), DESCRIPTOR_BYTES)


def encoder(array: Array, descriptor: Descriptor) -> Callable[[int], bytes]:
    """Return a function from the address of an array like this one to its descriptor's bytes."""
    size = array.dtype.itemsize
    kind = "TFLOAT32" if descriptor.rounds else _KINDS[size]
    rows = min(descriptor.rows, array.shape[-2]) if descriptor.is_clipped else descriptor.rows
    return functools.partial(_encode, array.shape, _steps(array), size, kind, rows)
