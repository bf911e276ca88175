"""Takes arrays through a plain Numba launch that it would refuse, or copy wrongly."""

import contextlib
from collections.abc import Callable

from typing_ext.compat import ArgHint, kernels

from ..device import driver
from . import staging
from .array import Array
from .reading import of_numpy, require

Cleanups = list[Callable[[], object]]


class ArrayHint(ArgHint):
    def _array(self) -> Array:
        return require("an argument", self.value)

    def to_device(self, retr: Cleanups, stream: driver.StreamLike = 0) -> object:
        return self._placed(self._array(), retr, driver.stream_handle(stream))

    def _placed(self, array: Array, cleanups: Cleanups, stream: int) -> object:
        cleanups.append(lambda owner=array.owner: owner)  # type: ignore[misc]  # It may be a copy.
        if array.device is None:
            array = _staged(array, stream, cleanups)
        elif array.size and array.device != driver.device_of(0):
            raise ValueError(f"an array is on {array.place}, which is not the current GPU")
        elif array.stream != stream:
            driver.order_after(stream, array.stream)
        return kernels.plain_launch_array(
            array.address, array.shape, array.strides, array.dtype, array.size
        )


def _staged(array: Array, stream: int, cleanups: Cleanups) -> Array:
    before = array.as_numpy().astype(array.dtype.newbyteorder("="), order="K")
    copy, copies = of_numpy(before.copy("K")), contextlib.ExitStack()

    def write_back() -> None:
        copies.close()
        # Numba copies each argument apart, so an untouched alias must not undo a result.
        if array.writable and copy.owner.tobytes() != before.tobytes():
            array.as_numpy()[...] = copy.owner

    cleanups.append(write_back)
    return copies.enter_context(staging.on_gpu({0: copy}, stream))[0]
