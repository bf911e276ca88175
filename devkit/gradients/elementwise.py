"""The rules of `apply`, `swiglu` and `quantize`."""

from collections.abc import Iterable

import torch

from ..epilogs.apply import apply, richer
from ..epilogs.chain import Epilog, optional_epilog, require_epilog
from ..mx.formats import DType
from ..mx.layout import axis_from_the_end
from ..mx.quantize import quantize
from ..mx.target import blocked_along
from ..rows.swiglu import swiglu, times_silu
from .rule import Extras, Gradients, Outline, Rule, Wants, computed, dtype_of, format_of
from .stages import Backward, needed_by, needs_its_input
from .trees import Arguments, changed


class Apply(Rule):
    def parts(self, given: Arguments) -> tuple[torch.Tensor, Epilog]:
        """Return the input, and the stages that it goes through."""
        return given["x"], require_epilog("epilog", given["epilog"])

    def outlines(self, given: Arguments, records: bool) -> list[Outline]:
        x, chain = self.parts(given)
        own = format_of(x.dtype)
        return [
            Outline(x.shape, given["dtype"] or dtype_of(richer(own, computed(chain, own, x.ndim))))
        ]

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        apply(**changed(given, out=out))

    def needed(self, given: Arguments, result: torch.Tensor, wants: Wants) -> Iterable[object]:
        x, chain = self.parts(given)
        return [x] * needs_its_input(chain) + [*needed_by(chain)]

    def backward(
        self, given: Arguments, result: torch.Tensor, extras: Extras, g: torch.Tensor, wants: Wants
    ) -> Gradients:
        x, chain = self.parts(given)
        back = Backward(g, wants).through(chain, x if needs_its_input(chain) else None)
        dx, found = back.run(x.dtype if wants(x) else None)
        return found | {id(x): dx}


class Swiglu(Apply):
    def parts(self, given: Arguments) -> tuple[torch.Tensor, Epilog]:
        return given["gate"], times_silu(given["up"]) | optional_epilog(given["epilog"])

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        swiglu(**changed(given, out=out))


class Quantize(Rule):
    def outlines(self, given: Arguments, records: bool) -> list[Outline]:
        shape, (block, axis) = given["x"].shape, blocked_along(given["block"], given["axis"])
        dtype = DType(given["format"], layout=given["layout"], block=block)
        return [Outline(shape, dtype, axis_from_the_end("x", shape, axis))]

    def forward(self, given: Arguments, out: object, extras: Extras) -> None:
        quantize(**changed(given, out=out))
