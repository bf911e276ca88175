"""What torch needs to know of an operation."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import torch

from typing_ext.core.formats import Format, format_of_dtype

from ..cache.compiled import result_format
from ..epilogs.chain import Epilog
from ..mx.formats import DType
from ..runtime.arrays.tensors import to_numpy_dtype, to_torch_dtype
from .trees import Arguments

Shape: TypeAlias = Sequence[int]
Extras: TypeAlias = Sequence[torch.Tensor]  # Only the backward pass reads these outputs.
Gradients: TypeAlias = dict[int, torch.Tensor]  # These are by the `id` of the argument's tensor.
Wants: TypeAlias = Callable[[object], bool]
IN_AN_OPERATOR = ContextVar("in_an_operator", default=False)


class Outline(NamedTuple):
    """An array that a call makes. If it is quantised, its blocks run along `axis`."""

    shape: Shape
    dtype: torch.dtype | DType
    axis: int = -1


class Rule:
    """An operation in steps that see only its arguments, which may hold fake tensors.

    Besides its result, a call that `records` makes *extras* for its backward pass.
    """

    def outlines(self, given: Arguments, records: bool) -> list[Outline]:
        """Return the outline of the result, and then those of the extras."""
        raise NotImplementedError

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        """Write the result and the extras."""
        raise NotImplementedError

    def needed(self, given: Arguments, result: torch.Tensor, wants: Wants) -> Iterable[object]:
        """Return what `backward` reads besides the extras. Other tensors come as stand-ins."""
        raise NotImplementedError

    def backward(
        self, given: Arguments, result: torch.Tensor, extras: Extras, g: torch.Tensor, wants: Wants
    ) -> Gradients:
        """Return the gradient of each tensor that it `wants`, from the result's gradient `g`."""
        raise NotImplementedError


def is_last_backward() -> bool:
    """Return whether the running backward pass frees its graph, so that it may overwrite extras.

    A compiled graph hands an operator its extras as inputs, which must stay as they are.
    """
    return not (IN_AN_OPERATOR.get() or torch._C._autograd._get_current_graph_task_keep_graph())


@functools.cache
def format_of(dtype: torch.dtype) -> Format:
    return format_of_dtype(to_numpy_dtype(dtype))


@functools.cache
def dtype_of(format: Format) -> torch.dtype:
    return to_torch_dtype(format.dtype)


def widened(dtype: torch.dtype) -> torch.dtype:
    return dtype_of(format_of(dtype).widened)


def computed(epilog: Epilog, given: Format, rank: int) -> Format:
    """Compile the stages, which also finds how they use their arrays, and return their format."""
    return result_format(epilog._numba_type_, given, max(2, 128 // given.bits), max(rank, 1))
