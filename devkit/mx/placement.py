"""Putting what was read from a file on the host or on a GPU."""

import operator
import re
from typing import TYPE_CHECKING, TypeAlias

from numba import cuda

from typing_ext.compat.kernels import address_of
from typing_ext.compat.workarounds import has_gpu

from ..runtime.arrays import ArrayLike
from ..runtime.arrays.array import HostArray
from ..runtime.device import driver
from . import origins
from .array import MXArray
from .formats import Fields, scheme_of

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "int | str | torch.device | None"


def placed(values: HostArray, device: int | None) -> ArrayLike:
    """Return a contiguous array on that GPU. `cuda.to_device` refuses most of ml_dtypes' types."""
    if device is None:
        return values
    with driver.on_device(device):
        made = cuda.device_array(values.shape, values.dtype)
        if values.size:
            driver.copy(address_of(made), values.ctypes.data, values.nbytes, 0)
        return made


def placed_blocks(
    fields: Fields, data: HostArray, scales: HostArray, outer: HostArray | None, device: int | None
) -> MXArray:
    """Return the `MXArray` whose codes and scales, as bytes or float32, have their blocks last."""
    scheme = scheme_of(fields.format, fields.block, fields.layout)
    if device is None:
        data, scales = data.view(scheme.element.stored.dtype), scales.view(scheme.scale.dtype)
    parts = placed(data, device), placed(scales, device)
    tensor_scale = None if outer is None else placed(outer, device)
    by_rows = fields._replace(axis=-1)._asdict()
    q = MXArray(*parts, **by_rows, tensor_scale=tensor_scale).with_axis(fields.axis)
    if scheme.is_mx:
        origins.remember(q.data, q.format, q.length)
    return q


def _device_number(device: Device) -> int | None:
    """Return the number of the GPU that `device` names, or None for the host."""
    if hasattr(device, "__index__"):
        return operator.index(device)  # type: ignore[arg-type]
    name = "cpu" if device is None else str(device).lower()
    if not (named := re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", name)):
        raise ValueError(
            f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, not {device!r}"
        )
    return None if named[1] == "cpu" else int(named[2] or (has_gpu() and driver.device_of(0)))


def gpu_of(device: Device) -> int | None:
    """Return the number of the GPU that `device` names, which must exist, or None for the host."""
    number = _device_number(device)
    if number is not None and not (has_gpu() and 0 <= number < len(cuda.gpus)):
        raise ValueError(f"device is {device!r}, and there is no such GPU")
    return number
