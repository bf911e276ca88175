"""Where a call that torch must know of comes in. torch.compile traces `call`."""

import functools

import torch
from torch.autograd.function import FunctionCtx

from ..mx.formats import DType
from ..runtime.arrays.tensors import untraced
from ..runtime.recording import DEFAULTS, OPERATIONS
from . import operators
from .autocast import following_autocast
from .execution import Call, Tensors, as_quantized, refuse_second_derivatives, stand_in
from .replay import Inputs
from .rule import is_last_backward
from .trees import Arguments, Leaves, Tree

Outlines = tuple[tuple[torch.dtype, int], ...]  # These are each tensor's dtype and rank.
# These are each tensor's shape, dtype and strides.
Layouts = tuple[tuple[torch.Size, torch.dtype, tuple[int, ...]], ...]


def _forward(call: Call, tensors: Tensors) -> tuple[torch.Tensor, Inputs, Layouts]:
    """Return the result, the tensors to save, and the layouts of the inputs and the result."""
    outputs = call.outputs(tensors)
    layouts = tuple([(x.shape, x.dtype, x.stride()) for x in (*tensors, outputs[0])])
    return outputs[0], call.saved(tensors, outputs), layouts


def _backward(
    call: Call, layouts: Layouts, wanted: tuple[bool, ...], inputs: Inputs
) -> tuple[torch.Tensor | None, ...]:
    """Return each input's gradient or None, from the result's gradient and the saved tensors."""
    g, *kept = inputs
    saved = [stand_in(*layouts[place]) if x is None else x for place, x in enumerate(kept)]
    found = iter(call.gradients(saved, g, wanted))
    return tuple([next(found) if is_wanted else None for is_wanted in wanted])


class _Recorded(torch.autograd.Function):
    """An eager call, which spares itself the cost of an operator."""

    @staticmethod
    def forward(ctx: FunctionCtx, call: Call, *tensors: torch.Tensor) -> torch.Tensor:
        result, saved, layouts = call.replayed(
            functools.partial(_forward, call), tensors, "forward"
        )
        ctx.save_for_backward(*saved)
        ctx.call, ctx.layouts = call, layouts
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, g: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call, layouts, wanted = ctx.call, ctx.layouts, ctx.needs_input_grad[1:]
        refuse_second_derivatives(call.name)
        run = functools.partial(_backward, call, layouts, wanted)
        with torch._C._DisableAutocast():
            inputs = g, *ctx.saved_tensors
            return None, *call.replayed(run, inputs, layouts, wanted, is_last_backward())


@torch.compiler.assume_constant_result
def _written(
    name: str, tree: Tree, outlines: Outlines, integers: int, floats: int
) -> tuple[bool, ...]:
    """Return which tensors a call writes, which tiny ones of the same types and ranks show."""
    tensors = [torch.empty([1] * rank, dtype=dtype, device="cpu") for dtype, rank in outlines]
    return tuple(Call(name, tree, False, [0] * integers, [0.5] * floats).written(tensors))


@torch.compiler.assume_constant_result
def _text(name: str, tree: Tree, records: bool, written: tuple[bool, ...]) -> str:
    return repr((name, tree, records, written))


def _check_recording(name: str, given: Arguments) -> None:
    advice = "call it under torch.no_grad(), or detach the tensors"
    for key in ("out", "residual_out"):
        if given.get(key) is not None:
            raise ValueError(
                f"{name}() takes no {key}= where a tensor requires grad; leave it out, or {advice}"
            )
    if name == "quantize" or isinstance(given.get("dtype"), DType):
        raise ValueError(f"a tensor requires grad, and a quantised result records none; {advice}")


def _as_result(name: str, given: Arguments, outputs: list[torch.Tensor]) -> object:
    """Return the call's value, from its outputs."""
    if given.get("out") is not None:
        return given["out"]
    if name == "quantize":
        block, axis = given["block"], given["axis"]
        if block is not None and block[1] == 1:
            block, axis = (1, block[0]), -2 if axis == -1 else axis
        x, dtype = given["x"], DType(given["format"], "rceil", given["layout"], block)
        return as_quantized(outputs, dtype, axis % x.ndim - x.ndim, x.shape[axis])
    if not isinstance(given.get("dtype"), DType):
        return outputs[0]
    length = given[{"matmul": "b", "swiglu": "gate"}.get(name, "x")]
    length = (length if hasattr(length, "shape") else length.data).shape[-1]
    is_halved = name == "matmul" and given["gate"] is not None
    return as_quantized(outputs, given["dtype"], -1, length // 2 if is_halved else length)


def call(name: str, given: Arguments) -> object:
    """Make a call that needs gradients, that autocast may settle, or that is being compiled."""
    first = Leaves()
    tree = first.tree_of(given)
    records = torch.is_grad_enabled() and any([x.requires_grad for x in first.tensors])  # noqa: C419
    if records:
        _check_recording(name, given)
    leaves, cast = first, following_autocast(name, given, records)
    if cast is not given:
        leaves = Leaves()
        tree = leaves.tree_of(cast)
    tensors = leaves.tensors
    if not torch.compiler.is_dynamo_compiling():
        return _eagerly(
            Call(name, tree, records, leaves.integers, leaves.floats, leaves.others), tensors, cast
        )
    if leaves.others or not tensors:
        return untraced(OPERATIONS[name], **given)
    outlines = tuple([(x.dtype, x.ndim) for x in tensors])
    written = _written(name, tree, outlines, len(leaves.integers), len(leaves.floats))
    outputs = operators.forward(
        _text(name, tree, records, written), tensors, leaves.integers, leaves.floats
    )
    changed = [x for place, x in enumerate(tensors) if written[place]]
    for place, x in enumerate(changed):
        x.copy_(outputs[len(outputs) - len(changed) + place])
    return _as_result(name, {**DEFAULTS[name], **cast}, outputs)


def _eagerly(call: Call, tensors: list[torch.Tensor], given: Arguments) -> object:
    if call.records:
        return _Recorded.apply(call, *tensors)
    return OPERATIONS[call.name](**given)
