"""The classes of options. Each may also be given as a dictionary."""

import dataclasses
import logging
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from cuda.core import MemoryResource, Stream

from typing_ext.core.formats import Format

from ..environment import Amount, parse_amount
from ..runtime.arrays import ArrayLike
from .enums import (
    FORMATS,
    ComputeType,
    CudaDataType,
    MatmulNumericalImplFlags,
    MatmulReductionScheme,
)

Options = TypeVar("Options")
Fields = Mapping[str, object]
Scale = float | np.number[Any] | ArrayLike
matrix_qualifiers_dtype = np.dtype([("structure", object), ("is_conjugate", np.int32)])
_LEADING_NUMBER = re.compile(r"^\s*(\+?\d*\.?\d+(?:e[-+]?\d{1,2})?)\s*", re.IGNORECASE)


class DeviceMemory(Protocol):
    device_ptr: int


class MemoryManager(Protocol):
    def memalloc(self, size: int) -> DeviceMemory: ...


class StreamOrderedMemoryManager(Protocol):
    def memalloc_async(self, size: int, stream: Stream) -> DeviceMemory: ...


def as_options(kind: type[Options], name: str, given: Options | Fields | None) -> Options:
    """Return a new `kind` with the given fields. nvmath-python's class of that name serves too."""
    if dataclasses.is_dataclass(given) and type(given).__name__ == kind.__name__:
        given = vars(given)
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a {kind.__name__} or a dict, not {type(given).__name__}")
    return kind(**given or {})


def format_named(name: str, data_type: int | None) -> Format | None:
    """Return the format that a `CudaDataType` stands for, or None for None."""
    if data_type is not None and data_type not in FORMATS:
        raise ValueError(
            f"{name} must be a float or complex CudaDataType of 8 bits or more, not {data_type!r}"
        )
    return None if data_type is None else FORMATS[CudaDataType(data_type)]


def parse_memory_limit(limit: float | str | None) -> Amount:
    """Read a limit in nvmath-python's spellings, where a float up to 1 is a share of the card."""
    if isinstance(limit, str):
        limit = _LEADING_NUMBER.sub(lambda number: f"{Decimal(number[1]):f}", limit)
    elif isinstance(limit, numbers.Real) and not isinstance(limit, numbers.Integral):
        limit = f"{100 * float(limit):f}%" if float(limit) <= 1 else int(limit)
    return parse_amount("memory_limit", "80%" if limit is None else limit)


def _fill_defaults(options: object, *names: str) -> None:
    for name in names:
        if getattr(options, name) is None:
            setattr(options, name, getattr(type(options), name))


