"""What host operations ask of their arguments before they write anything."""

import math
from collections.abc import Collection, Mapping

from .array import Array, Shape


class GradientError(ValueError):
    """A tensor requires grad. The operations that can record one catch this, and do so."""


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def require_usable_together(named: Mapping[str, Array]) -> None:
    """Refuse arrays that lie on different devices, and tensors that autograd is recording."""
    first_name, first = next(iter(named.items()))
    for name, array in named.items():
        if array.device != first.device:
            raise ValueError(
                f"{first_name} is on {first.place} and {name} is on {array.place}; "
                "put all arrays on one device"
            )
        if array.tracks_gradient:
            raise GradientError(
                f"{name} requires grad, and this function records no gradient; "
                "call it under torch.no_grad(), or detach the tensor"
            )


def require_aligned(name: str, array: Array) -> None:
    """Refuse a device array whose elements a GPU cannot read. A host array is copied instead."""
    places = array.address, *(stride for stride, _ in array.steps)
    if array.device is not None and array.size and math.gcd(*places) % array.dtype.alignment:
        raise ValueError(
            f"{name} has elements that do not lie on multiples of {array.dtype.alignment} bytes, "
            f"as {array.dtype} needs on a GPU; its strides are {array.strides}"
        )


def broadcasts(given: Shape, shape: Shape) -> bool:
    fits = all(n in (1, extent) for n, extent in zip(given[::-1], shape[::-1], strict=False))
    return fits and len(given) <= len(shape)


def require_output(name: str, out: Array, shape: Shape) -> None:
    """Refuse an array that cannot hold a result of that shape."""
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape}, and the result has shape {shape}")
    if not out.writable:
        raise ValueError(f"{name} is read-only")
    reach = out.dtype.itemsize
    for stride, extent in sorted((abs(stride), n) for stride, n in out.steps):
        if stride < reach and out.size:
            raise ValueError(f"{name} has elements that share memory, as a broadcast view does")
        reach += stride * (extent - 1)
