"""cuBLASLt's sixteen epilogs, as chains of devkit's stages.

They run on the transposed product, as in cuBLASLt, where a bias and a mask's bits lie along the
last axis. Arrays are transposed on their way in and out.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from typing_ext.core.formats import FLOAT32, UINT8, Format

from ..epilogs import stages
from ..epilogs.activations import gelu_tanh, relu
from ..epilogs.apply import apply
from ..epilogs.bias import bias
from ..epilogs.chain import Epilog, identity
from ..memory.sizes import round_up
from ..runtime import arrays
from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation, full_beside, restrided
from .enums import MatmulEpilog


def transposed(array: Array) -> Any:
    return restrided(array.moveaxis(-1, -2))


def _repeated(vectors: Array, batch: list[int]) -> Array:
    """Broadcast over a batch."""
    pairs = zip(vectors.shape[:-1], vectors.strides, strict=False)
    steps = [0] * (len(batch) + 1 - len(vectors.shape)) + [step * (n > 1) for n, step in pairs]
    return replace(
        vectors, shape=(*batch, vectors.shape[-1]), strides=(*steps, vectors.strides[-1])
    )


class Parts:
    """Makes the stages for one execution, and the auxiliary `outputs` that they fill.

    `shape` is the result's, before transposing. Call `finish` after the product.
    """

    def __init__(
        self,
        epilog: MatmulEpilog,
        inputs: dict[str, Any],
        like: Array,
        shape: tuple[int, ...],
        format: Format,
        aux_format: Format,
        wants_aux_amax: bool,
    ) -> None:
        self._epilog, self._inputs, self._like = epilog, inputs, like
        *self._batch, self._rows, self._columns = shape
        self._format, self._aux_format, self._wants_aux_amax = format, aux_format, wants_aux_amax
        self._sums: Any = None
        self.outputs: dict[str, Any] = {}

    def _zeros(self, shape: tuple[int, ...], format: Format) -> Array:
        return full_beside(self._like, Allocation(shape, format), 0)

    def _new_aux(self, name: str, rows: int, used: int, format: Format) -> Any:
        whole = self._zeros((*self._batch, self._columns, rows), format)
        self.outputs[name] = transposed(whole)
        return restrided(replace(whole, shape=(*whole.shape[:-1], used)))

    def _given_aux(self, name: str, used: int) -> Any:
        array = arrays.require(name, self._inputs[name])
        array = array.with_axes_added([-1]) if len(array.shape) == 1 else array
        *batch, rows, columns = array.shape
        if (batch, columns) != (self._batch, self._columns) or rows < used:
            needed = (*self._batch, used, self._columns)
            raise ValueError(f"{name} has shape {array.shape}, and needs {needed}, or more rows")
        return transposed(replace(array, shape=(*batch, used, columns)))

    def amax(self, name: str) -> Epilog:
        self.outputs[name] = self._zeros((1,), FLOAT32).owner
        return stages.amax(self.outputs[name])

    def bias(self) -> Epilog:
        array = arrays.require("bias", self._inputs["bias"])
        if len(array.shape) == 1:
            return bias(array.owner)
        if array.shape[-2:] != (self._rows, 1):
            raise ValueError(f"bias has shape {array.shape}, and needs (..., {self._rows}, 1)")
        return stages.add(transposed(array))

    def relu_mask(self) -> Epilog:
        used = math.ceil(self._rows / 8)
        return stages.relu_mask(self._new_aux("relu_aux", round_up(used, 16), used, UINT8))

    def saved_input(self) -> Epilog:
        saved = self._new_aux("gelu_aux", round_up(self._rows, 8), self._rows, self._aux_format)
        measured = self.amax("gelu_aux_amax") if self._wants_aux_amax else identity
        return measured | stages.save(saved, self._inputs.get("aux_quantization_scale", 1.0))

    def relu_backward(self) -> Epilog:
        return stages.relu_backward(self._given_aux("relu_aux", math.ceil(self._rows / 8)))

    def gelu_backward(self) -> Epilog:
        return stages.gelu_tanh_backward(self._given_aux("gelu_aux", self._rows))  # type: ignore[no-any-return]

    def bias_gradient(self) -> Epilog:
        self._sums = self._zeros(
            (*self._batch, self._rows), max(self._format, FLOAT32, key=lambda f: f.bits).widened
        )
        return stages.column_sums(self._sums.owner)

    def finish(self, sum_over_k: Callable[[str], Any]) -> None:
        """`sum_over_k(name)` gives the sums of that operand's lines."""
        name = self._epilog.name.lower()
        if name in ("bgrada", "bgradb"):
            self._sums = arrays.require(name, sum_over_k(name[-1]))
        if self._sums is not None:
            sums = _repeated(self._sums, self._batch)
            sums = sums.with_axes_added([-1]) if self._batch else sums
            self.outputs[name] = apply(sums, identity, dtype=self._format.dtype)


CHAINS: dict[str, Callable[[Parts], Epilog]] = {
    "DEFAULT": lambda parts: identity,
    "RELU": lambda parts: relu,
    "BIAS": lambda parts: parts.bias(),
    "RELU_BIAS": lambda parts: parts.bias() | relu,
    "RELU_AUX": lambda parts: parts.relu_mask() | relu,
    "RELU_AUX_BIAS": lambda parts: parts.bias() | parts.relu_mask() | relu,
    "DRELU": lambda parts: parts.relu_backward(),
    "DRELU_BGRAD": lambda parts: parts.relu_backward() | parts.bias_gradient(),
    "GELU": lambda parts: gelu_tanh,
    "GELU_BIAS": lambda parts: parts.bias() | gelu_tanh,
    "GELU_AUX": lambda parts: parts.saved_input() | gelu_tanh,
    "GELU_AUX_BIAS": lambda parts: parts.bias() | parts.saved_input() | gelu_tanh,
    "DGELU": lambda parts: parts.gelu_backward(),
    "DGELU_BGRAD": lambda parts: parts.gelu_backward() | parts.bias_gradient(),
    "BGRADA": lambda parts: identity,  # The sums over K are a product of their own.
    "BGRADB": lambda parts: identity,
}


def check_inputs(epilog: MatmulEpilog, inputs: dict[str, Any], aux_format: Format | None) -> None:
    name = epilog.name
    needed = {"bias"} if name.endswith("BIAS") else set()
    if name.startswith(("DRELU", "DGELU")):
        needed.add(f"{name[1:5].lower()}_aux")
    if name.startswith("GELU_AUX") and aux_format and aux_format.bits == 8:
        needed.add("aux_quantization_scale")
    if missing := needed - {key for key, value in inputs.items() if value is not None}:
        raise ValueError(f"the epilog {name} needs {missing.pop()!r} in epilog_inputs")
    if extra := inputs.keys() - needed:
        raise ValueError(f"the epilog {name} takes no {extra.pop()!r} in epilog_inputs")
