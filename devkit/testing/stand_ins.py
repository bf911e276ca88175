"""Numba's host interface, on the emulator and host memory."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from numba import cuda

from typing_ext.compat import CUDADispatcher

from ..runtime.user_launch import launch

_FORALL_BLOCK = 128


class Stream:
    """Work on the emulator is done when its call returns."""

    ptr = 0

    def __int__(self) -> int:
        return 0

    def synchronize(self) -> None:
        pass

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator["Stream"]:
        yield self


class Event:
    def __init__(self, timing: bool = True) -> None:
        self._time = 0.0

    def record(self, stream: Any = 0) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, evtend: "Event") -> float:
        return (evtend._time - self._time) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = 0) -> None:
        pass

    synchronize = wait


class DeviceArray(np.ndarray[Any, Any]):
    stream = 0

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        return np.array(self) if ary is None else _copied(self, ary)

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        _copied(np.asarray(ary), self)


def _copied(source: Any, target: Any) -> Any:
    if source.dtype != target.dtype:
        raise TypeError(f"incompatible dtype: {source.dtype} vs. {target.dtype}")
    if source.squeeze().shape != target.squeeze().shape:
        raise ValueError(f"incompatible shape: {source.shape} vs. {target.shape}")
    np.copyto(target, source.reshape(target.shape))
    return target


def _array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: Any = "C", *_: Any, **__: Any
) -> Any:
    """All ones, so that reading what was never written shows: that is NaN in every float."""
    array = np.empty(shape, dtype, order)
    array.reshape(-1, order=order).view(np.uint8)[:] = 0xFF
    return array.view(DeviceArray)


def _array_like(ary: Any, stream: Any = 0) -> Any:
    return _array(ary.shape, ary.dtype, order="F" if np.isfortran(ary) else "C")


def _to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    if to is None and isinstance(obj, DeviceArray):
        return obj
    source = np.asarray(obj)
    target = _array_like(source) if to is None else to
    return _copied(source, target) if copy else target


def _configure(
    kernel: Any, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
) -> Any:
    return lambda *args: launch(kernel, griddim, blockdim, *args, shared=sharedmem)


def _forall(kernel: Any, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Any:
    block = tpb or _FORALL_BLOCK
    return _configure(kernel, -(-ntasks // block), block, stream, sharedmem)


_STAND_INS: dict[str, Any] = {
    "to_device": _to_device,
    "synchronize": lambda: None,
    "event": Event,
    "event_elapsed_time": Event.elapsed_time,
    "is_cuda_array": lambda obj: isinstance(obj, DeviceArray),
    "pinned": lambda *arrays: contextlib.nullcontext(),
    "defer_cleanup": contextlib.nullcontext,
    **{f"{kind}_array": _array for kind in ("device", "pinned", "mapped", "managed")},
    **{f"{kind}_array_like": _array_like for kind in ("device", "pinned", "mapped")},
    **{
        f"{kind}stream": Stream
        for kind in ("", "default_", "legacy_default_", "per_thread_default_")
    },
}


@contextlib.contextmanager
def emulated() -> Iterator[None]:
    """Inside, `kernel[grid, block](...)` runs on the emulator, in every thread, GPU or not.

    `cuda.to_device`, `cuda.device_array` and their kin give host memory.
    """
    with (
        mock.patch.dict(os.environ, DEVKIT_DEVICE="cpu"),
        mock.patch.multiple(cuda, **_STAND_INS),
        mock.patch.multiple(CUDADispatcher, configure=_configure, forall=_forall),
    ):
        yield
