"""Teaches Numba-CUDA devkit's types. Private: programs import devkit."""

# Each of these registers its operations with Numba.
from .language import advice, constants, epilog
from .memory import access, atomics
from .threads import shuffles
from .vectors import classes, complex_math, functions, members, ufuncs

__all__ = [
    "access",
    "advice",
    "atomics",
    "classes",
    "complex_math",
    "constants",
    "epilog",
    "functions",
    "members",
    "shuffles",
    "ufuncs",
]
