"""The classes of options. Each may also be given as a dictionary."""

import dataclasses
import logging
import numbers
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from typing_ext.core.formats import Format

from ..memory.sizes import Amount, parse_amount
from .enums import (
    FORMATS,
    ComputeType,
    CudaDataType,
    MatmulNumericalImplFlags,
    MatmulReductionScheme,
)

Options = TypeVar("Options")
matrix_qualifiers_dtype = np.dtype([("structure", object), ("is_conjugate", np.int32)])


def as_options(kind: type[Options], name: str, given: Any) -> Options:
    """A copy. nvmath-python's own class of that name serves too."""
    if dataclasses.is_dataclass(given) and type(given).__name__ == kind.__name__:
        given = vars(given)
    if given is not None and not isinstance(given, dict):
        raise TypeError(f"{name} must be a {kind.__name__} or a dict, not {type(given).__name__}")
    return kind(**given or {})


def format_named(name: str, data_type: Any) -> Format | None:
    if data_type is not None and data_type not in FORMATS:
        raise ValueError(
            f"{name} must be a float or complex CudaDataType of 8 bits or more, not {data_type!r}"
        )
    return FORMATS.get(data_type)


@dataclass
class MatmulOptions:
    """As nvmath-python's. `scale_type` and `handle` have no effect."""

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
    blocking: Any = "auto"
    allocator: Any = None

    def __post_init__(self) -> None:
        if self.compute_type is not None:
            self.compute_type = ComputeType(self.compute_type)
        if self.scale_type is not None:
            self.scale_type = CudaDataType(self.scale_type)
        format_named("result_type", self.result_type)
        self._amount()
        if self.blocking not in (True, "auto"):
            raise ValueError(f"blocking must be True or 'auto', not {self.blocking!r}")
        if (self.sm_count_target or 0) < 0:
            raise ValueError(f"sm_count_target must not be negative, and is {self.sm_count_target}")
        methods = "memalloc", "memalloc_async", "allocate"
        if self.allocator is not None and not any(hasattr(self.allocator, m) for m in methods):
            raise TypeError(f"allocator must have one of the methods {', '.join(methods)}")

    def _amount(self) -> Amount:
        """A float up to 1 is a share of the card."""
        limit = "80%" if self.memory_limit is None else self.memory_limit
        if isinstance(limit, numbers.Real) and not isinstance(limit, numbers.Integral):
            limit = f"{100 * float(limit):f}%" if float(limit) <= 1 else int(limit)
        return parse_amount("memory_limit", limit)


@dataclass
class MatmulEpilogPreferences:
    """The type of `gelu_aux`, and whether its amax is returned."""

    aux_type: int | None = None
    aux_amax: bool = False


@dataclass
class MatmulPlanPreferences:
    """Only `epilog`, a MatmulEpilogPreferences, has an effect."""

    reduction_scheme_mask: int | None = MatmulReductionScheme.MASK
    max_waves_count: float | None = 0.0
    numerical_impl_mask: int | None = MatmulNumericalImplFlags.ALL
    limit: int | None = 8
    epilog: Any = None

    def __post_init__(self) -> None:
        self.epilog = as_options(MatmulEpilogPreferences, "the epilog's preferences", self.epilog)
        format_named("aux_type", self.epilog.aux_type)


@dataclass
class MatmulQuantizationScales:
    """Numbers, arrays of one, or with `block_scaling` tiled MX scales. `d` scales the result."""

    a: Any = None
    b: Any = None
    c: Any = None
    d: Any = None
