"""Errors whose types suit both code written for nvmath-python and code written for devkit."""


class InvalidMatmulState(RuntimeError):
    """A `Matmul` was used before it was planned, without its operands, or after it was freed."""

    __module__ = "devkit.nvmath_api"


class OperandError(TypeError, ValueError):
    """An operand is of a kind that cannot join the others."""


class NotAnAlgorithm(TypeError, AssertionError):
    """Something else was given for an `Algorithm`, which nvmath-python checks with `assert`."""
