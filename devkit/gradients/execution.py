"""Running a rule on a flattened call: making its outputs, and its forward and backward passes.

A call's outputs are the result's tensors, the rule's extras, and a copy of each of its counters.
Those are integer tensors of one element, which dropout may read and the caller may then advance.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..epilogs.backward import is_output
from ..epilogs.chain import Epilog
from ..memory.sizes import ceil_div
from ..mx.array import MXArray
from ..mx.formats import DType
from ..mx.layout import TILE_ROWS
from ..runtime.arrays.tensors import is_plain
from ..runtime.arrays.trees import Composite
from ..runtime.recording import DEFAULTS
from .elementwise import Apply, Quantize, Swiglu
from .products import Matmul
from .replay import Inputs, replayed
from .rows import CrossEntropy, Rows
from .rule import Outline, Rule, computed, dtype_of, format_of
from .trees import Arguments, Tree, rebuilt

RULES: dict[str, Rule] = {
    "apply": Apply(),
    "swiglu": Swiglu(),
    "quantize": Quantize(),
    "matmul": Matmul(),
    "cross_entropy": CrossEntropy(),
    **{kind: Rows(kind) for kind in ("rms_norm", "layer_norm", "softmax")},  # type: ignore[arg-type]
}
Tensors = Sequence[torch.Tensor]
Fact = TypeVar("Fact")
_FACTS: dict[Hashable, Any] = {}
_MOST_FACTS = 4096


def ids_in(value: object) -> set[int]:
    """Return the `id` of each tensor in a value."""
    if isinstance(value, (Composite, list, tuple)):
        return set().union(
            *map(ids_in, value._parts[1:] if isinstance(value, Composite) else value)
        )
    return {id(value)} if isinstance(value, torch.Tensor) else set()


def _is_counter(tensor: torch.Tensor) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return is_whole and all(type(n) is int and n == 1 for n in tensor.shape)


def _blocks_for(like: torch.Tensor, outline: Outline) -> list[torch.Tensor]:
    """Return a quantised result's tensors, with the blocked axis last. Extents may be symbolic."""
    assert isinstance(outline.dtype, DType)
    scheme, shape = outline.dtype._scheme, list(outline.shape)
    length = shape.pop(outline.axis)
    scales = [
        *shape[:-1],
        *(ceil_div(n, scheme.rows) for n in shape[-1:]),
        ceil_div(length, scheme.length),
    ]
    make = like.new_empty
    if outline.dtype.layout == "tiled":
        *batch, rows, blocks = 1, *scales
        count = math.prod(batch) * ceil_div(rows, TILE_ROWS) * ceil_div(blocks, 4)
        scales, make = [count * TILE_ROWS * 4], like.new_zeros
    data = like.new_empty(
        (*shape, ceil_div(length, scheme.element.packing)), dtype=dtype_of(scheme.element.stored)
    )
    outer = [like.new_empty(1, dtype=torch.float32)] * scheme.has_tensor_scale
    return [data, make(scales, dtype=dtype_of(scheme.scale)), *outer]


def as_quantized(parts: Tensors, dtype: DType, axis: int, length: int) -> MXArray:
    """Return the `MXArray` on those tensors. torch.compile traces this."""
    data, scales = parts[0].movedim(-1, axis), parts[1]
    scales = scales.movedim(-1, axis) if dtype.layout == "rows" else scales
    outer = parts[2] if dtype.format == "nvfp4" else None
    return MXArray._of_checked(
        data, scales, dtype.format, dtype.layout, axis, length, dtype.block, outer
    )


