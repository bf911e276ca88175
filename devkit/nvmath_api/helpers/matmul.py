"""Helpers for block scales in cuBLASLt's tiled layout, and for FP4 tensors."""

from ...mx.tiled_scales import create_mxfp8_scale, get_mxfp8_scale_offset, invert_mxfp8_scale
from .block_scales import (
    BlockScalingFormat,
    apply_mxfp8_scale,
    expand_block_scale,
    get_block_scale_offset,
    to_block_scale,
)
from .fp4 import quantize_to_fp4, unpack_fp4

__all__ = [
    "BlockScalingFormat",
    "apply_mxfp8_scale",
    "create_mxfp8_scale",
    "expand_block_scale",
    "get_block_scale_offset",
    "get_mxfp8_scale_offset",
    "invert_mxfp8_scale",
    "quantize_to_fp4",
    "to_block_scale",
    "unpack_fp4",
]
