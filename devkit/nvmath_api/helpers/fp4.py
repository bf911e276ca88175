"""Between float32 and torch's `float4_e2m1fn_x2`, whose bytes hold the earlier element low."""

import itertools
from typing import TYPE_CHECKING, Literal

from .tensors import torch_of

if TYPE_CHECKING:
    import torch

_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
VALUES = *_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)  # These are in the codes' order.


def _with_axis_last(name: str, tensor: "torch.Tensor", dtype: str, axis: int) -> "torch.Tensor":
    if getattr(torch_of(name, tensor), dtype) != tensor.dtype:
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")
    if axis not in (-1, -2) or tensor.ndim < -axis:
        raise ValueError(f"axis must be -1 or -2, and an axis of {name}, not {axis}")
    return tensor.movedim(axis, -1)


def quantize_to_fp4(x: "torch.Tensor", axis: Literal[-1, -2]) -> "torch.Tensor":
    """Round to e2m1 with no scale, and pack two elements into each byte.

    Ties go towards zero, as in nvmath-python, and magnitudes above 6 become 6.

    Args:
        x: A float32 tensor.
        axis: The axis to pack, whose extent must be even.

    Returns:
        A `float4_e2m1fn_x2` tensor, half as long and contiguous along `axis`.

    Raises:
        TypeError: `x` is no tensor.
        ValueError: Its dtype, the axis or that axis's extent is wrong.

    Example:
        packed = quantize_to_fp4(torch.randn(128, 64), axis=-1)
    """
    torch, rows = torch_of("x", x), _with_axis_last("x", x, "float32", axis).contiguous()
    if rows.shape[-1] % 2:
        raise ValueError(f"x must have an even extent along axis {axis}, not {rows.shape[-1]}")
    codes = rows.signbit().to(torch.uint8) * 8 + (len(_MAGNITUDES) - 1)
    for low, high in itertools.pairwise(_MAGNITUDES):
        codes -= (rows.abs() <= (low + high) / 2).to(torch.uint8)
    packed = codes[..., ::2] + codes[..., 1::2] * 16
    return packed.view(torch.float4_e2m1fn_x2).movedim(-1, axis)


def unpack_fp4(fp4_tensor: "torch.Tensor", axis: Literal[-1, -2]) -> "torch.Tensor":
    """Return the values of packed e2m1 elements.

    Args:
        fp4_tensor: A `float4_e2m1fn_x2` tensor.
        axis: The axis that was packed.

    Returns:
        A float32 tensor, twice as long and contiguous along `axis`.

    Raises:
        TypeError: `fp4_tensor` is no tensor.
        ValueError: Its dtype or the axis is wrong.

    Example:
        values = unpack_fp4(packed, axis=-1)
    """
    torch = torch_of("fp4_tensor", fp4_tensor)
    rows = _with_axis_last("fp4_tensor", fp4_tensor, "float4_e2m1fn_x2", axis).view(torch.uint8)
    codes = torch.stack([rows % 16, rows // 16], -1).flatten(-2).contiguous()
    table = torch.tensor(VALUES, dtype=torch.float32, device=codes.device)
    return table[codes.long()].movedim(-1, axis)
