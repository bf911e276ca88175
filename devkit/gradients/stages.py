"""Taking a gradient back through a chain of stages, to its input and to its arrays, in one pass."""

import math
from collections.abc import Sequence

import torch

from typing_ext.language.epilog import Effect

from ..epilogs.apply import apply, plan_stages
from ..epilogs.backward import Collection, Wanted, with_gradients, without_observers
from ..epilogs.chain import Epilog, identity
from ..runtime.calls import run
from .rule import Gradients, Shape, Wants, widened


def effects(chain: Epilog) -> list[Effect]:
    return [step.choose(*operands).effect for step, operands in chain._bound_steps()]


def needs_its_input(chain: Epilog) -> bool:
    return "any" in effects(chain)


def needed_by(chain: Epilog) -> Sequence[object]:
    """Return the operands that a chain's backward pass reads."""
    return without_observers(chain)._parts[1:] if needs_its_input(chain) else ()


def split(chain: Epilog) -> tuple[Epilog, Epilog]:
    """Return the first stages, whose slopes are the same for any input, and the rest."""
    if not chain._steps:
        return chain, chain
    count = [*effects(chain), "any"].index("any")
    steps, end = chain._steps, 1 + sum(step.arity for step in chain._steps[:count])
    return Epilog(steps[:count], *chain._parts[1:end]), Epilog(steps[count:], *chain._parts[end:])


def _beside(operand: torch.Tensor, is_along: bool, axis: int, shape: Shape) -> tuple[int, ...]:
    """Return an operand's shape with an extent for each of the result's axes."""
    own = (
        (*operand.shape, *[1] * (len(shape) - 1 - axis % len(shape))) if is_along else operand.shape
    )
    return *[1] * (len(shape) - len(own)), *own


def _totals(own: tuple[int, ...], shape: Shape) -> tuple[Collection, tuple[int, ...]]:
    """Return how a kernel starts to sum a gradient to that shape, and the shape that is left."""
    if math.prod(own) == 1:
        return "all", (1,) * len(shape)
    if own[-1] < shape[-1]:
        return "rows", (*shape[:-1], 1)
    if len(shape) > 1 and own[-2] < shape[-2]:
        return "columns", (*shape[:-2], 1, shape[-1])
    return "stored", tuple(shape)


class Backward:
    """Collects the backward stages of some chains, the last chain first, and runs them on `g`.

    `targets` has the tensors that some operands' gradients are to be written to.
    """

    def __init__(self, g: torch.Tensor, wants: Wants, targets: Gradients | None = None) -> None:
        self._targets = targets or {}
        self._g, self._wants, self._stages, self._changes = g, wants, identity, False
        self._totals: list[tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]] = []

    def _collect(
        self, operand: torch.Tensor, uses: set[str], axis: int
    ) -> tuple[Collection, list[torch.Tensor]]:
        """Return how an operand's gradient is collected, and the arrays that this takes."""
        if any(use in ("written", "assigned") or " over " in use for use in uses):
            raise RuntimeError("a stage writes a tensor that requires grad; detach it")
        shape, wide = tuple(self._g.shape) or (1,), widened(operand.dtype)
        if uses not in ({"read"}, {"along"}):
            places = torch.arange(operand.numel(), device=self._g.device).view(operand.shape)
            totals = self._g.new_zeros(operand.numel(), dtype=wide)
            self._totals.append((operand, totals, totals.shape))
            return "whole" if operand.numel() == 1 else "elements", [totals, places]
        if id(operand) in self._targets:
            return "stored", [self._targets[id(operand)]]
        own = _beside(operand, uses == {"along"}, axis, shape)
        if own == shape:
            totals = self._g.new_empty(shape, dtype=operand.dtype)
            self._totals.append((operand, totals, own))
            return "stored", [totals]
        collection, left = _totals(own, shape)
        self._totals.append((operand, totals := self._g.new_zeros(left, dtype=wide), own))
        lost = {"rows": -1, "columns": -2}.get(collection)
        held = totals.view(1) if collection == "all" else totals.squeeze(lost) if lost else totals
        return collection, [held]

    def _placed(self, chain: Epilog) -> Epilog:
        """Return the chain with an element on g's device for each stand-in. Nothing reads it."""
        operands = (
            self._g.new_empty((), dtype=x.dtype).expand(x.shape)
            if getattr(x, "is_meta", False)
            else x
            for x in chain._parts[1:]
        )
        return Epilog(chain._steps, *operands)

    def through(self, chain: Epilog, x: torch.Tensor | None = None) -> "Backward":
        """Add a chain that had the input `x`. With none, its slopes must not depend on it."""
        if not chain._steps:
            return self
        chain, wanted, arrays = without_observers(chain), [], []
        slots = [slot for stage in chain._numba_type_.stages for slot in stage.slots]
        for place, operand in enumerate(chain._parts[1:]):
            if self._wants(operand) or id(operand) in self._targets:
                collection, held = self._collect(operand, slots[place].uses, chain._axes[place])
                wanted.append(Wanted(place, collection))
                arrays += held
        changes = bool(set(effects(chain)) - {"shifts"})
        if wanted or changes:
            stage = with_gradients(
                self._placed(chain), self._g if x is None else x, tuple(wanted), *arrays
            )
            self._stages, self._changes = self._stages | stage, self._changes or changes
        return self

    def run(self, into: torch.dtype | torch.Tensor | None) -> tuple[torch.Tensor, Gradients]:
        """Return the input's gradient in that dtype or tensor, and the operands' gradients.

        With None, the former is not needed, and `g` stands for it.
        """
        g = self._g
        if isinstance(into, torch.Tensor):
            g = apply(g, self._stages, into)
        elif into is not None and (self._changes or into != g.dtype):
            g = apply(g, self._stages, dtype=into)
        elif self._totals:
            run(plan_stages, (g, self._stages), ())
        found = {
            id(operand): totals.sum_to_size(own).reshape(operand.shape).to(operand.dtype)
            for operand, totals, own in self._totals
        }
        return g, found
