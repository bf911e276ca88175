"""Device functions for Numba-CUDA: vector types, fused epilogs, MXFP8 and a VMM allocator."""

from typing import TYPE_CHECKING, Any

from typing_ext.access import load, store
from typing_ext.arithmetic import fma
from typing_ext.construct import vector
from typing_ext.errors import KernelTypeError
from typing_ext.lanes import bitcast
from typing_ext.masks import where

from . import memory, mx, vectors
from .emulator.errors import EmulatorError
from .epilogs.activations import gelu, gelu_tanh, gelu_tanh_fast, relu, relu6, sigmoid, silu, tanh
from .epilogs.apply import apply
from .epilogs.bias import bias
from .epilogs.chain import Epilog, epilog, identity
from .runtime.launch import launch, uses_gpu
from .tools.summary import Summary, summary

__version__ = "0.1.0"

__all__ = [
    "EmulatorError",
    "Epilog",
    "KernelTypeError",
    "Summary",
    "apply",
    "bias",
    "bitcast",
    "epilog",
    "fma",
    "gelu",
    "gelu_tanh",
    "gelu_tanh_fast",
    "identity",
    "launch",
    "load",
    "memory",
    "mx",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "store",
    "summary",
    "tanh",
    "uses_gpu",
    "vector",
    "where",
]
__all__ += vectors.NAMED
globals().update(vectors.NAMED)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
