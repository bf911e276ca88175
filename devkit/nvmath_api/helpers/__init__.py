"""The helpers of `nvmath.linalg.advanced.helpers`, which work on torch tensors."""

from . import matmul

__all__ = ["matmul"]
