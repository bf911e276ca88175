"""Teaches Numba-CUDA devkit's types. Private: programs import devkit."""

# Each of these registers its operations with Numba.
from . import access, advice, atomics, classes, complex_math, epilog, functions, members, shuffles

__all__ = [
    "access",
    "advice",
    "atomics",
    "classes",
    "complex_math",
    "epilog",
    "functions",
    "members",
    "shuffles",
]
