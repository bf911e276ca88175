"""What is particular to torch tensors. Whoever has one has imported torch, so we need not."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, FLOAT16, format_of_dtype

from .array import Array, Shape, row_major_strides

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")


@functools.cache
def to_numpy_dtype(dtype: "torch.dtype") -> np.dtype[Any]:
    if str(dtype) == "torch.complex32":
        return COMPLEX[FLOAT16].dtype
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise DTypeError(f"tensors of {dtype} are not supported") from None


def to_torch_dtype(dtype: np.dtype[Any]) -> "torch.dtype":
    return getattr(sys.modules["torch"], str(format_of_dtype(dtype)) if dtype.names else dtype.name)


def is_tracing() -> bool:
    """Return whether torch.compile is reading this code, and not running it."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: Callable[..., Result], /, *args: object, **keywords: object) -> Result:
    """Make a call outside torch.compile's graph, which breaks there."""
    return sys.modules["torch"].compiler.disable(function)(*args, **keywords)


def current_stream(device: int) -> int:
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(quick(device) if quick else torch.cuda.current_stream(device).cuda_stream)


def _address(tensor: "torch.Tensor") -> int:
    """Refuse a tensor that wraps others, or whose storage is fake or has been freed."""
    with contextlib.suppress(RuntimeError):
        storage = tensor.untyped_storage()
        if storage.device.type != "meta" and (storage.data_ptr() or not tensor.numel()):
            return int(tensor.data_ptr())
    raise TypeError(f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor")


def of_torch(given: "torch.Tensor") -> Array:
    """Describe a tensor. One that is lazily conjugated or negated is described by a copy."""
    torch = sys.modules["torch"]
    if not (given.is_cuda or given.is_cpu) or given.layout is not torch.strided or given.is_nested:
        found = f"{'nested' if given.is_nested else given.layout} on {given.device}"
        raise ValueError(f"tensors must be dense, on a GPU or the CPU, not {found}")
    is_lazy, dtype = given.is_conj() or given.is_neg(), to_numpy_dtype(given.dtype)
    tensor = given.detach().resolve_conj().resolve_neg() if is_lazy else given
    address, device = _address(tensor), tensor.get_device() if tensor.is_cuda else None
    return Array(
        tensor,
        "torch",
        address,
        tuple(tensor.shape),
        tuple(step * dtype.itemsize for step in tensor.stride()),
        dtype,
        device,
        0 if device is None else current_stream(device),
        tracks_gradient=given.requires_grad and torch.is_grad_enabled(),
        original=given if is_lazy else None,
    )


def is_plain(tensor: object) -> bool:
    """Return whether operations on the tensor give ordinary tensors, and not a subclass."""
    torch = sys.modules["torch"]
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def maker(like: Array, shape: Shape, dtype: np.dtype[Any]) -> "Callable[[], torch.Tensor]":
    """Return a function that allocates a row-major tensor beside `like`."""
    torch, wanted = sys.modules["torch"], to_torch_dtype(dtype)
    if not is_plain(like.owner):
        return functools.partial(like.owner.new_empty, shape, dtype=wanted)
    # Inductor's allocation skips the dispatcher, and takes a third of the time.
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if quick and like.owner.is_cuda and all(shape) and torch.cuda.current_device() == like.device:
        return functools.partial(quick, shape, row_major_strides(shape, 1), wanted)
    return functools.partial(torch.empty, shape, dtype=wanted, device=like.owner.device)


def announce_write(array: Array) -> None:
    """Tell autograd that the array was written, and update a lazy tensor from its copy."""
    if array.original is not None:
        array.original.detach().copy_(array.owner)
    elif array.kind == "torch" and array.owner is not None:
        sys.modules["torch"].autograd.graph.increment_version(array.owner)


def lies_on_read_only_memory(array: Array) -> bool:
    """torch has no flag for this, so ask the system to write a CPU tensor's first byte again."""
    if array.kind != "torch" or array.device is not None or not array.size:
        return False
    first = Array(None, "numpy", array.address, (1,), (1,), np.dtype(np.uint8)).as_numpy()
    ends = os.pipe()
    with open(ends[0], "rb", buffering=0) as source, open(ends[1], "wb", buffering=0) as sink:
        sink.write(first.data)
        try:
            source.readinto(first.data)
        except OSError:
            return True
    return False