@dataclass(frozen=True)
class Call:
    """A call of an operation, less its tensors."""

    name: str
    tree: Tree
    records: bool
    integers: Sequence[int]
    floats: Sequence[float]
    others: Sequence[object] = ()

    def arguments(self, tensors: Tensors) -> Arguments:
        """Return the arguments. A symbolic integer is an operand, so any value will do for it."""
        integers = [n if isinstance(n, int) else 0 for n in self.integers]
        floats = [x if isinstance(x, float) else 0.5 for x in self.floats]
        return DEFAULTS[self.name] | rebuilt(
            self.tree, tensors=tensors, integers=integers, floats=floats, others=self.others
        )

    def _known(self, tensors: Tensors, what: str, find: Callable[[], Fact]) -> Fact:
        """Return what follows from the tensors' shapes and types, which eager calls find once."""
        if self.others or not is_plain(tensors[0]):
            return find()
        outlines = tuple([(x.shape, x.dtype, x.requires_grad) for x in tensors])
        key = what, self.name, self.tree, self.records, outlines, *self.integers, *self.floats
        if key not in _FACTS:
            if len(_FACTS) >= _MOST_FACTS:
                _FACTS.clear()
            return _FACTS.setdefault(key, find())
        return _FACTS[key]

    def replayed(self, run: Callable[[Inputs], Fact], inputs: Inputs, *facts: Hashable) -> Fact:
        """Run a pass of this call, or replay it. `facts` are all else that it depends on."""
        if self.others:
            return run(inputs)
        numbers = *self.integers, *map(float.hex, self.floats)  # As floats, -0.0 equals 0.0.
        return replayed(run, inputs, self.name, self.tree, self.records, numbers, *facts)

    def outputs(self, tensors: Tensors, computes: bool = True) -> list[torch.Tensor]:
        """Make the outputs, and write them if the call `computes`. With `out`, there are none."""
        given, rule, like = self.arguments(tensors), RULES[self.name], tensors[0]
        made, out, extras = [], given.get("out"), []
        if out is None:
            result, *others = self._known(
                tensors, "outlines", lambda: rule.outlines(given, self.records)
            )
            extras = [like.new_empty(other.shape, dtype=other.dtype) for other in others]
            if isinstance(result.dtype, DType):
                made = _blocks_for(like, result)
                out = as_quantized(made, result.dtype, result.axis, result.shape[result.axis])
            else:
                made = [out := like.new_empty(result.shape, dtype=result.dtype)]
        if computes:
            rule.forward(given, out, extras)
        return made + extras + [x.clone() for x in tensors if self.records and _is_counter(x)]

    def saved(self, tensors: Tensors, outputs: Tensors) -> list[torch.Tensor | None]:
        """Return the inputs, the result and the extras, with None for those that are not needed."""

        def find() -> tuple[list[bool], list[bool]]:
            leaves = [x.detach() for x in tensors]
            keys = {id(leaf) for leaf, x in zip(leaves, tensors, strict=True) if x.requires_grad}
            given, rule = self.arguments(leaves), RULES[self.name]
            needed = ids_in(list(rule.needed(given, outputs[0], lambda x: id(x) in keys)))
            return [id(x) in needed for x in (*leaves, outputs[0])], list(map(_is_counter, tensors))

        is_needed, is_counter = self._known(tensors, "saved", find)
        saved = [
            x if needed else None
            for x, needed in zip((*tensors, outputs[0]), is_needed, strict=True)
        ]
        extras = list(outputs[1:])
        for place in reversed(range(len(tensors))):
            if is_counter[place]:
                saved[place] = extras.pop()
        return saved + extras

    def gradients(
        self, saved: Tensors, g: torch.Tensor, wanted: Sequence[bool]
    ) -> list[torch.Tensor]:
        """Return the gradients of the `wanted` inputs. `saved` has stand-ins in place of None."""
        leaves, (result, *extras) = [x.detach() for x in saved[: len(wanted)]], saved[len(wanted) :]
        keys = [id(x) for x, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]
        given = self.arguments(leaves)
        found = RULES[self.name].backward(given, result, extras, g, lambda x: id(x) in keys)
        if lost := set(keys) - found.keys():
            name = next(name for name, value in given.items() if ids_in(value) & lost)
            raise RuntimeError(f"{self.name}() has no gradient for {name}; detach its tensors")
        return [found[key] for key in keys]

    def written(self, tensors: Tensors) -> list[bool]:
        """Return which tensors the call writes: `out`, `residual_out`, and the side outputs."""
        given = self.arguments(tensors)
        found = ids_in([given.get("out"), given.get("residual_out")])
        main = given.get("x", given.get("a", given.get("gate")))
        rank = max(getattr(x, "ndim", 2) for x in (main, given.get("b", main)))
        rank = 2 if given.get("groups") is not None else max(rank, 2 * ("b" in given))
        for chain in (x for x in given.values() if isinstance(x, Epilog) and x._steps):
            dtype = main.dtype if isinstance(main, torch.Tensor) else torch.float32
            computed(chain, format_of(dtype).widened, rank)
            slots = (slot for stage in chain._numba_type_.stages for slot in stage.slots)
            found |= {
                id(x) for slot, x in zip(slots, chain._parts[1:], strict=True) if is_output(slot)
            }
        return [id(x) in found for x in tensors]


@functools.lru_cache(maxsize=1024)
def stand_in(shape: torch.Size, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor with no memory, for one whose values the backward pass does not read."""
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def refuse_second_derivatives(name: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"devkit's {name}() has no second derivative, so create_graph cannot be set"
        )
