"""The matrix product: kernels made of `devkit.tile`, and the host code that chooses one."""
