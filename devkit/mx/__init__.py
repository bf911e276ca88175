"""Block-scaled formats: OCP Microscaling, NVFP4 and block FP8."""

from .access import load, store
from .array import MXArray
from .blocks import block_amax, dequantize_block, quantize_block
from .checkpoints.mapping import load_checkpoint
from .files import load_file, save_file
from .formats import DType
from .layout import tiled_offset, tiled_size
from .per_tensor import FP8Array, quantize_per_tensor
from .quantize import quantize, quantize_both_axes
from .scales import decode_scale, encode_scale, invert_scale
from .target import zeros_like
from .tiled_scales import (
    apply_mxfp8_scale,
    create_mxfp8_scale,
    get_mxfp8_scale_offset,
    invert_mxfp8_scale,
)

__all__ = [
    "DType",
    "FP8Array",
    "MXArray",
    "apply_mxfp8_scale",
    "block_amax",
    "create_mxfp8_scale",
    "decode_scale",
    "dequantize_block",
    "encode_scale",
    "get_mxfp8_scale_offset",
    "invert_mxfp8_scale",
    "invert_scale",
    "load",
    "load_checkpoint",
    "load_file",
    "quantize",
    "quantize_block",
    "quantize_both_axes",
    "quantize_per_tensor",
    "save_file",
    "store",
    "tiled_offset",
    "tiled_size",
    "zeros_like",
]
