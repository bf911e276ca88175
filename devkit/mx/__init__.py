"""OCP Microscaling formats: 32 elements share one power-of-two scale."""

from .array import MXArray
from .blocks import block_amax, quantize_block
from .layout import tiled_offset, tiled_size
from .quantize import quantize
from .scales import decode_scale, encode_scale

__all__ = [
    "MXArray",
    "block_amax",
    "decode_scale",
    "encode_scale",
    "quantize",
    "quantize_block",
    "tiled_offset",
    "tiled_size",
]
