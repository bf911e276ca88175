"""Operands that Hopper's copy engine and barriers refuse, which the emulator reports by name.

A GPU answers these with an illegal instruction, a hang or scrambled data. Only the emulator's form
of an instruction calls these checks, so they add nothing to a GPU's code.
"""

import numpy as np
from llvmlite import ir

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    inlined,
    specialised,
)
from typing_ext.codegen.models import WIDEST_ACCESS
from typing_ext.compat import types
from typing_ext.core.hints import Index
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.position import coordinates, rank_of
from typing_ext.memory.shared_memory import ALIGNMENT
from typing_ext.tensor_cores.hints import Tile
from typing_ext.tensor_cores.tiles import SharedTile

_MOST_COUNTED = 2**20 - 1  # of a barrier's arrivals, and of its bytes


def _refusal(message: str) -> DeviceFunction:
    """Return a function that stops the kernel. $0 in the message stands for its argument."""
    return ptx(f"// refuse {message}", None, np.int64)


_too_far = _refusal("gave TMA the coordinate $0, which does not fit in its 32 bits")
_negative = _refusal("gave tma_store the coordinate $0, and only a load may start before 0")
_unaligned_column = _refusal(
    f"gave TMA the column $0, and a box must start on a multiple of {WIDEST_ACCESS} bytes"
)
_unaligned_tile = _refusal(
    f"gave TMA a tile at the offset $0, and a swizzled box needs a multiple of {ALIGNMENT}"
)
_bad_arrivals = _refusal(f"set up a barrier for $0 arrivals, and it counts 1 to {_MOST_COUNTED}")
_bad_size = _refusal(
    f"made a barrier expect $0 bytes, and TMA brings multiples of {WIDEST_ACCESS}, "
    f"up to {_MOST_COUNTED} in a phase"
)


@device_function
def _as_tuple(index: types.Type) -> Plan:
    result = types.UniTuple(types.int64, rank_of("index", index))

    def emit(index: Value) -> ir.Value:
        return index.context.make_tuple(index.builder, result, coordinates(index))

    return Plan(result, emit)


@specialised
def check_box(tile: SharedTile, index: types.Type, is_store: types.Type) -> DeviceFunction:
    """Stop the kernel unless TMA can copy between the tile and the box whose corner is `index`."""
    size, last_panel = (
        tile.layout.format.dtype.itemsize,
        tile.layout.columns - tile.layout.panel_columns,
    )

    def check(tile: Tile, index: Index, is_store: bool) -> None:
        corner = _as_tuple(index)
        for coordinate in corner + (corner[-1] + last_panel,):  # noqa: RUF005 (Numba needs +.)
            if not -(2**31) <= coordinate < 2**31:
                _too_far(coordinate)
            if is_store and coordinate < 0:
                _negative(coordinate)
        if corner[-1] * size % WIDEST_ACCESS:
            _unaligned_column(corner[-1])
        if tile.address(0, 0) % ALIGNMENT:
            _unaligned_tile(tile.address(0, 0))

    return check


@inlined
def check_arrivals(arrivals: int) -> None:
    if not 1 <= arrivals <= _MOST_COUNTED:
        _bad_arrivals(arrivals)


@inlined
def check_expected_bytes(size: int) -> None:
    if size % WIDEST_ACCESS or size > _MOST_COUNTED:
        _bad_size(size)
