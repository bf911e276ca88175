"""The emulator, which runs the LLVM IR that Numba lowered for a kernel on the CPU."""

from . import forks

forks.install()
