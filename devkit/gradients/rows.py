"""The rules of the norms, of softmax and of cross-entropy."""

import math
from collections.abc import Iterable

import torch

from ..epilogs.apply import apply
from ..epilogs.chain import identity, optional_epilog
from ..rows.backward import plan_backward
from ..rows.backward_sharing import Kind
from ..rows.cross_entropy import logits_gradient, losses_of
from ..rows.operations import plan_rows
from ..rows.recipes import LAYER_NORM, RMS_NORM, SOFTMAX
from ..runtime.calls import run
from .rule import Extras, Gradients, Outline, Rule, Wants, format_of, widened
from .stages import Backward, effects, needed_by, needs_its_input
from .trees import Arguments

_RECIPES = {"rms_norm": RMS_NORM, "layer_norm": LAYER_NORM, "softmax": SOFTMAX}


def _as_matrix(x: torch.Tensor) -> torch.Tensor:
    matrix = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


class Rows(Rule):
    """A norm's extras are each row's factor and mean, and x + residual if there is a residual.

    What went into the epilog is computed again, if its stages need it.
    """

    def __init__(self, kind: Kind) -> None:
        self._kind, self._is_norm = kind, kind != "softmax"

    def outlines(self, given: Arguments, records: bool) -> list[Outline]:
        x, residual = given["x"], given.get("residual")
        made = [Outline(x.shape, given["dtype"] or x.dtype)]
        if records and self._is_norm:
            count = 2 if self._kind == "layer_norm" else 1
            made.append(Outline((*x.shape[:-1], count), widened(x.dtype)))
            if isinstance(residual, torch.Tensor):
                made.append(Outline(x.shape, torch.promote_types(x.dtype, residual.dtype)))
        return made

    def _run(self, given: Arguments, out: object, extras: Extras) -> torch.Tensor:
        statistics, sums = [*extras, None, None][:2]
        arrays = (given.get(name) for name in ("x", "residual", "weight", "bias"))
        sums = given.get("residual_out") if sums is None else sums
        arguments = *arrays, optional_epilog(given["epilog"]), sums, out, statistics
        return run(
            plan_rows, arguments, (_RECIPES[self._kind], given.get("eps", 0.0), given["dtype"])
        )

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        self._run(given, out, extras)

    def _serves(self, given: Arguments, result: torch.Tensor) -> bool:
        """Return whether softmax's result is its probabilities, with all of x's precision."""
        is_plain = set(effects(optional_epilog(given["epilog"]))) <= {"observes"}
        return (
            not self._is_norm
            and is_plain
            and result.dtype in (given["x"].dtype, widened(given["x"].dtype))
        )

    def needed(self, given: Arguments, result: torch.Tensor, wants: Wants) -> Iterable[object]:
        if self._serves(given, result):
            return [result]
        chain = optional_epilog(given["epilog"])
        names = (
            ["weight"] + ["x"] * (given.get("residual") is None) + ["bias"] * needs_its_input(chain)
        )
        return [*map(given.get, names), *needed_by(chain)]

    def backward(
        self, given: Arguments, result: torch.Tensor, extras: Extras, g: torch.Tensor, wants: Wants
    ) -> Gradients:
        tensors: list[torch.Tensor] = [*map(given.get, ("x", "residual", "weight", "bias"))]
        x, residual, weight, bias = tensors
        chain, h, y = (
            optional_epilog(given["epilog"]),
            given["x"] if residual is None else extras[1],
            None,
        )
        if self._serves(given, result):
            y = result
        elif needs_its_input(chain) or not self._is_norm:
            plain = {"x": h, "residual": None, "epilog": identity, "dtype": None}
            y = self._run(given | plain, None, ())
        g, found = Backward(g, wants).through(chain, y).run(g.dtype)
        rows, statistics = (h, _as_matrix(extras[0])) if self._is_norm else (y, None)
        arguments = _as_matrix(rows), _as_matrix(g), weight, statistics
        summed = tuple([format_of(own.dtype) if wants(own) else None for own in (weight, bias)])
        dh, *sums = run(plan_backward, arguments, (self._kind, format_of(h.dtype), summed))
        for own in filter(wants, (x, residual)):
            found[id(own)] = (dh if h.ndim == 2 else dh.view(h.shape)).to(own.dtype)
        return found | dict(zip(map(id, filter(wants, (weight, bias))), sums, strict=True))


class CrossEntropy(Rule):
    def outlines(self, given: Arguments, records: bool) -> list[Outline]:
        rows, dtype = given["x"].shape[:-1], widened(given["x"].dtype)
        return [Outline(rows, dtype)] + [Outline((*rows, 2), dtype)] * records

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        losses_of(given["x"], given["labels"], out, *extras)

    def needed(self, given: Arguments, result: torch.Tensor, wants: Wants) -> Iterable[object]:
        return given["x"], given["labels"]

    def backward(
        self, given: Arguments, result: torch.Tensor, extras: Extras, g: torch.Tensor, wants: Wants
    ) -> Gradients:
        x, labels = given["x"], torch.as_tensor(given["labels"])
        return {id(x): apply(x, logits_gradient(labels[..., None], extras[0], g[..., None]))}