@dataclass
class MatmulOptions:
    """The options of `Matmul` and `matmul`.

    Attributes:
        inplace: Write the result into `c`, which must have the result's shape.
        compute_type: A `ComputeType` for floats.
        scale_type: Has no effect. Scales are applied in the accumulator's precision.
        result_type: The result's `CudaDataType`. The default is the type of `c`, or else of `a`.
        result_amax: Also return the largest magnitude of the result, as "result_amax".
        block_scaling: Read FP8 operands as MXFP8, and write an FP8 result as MXFP8.
        sm_count_target: The number of multiprocessors to fill, or 0 for all of them.
        fast_accumulation: On Hopper, keep FP8 sums in the tensor cores' 14 or so bits.
        device_id: The GPU that multiplies host arrays. None means the current one.
        handle: Has no effect, since devkit does not call cuBLASLt.
        logger: The logger for progress and warnings. The default is the one called "devkit".
        memory_limit: The most workspace to take, as bytes, "64 MiB", "80%" or a share such as 0.8.
        blocking: With True, wait for the GPU. With "auto", wait only for host arrays.
        allocator: The source of workspace: a memory manager of nvmath-python's, or a
            `cuda.core.MemoryResource`.

    Raises:
        ValueError: An option has a value that it cannot take.
        TypeError: `allocator` has no method that allocates.

    Example:
        options = MatmulOptions(result_type=CudaDataType.CUDA_R_32F, memory_limit="1 GiB")
    """

    inplace: bool = False
    compute_type: int | None = None
    scale_type: int | None = None
    result_type: int | None = None
    result_amax: bool = False
    block_scaling: bool = False
    sm_count_target: int | None = 0
    fast_accumulation: bool | None = False
    device_id: int | None = 0
    handle: int | None = None
    logger: logging.Logger | None = None
    memory_limit: int | float | str | None = "80%"
    blocking: Literal[True, "auto"] = "auto"
    allocator: MemoryManager | StreamOrderedMemoryManager | MemoryResource | None = None

    def __post_init__(self) -> None:
        _fill_defaults(self, "sm_count_target", "fast_accumulation", "memory_limit")
        if self.compute_type is not None:
            self.compute_type = ComputeType(self.compute_type)
        if self.scale_type is not None:
            self.scale_type = CudaDataType(self.scale_type)
        format_named("result_type", self.result_type)
        parse_memory_limit(self.memory_limit)
        if self.blocking not in (True, "auto"):
            raise ValueError(f"blocking must be True or 'auto', not {self.blocking!r}")
        if (self.sm_count_target or 0) < 0:
            raise ValueError(f"sm_count_target must not be negative, and is {self.sm_count_target}")
        methods = "memalloc", "memalloc_async", "allocate"
        if self.allocator is not None and not any(hasattr(self.allocator, m) for m in methods):
            raise TypeError(f"allocator must have one of the methods {', '.join(methods)}")


@dataclass
class MatmulEpilogPreferences:
    """The form of the auxiliary output of the GELU_AUX epilogs.

    Attributes:
        aux_type: The `CudaDataType` of "gelu_aux". FP8 needs the input "aux_quantization_scale".
        aux_amax: Also return its largest magnitude before scaling, as "gelu_aux_amax".

    Example:
        preferences = {"epilog": MatmulEpilogPreferences(CudaDataType.CUDA_R_8F_E4M3, True)}
    """

    aux_type: int | None = None
    aux_amax: bool = False


@dataclass
class MatmulPlanPreferences:
    """The preferences that decide which algorithms `Matmul.plan` returns.

    Attributes:
        reduction_scheme_mask: Without `MatmulReductionScheme.COMPUTE_TYPE`, K is never split.
        max_waves_count: Has no effect.
        numerical_impl_mask: Its OP_TYPE flags choose between tensor cores and multiply-adds.
        limit: The most algorithms to return.
        epilog: A `MatmulEpilogPreferences`, or a dictionary of its fields.

    Raises:
        ValueError: The epilog's `aux_type` is not a float or complex type.

    Example:
        algorithms = product.plan(preferences=MatmulPlanPreferences(limit=3))
    """

    reduction_scheme_mask: int | None = MatmulReductionScheme.MASK
    max_waves_count: float | None = 0.0
    numerical_impl_mask: int | None = MatmulNumericalImplFlags.ALL
    limit: int | None = 8
    epilog: MatmulEpilogPreferences | Fields | None = None

    def __post_init__(self) -> None:
        _fill_defaults(
            self, "reduction_scheme_mask", "max_waves_count", "numerical_impl_mask", "limit"
        )
        self.epilog = as_options(MatmulEpilogPreferences, "the epilog's preferences", self.epilog)
        format_named("aux_type", self.epilog.aux_type)


@dataclass
class MatmulQuantizationScales:
    """The scales of FP8 operands and of an FP8 result.

    Each is a number or an array of one, which every execution reads again. With `block_scaling`,
    `a` and `b` are tiled MX scales.

    Attributes:
        a: Multiplies the operand `a`.
        b: Multiplies the operand `b`.
        c: Multiplies the operand `c`.
        d: Multiplies the result before it is rounded.

    Example:
        d = matmul(a, b, quantization_scales=MatmulQuantizationScales(a=0.5, b=2, d=1))
    """

    a: Scale | None = None
    b: Scale | None = None
    c: Scale | None = None
    d: Scale | None = None
