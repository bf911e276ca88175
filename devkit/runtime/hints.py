"""Takes arrays through a plain Numba launch that it would refuse, or copy wrongly."""

import contextlib
from typing import Any

from typing_ext.compat import ArgHint, kernels

from . import arrays, staging
from .device import driver


class ArrayHint(ArgHint):
    def _array(self) -> arrays.Array:
        """`arrays.describe` calls this too."""
        return arrays.require("an argument", self.value)

    def to_device(self, retr: list[Any], stream: Any = 0) -> Any:
        array, handle = self._array(), driver.stream_handle(stream)
        if array.device is None:
            array = _staged(array, handle, retr)
        elif array.size and array.device != driver.device_of(0):
            raise ValueError(f"an array is on {array.place}, which is not the current GPU")
        elif array.stream != handle:
            driver.order_after(handle, array.stream)
        return kernels.plain_launch_array(
            array.address, array.shape, array.strides, array.dtype, array.size
        )


def _staged(array: arrays.Array, stream: int, cleanups: list[Any]) -> arrays.Array:
    before = array.as_numpy().astype(array.dtype.newbyteorder("="), order="K")
    copy, copies = arrays.of_numpy(before.copy("K")), contextlib.ExitStack()
    moves = copies.enter_context(staging.on_gpu([copy], stream))

    def write_back() -> None:
        copies.close()
        # Numba copies each argument apart, so an untouched alias must not undo a result.
        if array.writable and copy.owner.tobytes() != before.tobytes():
            array.as_numpy()[...] = copy.owner

    cleanups.append(write_back)
    return moves.get(copy, copy)
