"""When a call can be repeated natively, and the builtin functions that do it."""

import ctypes
import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numba import cuda

from ...environment import NATIVE
from ..arrays import tensors
from ..arrays.array import Array
from ..device import driver
from ..launch.gpu import GpuLauncher
from ..operations.executor import Run
from ..operations.plan import LaunchPlan

MISSED = object()
_METH_FASTCALL, _MOST_PARAMETER_BYTES = 0x80, 1 << 16


def _can_repeat(
    plan: LaunchPlan, run: Run, launcher: GpuLauncher, leaves: Sequence[object]
) -> bool:
    """Return whether a call only allocates and launches, on one stream of the current context."""
    arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
    like = leaves[plan.like.owner.number] if plan.declared else None
    return not (
        launcher.capture
        or launcher.others
        or launcher.target.device != driver.device_of(0)
        or run.copied
        or (plan.allocator and plan.workspace_bytes)
        or any(a.device is None or a.must_finish or a.original is not None for a in arrays)
        or (isinstance(like, Array) and like.kind == "torch" and not tensors.is_plain(like.owner))
        or any(loaded and not loaded.function for loaded in run.loaded)
        # Numba types these as uint64, and the native key knows only that they are integers.
        or any(type(leaf) is int and abs(leaf) >= 2**63 for leaf in leaves)
        or sum(len(launch.parameters.template) for launch in plan.launches) > _MOST_PARAMETER_BYTES
    )


class NativePath:
    """`repeat(operation, arguments, options)` makes a recorded call again, or returns `MISSED`.

    It always misses until the first recording, which compiles it in about a tenth of a second.
    """

    def __init__(self, cache: dict[Hashable, Any]) -> None:
        self.repeat: Callable[..., Any] = lambda *call: MISSED
        self._cache = cache

    @functools.cached_property
    def _key(self) -> Callable[..., Hashable] | None:
        from . import compiler, routines

        routines.HAS_ONE_GPU = driver.device_count() == 1
        try:
            code = compiler.compile_module(routines, ["key", "repeat"])
        except Exception as error:  # The Python executor does the same work, only more slowly.
            logging.getLogger("devkit").warning("devkit: repeated calls will be slow: %s", error)
            return None
        label = ctypes.c_char_p(b"repeat")
        new = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )(("PyCFunction_NewEx", ctypes.pythonapi))

        def builtin(name: str) -> Any:
            method = (ctypes.c_size_t * 4)(
                compiler.address_of(label), code[name], _METH_FASTCALL, 0
            )
            owners = method, label, code
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(owners))  # They must outlive the builtin.
            return new(method, (self._cache, MISSED), None)

        self.repeat = builtin("repeat")
        return builtin("key")

    def record(
        self, call: tuple[Any, ...], leaves: Sequence[object], plan: LaunchPlan, run: Run
    ) -> None:
        """Let the native path repeat a call that the Python executor has just made, if it can."""
        launcher = run.launcher
        is_possible = isinstance(launcher, GpuLauncher) and _can_repeat(plan, run, launcher, leaves)
        if is_possible and NATIVE.read() and self._key:
            from . import readers, recording

            given = readers.register(call[1])
            # Numba's hints, such as cuda.In, hide an array, so the leaves would not match.
            is_hidden = any(isinstance(value, (cuda.In, cuda.Out)) for value in given)
            if not is_hidden and (key := self._key(*call)) is not MISSED:
                self._cache[key] = recording.record(plan, run, launcher, leaves, given)  # type: ignore[arg-type]
