"""The Numba types of a kernel's arguments."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import cuda

from typing_ext.compat import CUDADispatcher, NumbaError, from_dtype, kernels, types
from typing_ext.core.errors import DTypeError
from typing_ext.memory.regular import CHECKED_ARRAYS
from typing_ext.vectors.classes import ELEMENT_TYPES

from ..arrays import trees
from ..arrays.array import Array, Scalar

Signature = tuple[types.Type, ...]


def element_type(dtype: np.dtype[Any]) -> types.Type:
    try:
        return ELEMENT_TYPES.get(dtype) or from_dtype(
            dtype if dtype.isnative else dtype.newbyteorder("=")
        )
    except (NumbaError, NotImplementedError):
        raise DTypeError(f"kernels cannot take arrays of {dtype}") from None


def type_of(value: object) -> types.Type:
    """Return the type that a kernel sees, for an argument or for its spec."""
    if isinstance(value, Scalar):
        if value.numba_type is None:
            raise TypeError(f"a kernel cannot take a value of type {value.kind.__name__}")
        return value.numba_type
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(item) for item in value], type(value))
    if isinstance(value, (cuda.In, cuda.Out)):
        return type_of(value.value)
    if isinstance(value, trees.Composite) and hasattr(type(value), "_numba_type_"):
        return value._numba_type_  # type: ignore[attr-defined]
    if not isinstance(value, Array):
        return type_of(trees.spec_of(0, trees.leaf_of(value)))
    dtype, rank, is_read_only = element_type(value.dtype), len(value.shape), not value.writable
    if value.layout == "record":
        return dtype
    if value.layout in CHECKED_ARRAYS:
        return CHECKED_ARRAYS[value.layout](dtype, rank, is_read_only)
    order = next(filter(value.is_contiguous, "CF"), "A")
    return types.Array(dtype, rank, value.layout or order, readonly=is_read_only)


def check_count(name: str, signature: inspect.Signature, args: Sequence[object]) -> None:
    if len(args) != len(names := signature.parameters):
        raise TypeError(
            f"{name} takes {len(names)} arguments ({', '.join(names)}), and got {len(args)}"
        )


def signature_of(kernel: CUDADispatcher, args: Sequence[object]) -> Signature:
    """Return the types that the kernel takes these arguments as."""
    if not isinstance(kernel, CUDADispatcher) or kernel.targetoptions.get("device"):
        raise TypeError(f"kernel must be a @cuda.jit kernel, not {kernel!r}")
    check_count(kernel.__name__, inspect.signature(kernel.py_func), args)
    return kernels.parameter_types(kernel, tuple(map(type_of, args)))
