"""Between a matrix of block scales and the tiled layout that products take."""

import math
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from ...mx.formats import BLOCK
from ...mx.layout import TILE_COLUMNS, TILE_ROWS, tiled_offset
from .tensors import torch_of

if TYPE_CHECKING:
    import torch

OperandOrShape: TypeAlias = "torch.Tensor | tuple[int, ...]"
OutputDType: TypeAlias = 'Literal["smallest"] | torch.dtype'
Axis = Literal[-1, -2]
_BIAS, _FLOATS = 127, ("float16", "float32", "float64")


class BlockScalingFormat(str, Enum):
    """MXFP8 has an e8m0 scale for every 32 elements, and NVFP4 an e4m3 scale for every 16."""

    NVFP4 = "NVFP4"
    MXFP8 = "MXFP8"

    def __str__(self) -> str:
        return self.value


class _Traits(NamedTuple):
    block: int
    element_dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...]


_TRAITS = {
    BlockScalingFormat.NVFP4: _Traits(16, ("float4_e2m1fn_x2",), ("float8_e4m3fn", "uint8")),
    BlockScalingFormat.MXFP8: _Traits(32, ("float8_e4m3fn", "float8_e5m2"), ("uint8",)),
}


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class _Grid(NamedTuple):
    """An operand's scales as matrices. `shape` counts blocks along `axis`."""

    shape: tuple[int, ...]
    axis: int
    traits: _Traits

    def offset(self, index: tuple[Any, ...]) -> Any:
        if len(index) != len(self.shape):
            raise ValueError(f"index has {len(index)} entries for {len(self.shape)} axes")
        matrix = 0
        for place, extent in zip(index[:-2], self.shape, strict=False):
            matrix = matrix * extent + place
        row, block, blocks = index[-3 - self.axis], index[self.axis], self.shape[self.axis]
        return matrix * math.prod(self.shape[-2:]) + tiled_offset(
            row, block * BLOCK, blocks * BLOCK
        )

    def offsets(self, name: str, scales: "torch.Tensor") -> "torch.Tensor":
        """Check the dtype of `scales`, and return every scale's offset on their device."""
        torch = torch_of(name, scales)
        if _name(scales.dtype) not in self.traits.scale_dtypes:
            allowed = " or ".join(self.traits.scale_dtypes)
            raise TypeError(f"{name} must have dtype {allowed}, not {scales.dtype}")
        places = (torch.arange(extent, device=scales.device) for extent in self.shape)
        return self.offset(torch.meshgrid(*places, indexing="ij"))


