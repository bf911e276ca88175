"""Makes devkit work in kernels of numba-cuda-mlir. Private: programs import only the two packages.

That compiler sees devkit's values as opaque. numba-cuda types each operation on them and compiles
it to LTO-IR, and the linker inlines it, so every operation has one definition.
"""
