"""A Numba memory manager on CUDA's virtual memory calls.

Turn it on with NUMBA_CUDA_MEMORY_MANAGER=devkit.memory, or with `install()`.
"""

from .adaptors import cupy_allocator, use_for_torch
from .arena import Stats
from .control import allow_peer, hold, reset_peaks, stats, trim
from .growable import GrowableArray
from .plugin import MemoryManager, install
from .reports import leak_report, plot_timeline, timeline

_numba_memory_manager = MemoryManager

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
