"""A Numba memory manager on CUDA's virtual memory calls.

Turn it on with NUMBA_CUDA_MEMORY_MANAGER=devkit.memory, or with `install()`.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "GrowableArray",
    "MemoryManager",
    "Stats",
    "allow_peer",
    "cupy_allocator",
    "hold",
    "install",
    "leak_report",
    "plot_timeline",
    "reset_peaks",
    "stats",
    "timeline",
    "trim",
    "use_for_torch",
]

if TYPE_CHECKING:
    from .adaptors import cupy_allocator, use_for_torch
    from .arena import Stats
    from .control import allow_peer, hold, reset_peaks, stats, trim
    from .growable import GrowableArray
    from .plugin import MemoryManager, install
    from .reports import leak_report, plot_timeline, timeline


def __getattr__(name: str) -> Any:
    """Import each name on first use, which takes an eighth off the time of `import devkit`."""
    wanted = "MemoryManager" if name == "_numba_memory_manager" else name
    if wanted in __all__:
        for module in ("plugin", "control", "reports", "growable", "adaptors"):
            if wanted in (found := vars(importlib.import_module(f".{module}", __name__))):
                return globals().setdefault(name, found[wanted])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
