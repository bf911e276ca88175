"""cuBLASLt's sixteen epilogs, as chains of devkit's stages.

They run on the transposed product, where a bias and a mask's bits lie along the last axis.
Arrays are transposed on their way in and out.
"""

from collections.abc import Callable
from dataclasses import replace

from typing_ext.core.formats import FLOAT32, UINT8, Format

from ..epilogs import stages
from ..epilogs.activations import gelu_tanh, relu
from ..epilogs.bias import bias
from ..epilogs.chain import Epilog, identity
from ..epilogs.passes import add_epilog_pass
from ..memory.sizes import round_up
from ..runtime.arrays import Array
from ..runtime.arrays.results import Allocation
from ..runtime.operations.plan import LaunchPlan
from .layouts import add_result, repeated, transposed
from .problem import Problem


class Parts:
    """Makes the stages of one plan, and adds to it the auxiliary outputs that they fill.

    `outputs` has the number of each one among the plan's results. Call `finish` after the product.
    """

    def __init__(self, plan: LaunchPlan, problem: Problem) -> None:
        self._plan, self._problem, self._inputs = plan, problem, problem.operands
        self._batch, (self._rows, self._columns) = problem.shape[:-2], problem.shape[-2:]
        self._to_round: tuple[Array, Array] | None = None
        self.outputs: dict[str, int] = {}

    def _new_aux(self, name: str, unit: int, format: Format) -> Array:
        used = self._problem.aux_rows(name)
        matrix = round_up(used, unit), self._columns
        whole = add_result(self._plan, self._problem, matrix, format)
        self.outputs[name] = whole.owner.number
        if format is UINT8 or used % unit:
            self._plan.zero(whole)
        return transposed(replace(whole, shape=(*self._batch, used, self._columns)))

    def _given_aux(self, name: str) -> Array:
        array = getattr(self._inputs, name)
        array = array.with_axes_added([-1]) if len(array.shape) == 1 else array
        shape = *array.shape[:-2], self._problem.aux_rows(name), self._columns
        return transposed(repeated(replace(array, shape=shape), self._batch))

    def gradient(self, length: int) -> Array:
        """Add the bias's gradient to the outputs, and return it as one row for each matrix."""
        dropped, format = () if self._batch else (-1,), self._problem.side_format
        column = add_result(self._plan, self._problem, (length, 1), format, dropped=dropped)
        self.outputs[self._problem.recipe.epilog.name.lower()] = column.owner.number
        return transposed(column)

    def amax(self, name: str) -> Epilog:
        array = self._plan.result(Allocation((1,), FLOAT32))
        self.outputs[name] = array.owner.number
        self._plan.zero(array)
        return stages.amax(array)

    def bias(self) -> Epilog:
        array = self._inputs.bias
        return bias(array) if len(array.shape) == 1 else stages.add(transposed(array))

    def relu_mask(self) -> Epilog:
        return stages.relu_mask(self._new_aux("relu_aux", 16, UINT8))

    def saved_input(self) -> Epilog:
        recipe, scale = self._problem.recipe, self._inputs.aux_quantization_scale
        saved = self._new_aux("gelu_aux", 8, recipe.aux_format or self._problem.side_format)
        measured = self.amax("gelu_aux_amax") if recipe.has_aux_amax else identity
        return measured | stages.save(saved, 1.0 if scale is None else scale)

    def relu_backward(self) -> Epilog:
        return stages.relu_backward(self._given_aux("relu_aux"))

    def gelu_backward(self) -> Epilog:
        return stages.gelu_tanh_backward(self._given_aux("gelu_aux"))

    def bias_gradient(self) -> Epilog:
        sums, format = self.gradient(self._rows), self._problem.side_format
        if format.widened is not format:  # Atomic additions in 16 bits would lose too much.
            self._to_round = self._plan.workspace(sums.shape, format.widened), sums
            sums = self._to_round[0]
        self._plan.zero(sums)
        shape, strides = (*self._batch, self._rows), (*sums.strides[:-2], sums.strides[-1])
        return stages.column_sums(replace(sums, shape=shape, strides=strides))

    def finish(self) -> None:
        if self._to_round:
            add_epilog_pass(self._plan, self._to_round[0], identity, self._to_round[1])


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
