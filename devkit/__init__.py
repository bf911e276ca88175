"""Device functions for Numba-CUDA: vector types, fused epilogs, MXFP8 and a VMM allocator."""

import importlib
from typing import TYPE_CHECKING

from typing_ext.core.errors import KernelTypeError
from typing_ext.language.inline_ptx import ptx
from typing_ext.language.unroll import unroll
from typing_ext.memory.access import load, store
from typing_ext.memory.atomics import atomic_add
from typing_ext.threads.shuffles import shuffle, shuffle_down, shuffle_up, shuffle_xor
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.classes import Complex, Vector, vector
from typing_ext.vectors.functions import FUNCTIONS as _FUNCTIONS
from typing_ext.vectors.masks import where
from typing_ext.vectors.rearrange import bitcast, concat, map_lanes

from . import approx, cpp, memory, mx, random, sparse, tile, vectors
from .emulator.errors import EmulatorError
from .epilogs import stages
from .epilogs.activations import gelu, gelu_tanh, gelu_tanh_fast, relu, relu6, sigmoid, silu, tanh
from .epilogs.apply import apply
from .epilogs.backward import backward, with_derivative
from .epilogs.bias import bias
from .epilogs.chain import Epilog, epilog, identity
from .epilogs.dropout import dropout
from .epilogs.reductions import reduce_into
from .fft.block import block_fft
from .gemm.matmul import matmul
from .geometry import cross, norm
from .halo import load_tile
from .mlir.loading import install_with_the_compiler as _install_with_the_compiler
from .reduce.block import block_reduce, block_scan
from .reduce.grid import grid_reduce
from .reduce.grid_scan import grid_scan
from .reduce.sort import block_sort
from .reduce.warp import warp_reduce, warp_scan
from .reduce.welford import mean_and_variance, welford, welford_merge
from .rounding import convert
from .rows.cross_entropy import cross_entropy
from .rows.operations import layer_norm, rms_norm, softmax
from .rows.swiglu import swiglu
from .runtime.device.target import uses_gpu
from .runtime.user_launch import launch
from .tools.autotune import Tuned, autotune
from .tools.benchmark import Timing, benchmark
from .tools.findings import Finding
from .tools.profiler import Profiler
from .tools.summary import Summary, summary
from .views import view

__version__ = "0.1.0"

__all__ = [
    "Complex",
    "EmulatorError",
    "Epilog",
    "Finding",
    "KernelTypeError",
    "Profiler",
    "Summary",
    "Timing",
    "Tuned",
    "Vector",
    "apply",
    "approx",
    "atomic_add",
    "autotune",
    "backward",
    "benchmark",
    "bias",
    "bitcast",
    "block_fft",
    "block_reduce",
    "block_scan",
    "block_sort",
    "concat",
    "convert",
    "cpp",
    "cross",
    "cross_entropy",
    "dropout",
    "epilog",
    "fma",
    "gelu",
    "gelu_tanh",
    "gelu_tanh_fast",
    "grid_reduce",
    "grid_scan",
    "identity",
    "launch",
    "layer_norm",
    "load",
    "load_tile",
    "map_lanes",
    "matmul",
    "mean_and_variance",
    "memory",
    "mx",
    "norm",
    "ptx",
    "random",
    "reduce_into",
    "relu",
    "relu6",
    "rms_norm",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "sigmoid",
    "silu",
    "softmax",
    "sparse",
    "stages",
    "store",
    "summary",
    "swiglu",
    "tanh",
    "tile",
    "unroll",
    "uses_gpu",
    "vector",
    "view",
    "warp_reduce",
    "warp_scan",
    "welford",
    "welford_merge",
    "where",
    "with_derivative",
]
__all__ += vectors.NAMED | _FUNCTIONS
globals().update(vectors.NAMED | _FUNCTIONS)
_install_with_the_compiler()


def __getattr__(name: str) -> object:
    """Make a vector class, or import `devkit.torch`, when it is first used."""
    return importlib.import_module(".torch", __name__) if name == "torch" else vectors.named(name)


if TYPE_CHECKING:
    from ._for_editors import *  # noqa: F403
