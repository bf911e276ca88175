"""One product, from nvmath-python's terms to devkit's."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cuda.bindings import driver as api
from cuda.core import Stream
from numba import cuda

from typing_ext.core.formats import COMPLEX, E4M3, FLOAT16, FLOAT64, Format, format_of_dtype

from ..epilogs import stages
from ..epilogs.apply import apply
from ..epilogs.chain import epilog, identity
from ..gemm.job import Settings
from ..gemm.matmul import multiply
from ..gemm.planning import Product
from ..gemm.scaling import Scaling
from ..memory.driver import checked
from ..mx.array import MXArray
from ..mx.formats import DType
from ..runtime import arrays
from ..runtime.arrays import Array
from ..runtime.arrays.results import copy_beside, restrided
from ..runtime.device import driver
from ..runtime.device.target import uses_gpu
from . import epilogs
from .enums import ComputeType, MatmulEpilog
from .epilogs import Parts, transposed
from .options import MatmulOptions, MatmulPlanPreferences, MatmulQuantizationScales, format_named


@dataclass(frozen=True)
class Problem:
    """Operands and options as the caller gave them."""

    a: Any
    b: Any
    c: Any
    alpha: Any
    beta: Any
    scales: MatmulQuantizationScales
    conjugates: tuple[bool, bool]
    options: MatmulOptions
    preferences: MatmulPlanPreferences
    epilog: MatmulEpilog
    inputs: dict[str, Any]

    def _format_of(self, name: str) -> Format:
        return format_of_dtype(
            arrays.require(name, getattr(self, name)).dtype, f"the dtype of {name}"
        )

    @property
    def format(self) -> Format:
        """The result's."""
        asked = (
            None if self.options.inplace else format_named("result_type", self.options.result_type)
        )
        return asked or self._format_of("a" if self.c is None else "c")

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's, with an axis for a vector's missing one."""
        a, b = arrays.shape_of(self.a), arrays.shape_of(self.b)
        if not (a and b) or a[-1] != b[-2:][0]:
            raise ValueError(
                f"a has shape {a} and b has shape {b}: a's last axis must match b's rows"
            )
        return *np.broadcast_shapes(a[:-2], b[:-2]), (1, *a)[-2], b[-1] if len(b) > 1 else 1

    def check(self) -> None:
        a, b, options = self._format_of("a"), self._format_of("b"), self.options
        if a is not b and not a.bits == b.bits == 8:
            raise ValueError(f"a has dtype {a} and b has dtype {b}; convert one of them")
        if self.c is not None and (self.beta is None or len(arrays.shape_of(self.c)) < 2):
            raise ValueError("c needs a beta, and at least two axes")
        if options.inplace and (self.c is None or arrays.shape_of(self.c) != self.shape):
            raise ValueError(f"inplace needs a c of the result's shape, {self.shape}")
        if options.compute_type is not None and "32I" in ComputeType(options.compute_type).name:
            raise ValueError("compute_type must be one for floats")
        if options.block_scaling and (
            a.bits > 8 or min(len(arrays.shape_of(x)) for x in (self.a, self.b)) < 2
        ):
            raise ValueError("block_scaling needs matrices of FP8")
        narrow = {"a": a, "b": b, "c": self.c is not None and self._format_of("c")}
        narrow["d"] = not options.block_scaling and self.format
        for name, format in narrow.items():
            is_needed, is_given = (
                bool(format and format.bits == 8),
                getattr(self.scales, name) is not None,
            )
            if is_needed != is_given:
                reason = "is missing" if is_needed else "is only for FP8 with one scale"
                raise ValueError(f"the quantization scale of {name} {reason}")
        preferred = self.preferences.epilog
        epilogs.check_inputs(self.epilog, self.inputs, format_named("aux_type", preferred.aux_type))
        if (
            preferred.aux_amax or preferred.aux_type is not None
        ) and "GELU_AUX" not in self.epilog.name:
            raise ValueError("aux_type and aux_amax are for the GELU_AUX epilogs")


@epilog
def _conjugated(v: Any, at: Any) -> Any:
    return v.conjugate()


def _factor(problem: Problem, name: str, is_transposed: bool) -> tuple[Any, Any]:
    """As `multiply` takes it, with its scale."""
    array, scale = arrays.require(name, getattr(problem, name)), getattr(problem.scales, name)
    value, format = array.owner, format_of_dtype(array.dtype)
    if problem.conjugates[name == "b"] and format.part:
        value = apply(value, _conjugated)
    compute = problem.options.compute_type
    if compute and "64F" in ComputeType(compute).name and 8 < format.real.bits < 64:
        value = apply(value, identity, dtype=(COMPLEX[FLOAT64] if format.part else FLOAT64).dtype)
    array = arrays.require(name, value)
    if len(array.shape) == 1:
        array = array.with_axes_added([-2 if name == "a" else -1])
    array = array.moveaxis(-1, -2) if is_transposed else array
    value = (
        array.owner
        if array.shape == arrays.shape_of(value) and not is_transposed
        else restrided(array)
    )
    if not problem.options.block_scaling:
        return value, scale
    axis = -1 if (name == "a") != is_transposed else -2
    return MXArray(value, scale, "e4m3" if format is E4M3 else "e5m2", "tiled", axis), None


@dataclass(frozen=True)
class _Allocator:
    """Takes workspace from a memory manager of nvmath-python's or a resource of cuda.core's."""

    manager: Any

    def __call__(self, size: int, like: Array) -> tuple[int, object]:
        stream, manager = Stream.from_handle(like.stream or int(api.CU_STREAM_LEGACY)), self.manager
        if hasattr(manager, "allocate"):
            buffer = manager.allocate(size, stream=stream)
            return int(buffer.handle), buffer
        is_ordered = hasattr(manager, "memalloc_async")
        memory = manager.memalloc_async(size, stream) if is_ordered else manager.memalloc(size)
        return memory.device_ptr, memory


def _settings(options: MatmulOptions, like: Array) -> Settings:
    amount = options._amount()
    limit = amount.bytes if not amount.share else None
    if amount.share and uses_gpu():
        device = cuda.get_current_device().id if like.device is None else like.device
        limit = amount.of(checked(api.cuDeviceTotalMem, device))
    allocator = None if options.allocator is None else _Allocator(options.allocator)
    return Settings(
        bool(options.fast_accumulation), limit, options.sm_count_target or None, allocator
    )


def _sum_over_k(problem: Problem, name: str, settings: Settings) -> Any:
    matrix, scale = _factor(problem, name, is_transposed=name == "a")
    like = arrays.require(name, getattr(problem, name))
    format = format_of_dtype(
        arrays.require(name, matrix.data if isinstance(matrix, MXArray) else matrix).dtype
    )
    ones = copy_beside(
        like, np.ones(matrix.shape[-2], (FLOAT16 if format.bits == 8 else format).dtype)
    )
    product = Product(ones, matrix, identity, scaling=Scaling.of(1, None, scale, None, 0))
    return multiply(product, (format.widened.dtype, "halves", settings))


def _without_axes(result: Any, problem: Problem) -> Any:
    """Those that a vector lacks."""
    array, operands = arrays.require("", result), {-2: problem.a, -1: problem.b}
    kept = [
        axis
        for axis in range(-len(array.shape), 0)
        if len(arrays.shape_of(operands.get(axis, result))) > 1
    ]
    if len(kept) == len(array.shape):
        return result
    shape, strides = (
        tuple(values[axis] for axis in kept) for values in (array.shape, array.strides)
    )
    return restrided(replace(array, shape=shape, strides=strides))


def run(problem: Problem, tune: bool = False) -> Any:
    options, format, like = problem.options, problem.format, arrays.require("a", problem.a)
    preferred, settings = problem.preferences.epilog, _settings(options, like)
    wide = FLOAT16 if format.bits == 8 else format
    aux_format = format_named("aux_type", preferred.aux_type) or wide
    parts = Parts(
        problem.epilog, problem.inputs, like, problem.shape, wide, aux_format, preferred.aux_amax
    )
    chain = epilogs.CHAINS[problem.epilog.name](parts)
    if options.result_amax:
        chain |= parts.amax("result_amax")
    if problem.scales.d is not None:
        chain |= stages.scale(problem.scales.d)

    is_transposed = problem.epilog != MatmulEpilog.DEFAULT
    (a, a_scale), (b, b_scale) = [
        _factor(problem, n, is_transposed) for n in ("ba" if is_transposed else "ab")
    ]
    c = problem.c
    c = transposed(arrays.require("c", c)) if c is not None and is_transposed else c
    out = c if options.inplace else None
    if problem.scales.c is not None:
        c = apply(c, stages.scale(problem.scales.c), dtype=np.float32)
    alpha = 1 if problem.alpha is None else problem.alpha
    product = Product(a, b, chain, out, Scaling.of(alpha, a_scale, b_scale, c, problem.beta or 0))
    is_mx = options.block_scaling and format.bits == 8
    dtype = DType("e4m3" if format is E4M3 else "e5m2", layout="tiled") if is_mx else format.dtype
    result = multiply(product, (dtype, "halves", settings), tune)
    if is_mx:
        result, parts.outputs["d_out_scale"] = result.data, result.scales
    parts.finish(lambda name: _sum_over_k(problem, name, settings))
    result = transposed(arrays.require("", result)) if is_transposed else result
    result = problem.c if options.inplace else _without_axes(result, problem)
    if options.blocking is True and like.device is not None:
        driver.synchronize(like.stream)
    return (result, parts.outputs) if parts.outputs else result


@contextlib.contextmanager
def placed(problem: Problem, stream: Any) -> Iterator[None]:
    """Work inside goes to `stream`, or for host arrays to the GPU of the options."""
    like = arrays.require("a", problem.a)
    handle = like.stream if stream is None else driver.stream_handle(stream)
    if like.device is None and uses_gpu():
        with driver.on_device(problem.options.device_id):
            yield
    elif like.device is None or handle == like.stream:
        yield
    elif like.kind == "torch":
        with driver.torch_on_stream(handle, like.device):
            yield
    elif like.kind == "cupy":
        with sys.modules["cupy"].cuda.ExternalStream(handle, like.device):
            yield
    else:  # A Numba array keeps to its own stream.
        driver.order_after(like.stream, handle)
        yield
        driver.order_after(handle, like.stream)
