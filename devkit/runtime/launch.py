"""`launch`: the choice between GPU and emulator, and the short path for a repeated launch."""

import functools
import logging
import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

from typing_ext.compat.workarounds import has_gpu

from ..cache import compiled
from . import gpu
from .arguments import flatten, parameter_types, scalars_are_exact
from .device.driver import stream_handle
from .device.geometry import Geometry
from .fingerprints import READERS, Unrepeatable

_MOST_PREPARED = 4096


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.prepared: dict[tuple[Any, ...], gpu.Prepared] = {}


_thread = _PerThread()


@functools.cache
def _announce_emulator() -> None:
    logging.getLogger("devkit").warning(
        "devkit: no GPU found, so kernels run on the CPU emulator (DEVKIT_DEVICE=cpu silences this)"
    )


def uses_gpu() -> bool:
    """Whether kernels go to a GPU, rather than to the emulator."""
    choice = os.environ.get("DEVKIT_DEVICE", "")
    if choice not in ("", "cpu", "cuda"):
        raise ValueError(f"DEVKIT_DEVICE must be 'cpu' or 'cuda', not {choice!r}")
    if choice == "cpu":
        return False
    if not has_gpu():
        if choice:
            raise RuntimeError("DEVKIT_DEVICE is 'cuda', but no CUDA driver or GPU was found")
        _announce_emulator()
    return has_gpu()


def launch(
    kernel: Any, grid: Any, block: Any, *args: Any, stream: Any = None, shared: int = 0
) -> None:
    """Launch a `@cuda.jit` kernel on the GPU or, without one, on the CPU emulator.

    NumPy arguments are copied in and written back, and make the call block. With no `stream`,
    the launch is ordered on the stream of its device arrays. `shared` is the number of bytes of
    dynamic shared memory. A grid with no blocks does nothing.
    """
    start(kernel, grid, block, args, None if stream is None else stream_handle(stream), shared)


def start(
    kernel: Any,
    grid: Any,
    block: Any,
    args: Sequence[Any],
    stream: int | None = None,
    shared: int = 0,
) -> gpu.Prepared | None:
    """Launch, and return the launch if it can be repeated."""
    key = [kernel, grid, block, stream, shared]
    values: list[Any] = []
    try:
        for arg in args:
            READERS[type(arg)](arg, key, values)
        fingerprint = tuple(key)
        prepared = _thread.prepared.get(fingerprint)
    except (Unrepeatable, TypeError):  # TypeError: a grid given as a list
        fingerprint, prepared = (), None
    try:
        if prepared is not None and not prepared.run(values):
            return prepared
    except (struct.error, OverflowError):  # too large for a C++ kernel, which the rest will say
        pass
    prepared = _launch_in_full(kernel, grid, block, args, stream, shared)
    if prepared is None or not fingerprint:
        return None
    if len(_thread.prepared) >= _MOST_PREPARED:
        _thread.prepared.clear()
    _thread.prepared[fingerprint] = prepared
    return prepared


def _launch_in_full(
    kernel: Any, grid: Any, block: Any, args: Sequence[Any], stream: int | None, shared: int
) -> gpu.Prepared | None:
    geometry = Geometry.checked(grid, block, shared, getattr(kernel, "starts_early", False))
    if hasattr(type(kernel), "_launch"):  # one of C++
        return kernel._launch(args, geometry, stream)  # type: ignore[no-any-return]
    parameters = parameter_types(kernel, args)
    if uses_gpu():
        load = functools.partial(compiled.load, kernel, parameters)
        call = flatten(kernel, parameters, args, stream or 0)
        prepared = gpu.launch(kernel.__name__, load, call, geometry, stream)
        # An extension or an explicit signature may convert arguments; the short path does not.
        is_plain = prepared and not kernel.extensions and scalars_are_exact(parameters, args)
        return prepared if is_plain else None
    from ..emulator.launch import emulate  # not at import: most processes never need it

    emulate(kernel, parameters, args, geometry)
    return None
