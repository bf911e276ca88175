"""A Numba memory manager on CUDA's virtual memory calls.

Turn it on with NUMBA_CUDA_MEMORY_MANAGER=devkit.memory, or with `install()`.
"""

from .arena import Stats
from .plugin import MemoryManager, install, stats, trim

_numba_memory_manager = MemoryManager

__all__ = ["MemoryManager", "Stats", "install", "stats", "trim"]