def _grid(operand: OperandOrShape, format: str, axis: int | None) -> _Grid:
    traits = _TRAITS[BlockScalingFormat(format)]
    shape = list(operand if isinstance(operand, tuple) else getattr(operand, "shape", ()))
    if len(shape) < 2:
        raise ValueError("the operand must be a tensor or a shape with at least two axes")
    axis = axis - len(shape) if axis is not None and axis >= 0 else axis
    if not isinstance(operand, tuple):
        torch_of("the operand", operand)
        dtype, contiguous = (
            _name(operand.dtype),
            -1 if operand.stride(-2) > operand.stride(-1) else -2,
        )
        if axis not in (None, contiguous):
            raise ValueError(f"axis is {axis}, and the operand is contiguous along {contiguous}")
        if any(dtype in other.element_dtypes for other in _TRAITS.values() if other != traits):
            raise ValueError(f"an operand of {dtype} cannot have the scales of {format}")
        axis = contiguous
        shape[axis] *= 2 if dtype.endswith("x2") else 1
    if axis not in (-1, -2):
        raise ValueError(f"axis must be one of the last two, not {axis}")
    for place, unit in ((-3 - axis, TILE_ROWS), (axis, TILE_COLUMNS // BLOCK * traits.block)):
        if shape[place] % unit or min(shape) <= 0:
            raise ValueError(f"axis {place} of {shape} must be a positive multiple of {unit}")
    shape[axis] //= traits.block
    return _Grid(tuple(shape), axis, traits)


def _narrowed(values: "torch.Tensor", dtype: OutputDType) -> "torch.Tensor":
    """Convert float64 to a float type whose normal range holds every value."""
    torch, magnitudes = torch_of("values", values), values[values != 0].abs()

    def holds(name: str) -> bool:
        limits = torch.finfo(getattr(torch, name))
        return bool(((limits.tiny <= magnitudes) & (magnitudes <= limits.max)).all())

    least = next(filter(holds, _FLOATS[:-1]), _FLOATS[-1])
    wanted = least if dtype == "smallest" else _name(dtype)
    if _FLOATS.index(wanted) < _FLOATS.index(least):
        raise ValueError(f"the values need {least}, and do not fit the range of {wanted}")
    return values.to(getattr(torch, wanted))


def _require_output_dtype(dtype: OutputDType, *others: str) -> None:
    if _name(dtype) not in (allowed := ("smallest", *others, *_FLOATS)):
        raise TypeError(f"output_dtype must be one of {', '.join(allowed)}, not {dtype}")


def get_block_scale_offset(
    index: "tuple[int | torch.Tensor, ...]",
    operand_or_shape: OperandOrShape,
    block_scaling_format: BlockScalingFormat | str,
    *,
    axis: Axis | None = None,
) -> "int | torch.Tensor":
    """Return where one block's scale lies among the tiled scales.

    Args:
        index: Integers or index tensors, one for each axis. Along `axis` it counts blocks.
        operand_or_shape: The operand, or its shape in elements.
        block_scaling_format: "MXFP8" or "NVFP4".
        axis: The blocked axis. A shape requires it, and an operand's is its contiguous one.

    Raises:
        ValueError: The operand is not made of whole tiles, or the index or axis does not fit it.

    Example:
        scales[get_block_scale_offset((5, 2), a, "MXFP8")] += 1
    """
    return _grid(operand_or_shape, block_scaling_format, axis).offset(index)


def to_block_scale(
    scale_tensor: "torch.Tensor",
    operand_or_shape: OperandOrShape,
    block_scaling_format: BlockScalingFormat | str,
    *,
    axis: Axis | None = None,
    out: "torch.Tensor | None" = None,
) -> "torch.Tensor":
    """Rearrange matrices of scales into the tiled layout.

    Args:
        scale_tensor: The scales, shaped as the operand but with one entry a block along `axis`.
        operand_or_shape: The operand, or its shape in elements.
        block_scaling_format: "MXFP8" or "NVFP4".
        axis: The blocked axis. A shape requires it, and an operand's is its contiguous one.
        out: A 1-D tensor of the same dtype and size, to write into.

    Returns:
        `out`, or a new 1-D tensor.

    Raises:
        TypeError: The scales are no tensor, or have the wrong dtype for the format.
        ValueError: A shape or the axis does not fit.

    Example:
        tiled = to_block_scale(torch.full((128, 4), 127, dtype=torch.uint8), a, "MXFP8")
    """
    torch = torch_of("scale_tensor", scale_tensor)
    grid = _grid(operand_or_shape, block_scaling_format, axis)
    offsets = grid.offsets("scale_tensor", scale_tensor)
    if scale_tensor.shape != grid.shape:
        raise ValueError(f"scale_tensor has shape {scale_tensor.shape}, and needs {grid.shape}")
    tiled = scale_tensor.new_empty(offsets.numel())
    if out is not None and (out.shape, out.dtype) != (tiled.shape, tiled.dtype):
        raise ValueError(f"out must be {tiled.dtype} of shape {tuple(tiled.shape)}")
    tiled.view(torch.uint8)[offsets] = scale_tensor.view(torch.uint8)
    return tiled if out is None else out.copy_(tiled)


def expand_block_scale(
    scales_1d: "torch.Tensor",
    operand_or_shape: OperandOrShape,
    block_scaling_format: BlockScalingFormat | str,
    *,
    axis: Axis | None = None,
    output_dtype: OutputDType = "smallest",
    device: Literal["cuda", "cpu"] | None = None,
) -> "torch.Tensor":
    """Return the scale of every element of the operand.

    Args:
        scales_1d: The tiled scales.
        operand_or_shape: The operand, or its shape in elements.
        block_scaling_format: "MXFP8" or "NVFP4".
        axis: The blocked axis. A shape requires it, and an operand's is its contiguous one.
        output_dtype: float16, float32 or float64 for values. "smallest" keeps the stored type.
        device: Where the result goes. The default is where the scales are.

    Raises:
        TypeError: The scales are no tensor, or a dtype is wrong.
        ValueError: A shape, the axis or the device is wrong, or a value does not fit the dtype.

    Example:
        factors = expand_block_scale(scales, a, "MXFP8", output_dtype=torch.float32)
    """
    torch = torch_of("scales_1d", scales_1d)
    grid = _grid(operand_or_shape, block_scaling_format, axis)
    if scales_1d.shape != (size := math.prod(grid.shape),):
        raise ValueError(f"scales_1d must be 1D with {size} elements, not {tuple(scales_1d.shape)}")
    if device not in (None, "cuda", "cpu"):
        raise ValueError(f"device must be 'cuda', 'cpu' or None, not {device!r}")
    _require_output_dtype(output_dtype, stored := grid.traits.scale_dtypes[0])
    codes = scales_1d.view(torch.uint8)[grid.offsets("scales_1d", scales_1d)].to(device)
    scales = codes.repeat_interleave(grid.traits.block, grid.axis).view(getattr(torch, stored))
    if _name(output_dtype) in ("smallest", stored):
        return scales
    if stored == "uint8":
        return _narrowed(torch.exp2(scales.double() - _BIAS), output_dtype)
    return scales.to(output_dtype)


def apply_mxfp8_scale(
    x: "torch.Tensor", scales_1d: "torch.Tensor", output_dtype: OutputDType = "smallest"
) -> "torch.Tensor":
    """Return `x` times its tiled MXFP8 scales. `dk.mx.apply_mxfp8_scale` is faster, into float32.

    Args:
        x: A tensor whose blocks lie along its contiguous axis.
        scales_1d: Its tiled scales.
        output_dtype: float16, float32, float64, or "smallest" for the first that holds the values.

    Raises:
        TypeError: An argument is no tensor, or a dtype is wrong.
        ValueError: The shapes do not fit, or a value is outside the normal range of the dtype.

    Example:
        values = apply_mxfp8_scale(result, outputs["d_out_scale"], torch.float32)
    """
    _require_output_dtype(output_dtype)
    float64 = torch_of("x", x).float64
    scales = expand_block_scale(scales_1d, x, BlockScalingFormat.MXFP8, output_dtype=float64)
    return _narrowed(x.to(float64) * scales, output_dtype)
