"""What host operations ask of their arguments before they write anything."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from .arrays import Array

_MOST_OVERLAP_WORK: Any = 100_000


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _tracks_gradient(value: Any) -> bool:
    torch = getattr(value, "requires_grad", False) and sys.modules.get("torch")
    return bool(torch and torch.is_grad_enabled())


def require_usable_together(named: list[tuple[str, Array]]) -> None:
    first_name, first = named[0]
    for name, array in named:
        if array.device != first.device:
            raise ValueError(
                f"{first_name} is on {first.place} and {name} is on {array.place}; "
                "put all arrays on one device"
            )
        if _tracks_gradient(array.owner):
            raise ValueError(
                f"{name} requires grad, and devkit records no gradient; "
                "call it under torch.no_grad(), or detach the tensor"
            )


def broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    fits = all(n in (1, extent) for n, extent in zip(given[::-1], shape[::-1], strict=False))
    return fits and len(given) <= len(shape)


def overlap(a: Array, b: Array) -> bool:
    """Errs towards True when the exact answer is too costly."""
    (a_start, a_end), (b_start, b_end) = a.span(), b.span()
    if a_start >= b_end or b_start >= a_end:
        return False
    return bool(np.may_share_memory(a.as_numpy(), b.as_numpy(), _MOST_OVERLAP_WORK))


def _steps(array: Array) -> list[tuple[int, int]]:
    return [(stride, n) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]


def same_elements(a: Array, b: Array) -> bool:
    return (a.address, a.dtype.itemsize, a.shape, _steps(a)) == (
        b.address,
        b.dtype.itemsize,
        b.shape,
        _steps(b),
    )


def require_output(name: str, out: Array, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape}, and the result has shape {shape}")
    if not out.writable:
        raise ValueError(f"{name} is read-only")
    reach = out.dtype.itemsize
    for stride, extent in sorted((abs(stride), n) for stride, n in _steps(out)):
        if stride < reach and out.size:
            raise ValueError(f"{name} has elements that share memory, as a broadcast view does")
        reach += stride * (extent - 1)


def require_no_hazard(name: str, out: Array, inputs: list[tuple[str, Array]]) -> None:
    """Threads run in any order, so an output may be an input only element for element."""
    for input_name, array in inputs:
        if overlap(out, array) and not same_elements(out, array):
            raise ValueError(f"{name} overlaps {input_name} without being the same view; copy one")
