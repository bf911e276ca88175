"""Runs the LLVM IR that Numba lowered for a kernel on the CPU."""
