"""The two torch operators by which every call enters a compiled graph.

A call's `text` is its name, its tree, whether it records, and which tensors it writes. The operator
writes copies of those, and returns them after its outputs.
"""

import ast
import contextlib
import contextvars
import functools
import gc
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..cache import compiled
from .execution import Call, refuse_second_derivatives
from .rule import IN_AN_OPERATOR

Inputs = tuple[str, list[Tensor], list[int], list[float]]  # These are the arguments of `forward`.
_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)


@contextlib.contextmanager
def _leaving_no_cycles() -> Iterator[None]:
    """Collect garbage after a compile, since Numba leaves cycles that hold our frames and tensors.

    torch's CUDA graphs refuse a tensor that outlives its last use.
    """
    before = compiled.lookups
    yield
    if compiled.lookups != before:
        gc.collect()


def _outputs(
    text: str, tensors: list[Tensor], integers: list[int], floats: list[float], computes: bool
) -> list[Tensor]:
    name, tree, records, written = _parsed(text)
    own = [x.clone() if is_written else x for x, is_written in zip(tensors, written, strict=True)]
    call = Call(name, tree, records, integers, floats)
    outputs = call.replayed(call.outputs, own, "outputs") if computes else call.outputs(own, False)
    return outputs + [x for x, is_written in zip(own, written, strict=True) if is_written]


@torch.library.custom_op("devkit::forward", mutates_args=())
def forward(
    text: str, tensors: list[Tensor], integers: list[int], floats: list[float]
) -> list[Tensor]:
    with _leaving_no_cycles():
        return _outputs(text, tensors, integers, floats, True)


forward.register_fake(functools.partial(_outputs, computes=False))


def _inputs(saved: list[Tensor], is_kept: list[bool], extents: list[int]) -> list[Tensor]:
    """Return the saved tensors. One that was not kept came empty, with its shape in `extents`."""
    remaining = iter(extents)
    return [
        x if kept else x.new_empty(()).expand([next(remaining) for _ in x.shape])
        for x, kept in zip(saved, is_kept, strict=True)
    ]


def _like(tensors: Sequence[Tensor], wanted: list[bool]) -> list[Tensor]:
    return [torch.empty_like(x) for x, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]


@torch.library.custom_op("devkit::backward", mutates_args=())
def backward(
    text: str,
    saved: list[Tensor],
    integers: list[int],
    floats: list[float],
    g: Tensor,
    wanted: list[bool],
    is_kept: list[bool],
    extents: list[int],
) -> list[Tensor]:
    tensors, (name, tree, *_) = _inputs(saved, is_kept, extents), _parsed(text)
    (context := contextvars.copy_context()).run(IN_AN_OPERATOR.set, True)
    call = Call(name, tree, True, integers, floats)

    def gradients(inputs: Sequence[Tensor]) -> list[Tensor]:
        return call.gradients(inputs[1:], inputs[0], wanted)

    with _leaving_no_cycles():
        found = context.run(call.replayed, gradients, [g, *tensors], "gradients", *wanted)
    # A graph expects the strides of the fake tensors, and results that share no memory.
    seen, made = {g.untyped_storage().data_ptr()}, []
    for gradient, like in zip(found, _like([x.to("meta") for x in tensors], wanted), strict=True):
        address = gradient.untyped_storage().data_ptr()
        if gradient.stride() != like.stride() or gradient.storage_offset() or address in seen:
            gradient = torch.empty_like(like, device=g.device).copy_(gradient)
        seen.add(address)
        made.append(gradient)
    return made


@backward.register_fake
def _(
    text: str,
    saved: list[Tensor],
    integers: list[int],
    floats: list[float],
    g: Tensor,
    wanted: list[bool],
    is_kept: list[bool],
    extents: list[int],
) -> list[Tensor]:
    return _like(_inputs(saved, is_kept, extents), wanted)


def _set_up(ctx: FunctionCtx, inputs: Inputs, output: list[Tensor]) -> None:
    (text, tensors, integers, floats), (name, tree, _, written) = inputs, _parsed(inputs[0])
    outputs = output[: len(output) - sum(written)]
    saved = Call(name, tree, True, integers, floats).saved(tensors, outputs)
    pairs = list(zip(saved, [*tensors, *outputs], strict=False))
    ctx.save_for_backward(
        *(x.new_empty([0] * x.ndim) if kept is None else kept for kept, x in pairs)
    )
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.call, ctx.wanted = (text, integers, floats), [x.requires_grad for x in tensors]
    ctx.outlines = (
        [x is not None for x in saved],
        [n for kept, x in pairs if kept is None for n in x.shape],
    )


def _differentiate(ctx: FunctionCtx, gradients: list[Tensor]) -> tuple[object, ...]:
    text, integers, floats = ctx.call
    refuse_second_derivatives(_parsed(text)[0])
    found = iter(
        backward(
            text, list(ctx.saved_tensors), integers, floats, gradients[0], ctx.wanted, *ctx.outlines
        )
    )
    inputs = [next(found) if is_wanted else None for is_wanted in ctx.wanted]
    return None, inputs, None if integers else [], None if floats else []


forward.register_autograd(_differentiate, setup_context=_set_up)
