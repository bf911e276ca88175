"""The host's side of a product: its recipe, its stream and device, and the call of its plan."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from cuda.bindings import driver as api
from cuda.core import Stream
from numba import cuda

from typing_ext.core.formats import E4M3, E5M2

from ..environment import AUTOTUNE, FORCE_FP32
from ..gemm.job import Settings
from ..memory.driver import checked
from ..mx import origins
from ..runtime import calls
from ..runtime.arrays import Array
from ..runtime.device import driver
from ..runtime.device.driver import StreamLike
from ..runtime.device.target import uses_gpu
from .enums import ComputeType
from .kernels import Choice
from .operands import Operands, Qualifiers, conjugates_of, outline
from .options import MatmulOptions, format_named, parse_memory_limit
from .planning import Circumstances, Outcome, ProductPlan, plan_product, returned_scales
from .problem import Recipe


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


@functools.cache
def _total_bytes(device: int) -> int:
    return int(checked(api.cuDeviceTotalMem, device))


def _device_for(like: Array, device_id: int | None) -> int | None:
    """Return the GPU that multiplies `like`, or None for the emulator."""
    device = device_id if like.device is None else like.device
    if like.device is None and device and (device < 0 or (uses_gpu() and device >= len(cuda.gpus))):
        raise ValueError(f"device_id is {device}, and there is no such device")
    if not uses_gpu():
        return None
    return int(cuda.get_current_device().id) if device is None else device


def recipe_of(options: MatmulOptions, qualifiers: Qualifiers | None, a: Array) -> Recipe:
    """Return the recipe of a product with no epilog."""
    compute = "" if options.compute_type is None else ComputeType(options.compute_type).name
    if "32I" in compute and a.dtype != np.int8:
        raise ValueError(f"compute_type must be one for floats; {compute} is only for int8")
    amount, device = parse_memory_limit(options.memory_limit), _device_for(a, options.device_id)
    limit: int | None = amount.bytes
    if amount.share:
        limit = None if device is None else amount.of(_total_bytes(device))
    allocator = None if options.allocator is None else _Allocator(options.allocator)
    sm_count = options.sm_count_target or None
    return Recipe(
        result_format=None if options.inplace else format_named("result_type", options.result_type),
        is_inplace=bool(options.inplace),
        has_amax=bool(options.result_amax),
        has_blocks=bool(options.block_scaling),
        computes_in_float64="64F" in compute,
        conjugates=conjugates_of(qualifiers),
        settings=Settings(
            bool(options.fast_accumulation), limit, sm_count, allocator, "TF32" in compute
        ),
    )


def _options(operands: Operands, recipe: Recipe, choice: Choice) -> tuple[object, ...]:
    """Return the options of `plan_product`, with what devkit remembers of MX arrays it made."""
    returned = False, False
    if recipe.has_blocks:
        returned = id(operands.a_scale) in returned_scales, id(operands.b_scale) in returned_scales
        a, b = (E5M2 if origins.recall(x)[0] == "e5m2" else E4M3 for x in (operands.a, operands.b))
        recipe = recipe._replace(code_formats=(a, b))
    return recipe, choice, Circumstances(FORCE_FP32.read(), AUTOTUNE.read(), returned)


def plan_of(operands: Operands, recipe: Recipe, choice: Choice) -> ProductPlan:
    """Check a product and return its plan, without compiling or running anything."""
    options = _options(operands, recipe, choice)
    return cast(ProductPlan, calls.plan_of(plan_product, (operands.folded(),), options))


def run(operands: Operands, recipe: Recipe, choice: Choice) -> Outcome:
    return calls.run(plan_product, (operands.folded(),), _options(operands, recipe, choice))


@contextlib.contextmanager
def placed(operands: Operands, device_id: int | None, stream: StreamLike | None) -> Iterator[int]:
    """Send the work inside to `stream`, or for host arrays to that GPU, and give its stream."""
    like = outline("a", operands.a)
    handle = like.stream if stream is None else driver.stream_handle(stream)
    if like.device is None and uses_gpu():
        with driver.on_device(device_id):
            yield 0
    elif like.device is None or handle == like.stream:
        yield like.stream
    elif like.kind == "torch":
        with driver.torch_on_stream(handle, like.device):
            yield handle
    elif like.kind == "cupy":
        cupy = sys.modules["cupy"].cuda
        with cupy.Device(like.device), cupy.ExternalStream(handle, like.device):
            yield handle
    else:  # A Numba array keeps to its own stream.
        driver.order_after(like.stream, handle)
        yield like.stream
        driver.order_after(handle, like.stream)
