"""A call's arguments as constants, tensors and numbers, which is all that torch's graphs hold.

torch.compile traces `Leaves`, so that keeps to plain Python.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ..epilogs.backward import backward
from ..epilogs.bias import bias
from ..epilogs.chain import STEPS, Deferred, Epilog, UnboundStage, joined
from ..epilogs.dropout import dropout
from ..epilogs.stages import scale
from ..gemm.gating import gate_of
from ..mx.array import MXArray
from ..mx.formats import DType
from ..mx.per_tensor import FP8Array
from ..runtime.arrays import DTypeLike, numpy_dtype
from ..runtime.arrays.tensors import to_torch_dtype

Arguments: TypeAlias = dict[str, Any]  # These are a public function's arguments, by name.
Tree: TypeAlias = tuple[Any, ...]  # A node is its kind, and then its children or its constants.
_MAKERS: dict[str, Callable[..., object]] = {
    "Epilog": lambda keys, *operands: Epilog(tuple(STEPS[key] for key in keys), *operands),
    "MXArray": MXArray._of_checked,
    "FP8Array": lambda data, factor, format: FP8Array(data, factor, None, format),
    "DType": DType,
    "dtype": lambda name: getattr(torch, name),
    "complex": complex,
    **{function.__name__: function for function in (backward, bias, dropout, joined, scale)},
}


def changed(given: Arguments, **others: object) -> Arguments:
    return given | others


@torch.compiler.assume_constant_result
def _gate_key(function: Callable[..., object]) -> str:
    return gate_of(function)._steps[0].key  # type: ignore[arg-type]


@torch.compiler.assume_constant_result
def _dtype_name(dtype: DTypeLike) -> str:
    return str(to_torch_dtype(np.dtype(numpy_dtype(dtype)))).removeprefix("torch.")


def _fixed(value: Any) -> object:
    """Return an integer, or a pair of them, as constants even where shapes are dynamic."""
    if isinstance(value, (tuple, list)):
        return tuple([operator.index(n) for n in value])
    return None if value is None else operator.index(value)


class Leaves:
    """Collects the tensors and numbers of a call. `others` are what no graph could hold."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.others: list[object] = []

    def _node(self, kind: str, *children: object) -> Tree:
        return kind, *[self._flatten(child) for child in children]

    def _flatten(self, value: Any) -> Tree:
        if value is None or isinstance(value, (bool, str)):
            return "constant", value
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return ("tensors",)
        if type(value) is int or isinstance(value, torch.SymInt):
            self.integers.append(value)
            return ("integers",)
        if type(value) is float or isinstance(value, torch.SymFloat):
            self.floats.append(value)
            return ("floats",)
        if isinstance(value, Deferred):
            return self._node(value._function.__name__, *value._args)
        if isinstance(value, Epilog):
            keys = "constant", tuple([step.key for step in value._parts[0]])
            return "Epilog", keys, *[self._flatten(operand) for operand in value._parts[1:]]
        if isinstance(value, UnboundStage):
            return self._flatten(value())
        if isinstance(value, MXArray):
            fields = [("constant", x) for x in (value.format, value.layout, _fixed(value.axis))]
            arrays = self._flatten(value.data), self._flatten(value.scales)
            rest = self._flatten(value.length), ("constant", _fixed(value.block))
            return "MXArray", *arrays, *fields, *rest, self._flatten(value.tensor_scale)
        if isinstance(value, FP8Array):
            return self._node("FP8Array", value.data, value.scale, value.format)
        if type(value) is complex:
            return self._node("complex", value.real, value.imag)
        self.others.append(value)
        return ("others",)

    def tree_of(self, arguments: Arguments) -> Tree:
        """Collect the arguments' leaves, and return the rest."""
        return tuple([(name, self._argument(name, value)) for name, value in arguments.items()])

    def _argument(self, name: str, value: Any) -> Tree:
        if isinstance(value, DType):
            fields = value.format, value.rounding, value.layout, _fixed(value.block)
            return "DType", *[("constant", field) for field in fields]
        if name == "dtype" and value is not None:
            return "dtype", ("constant", _dtype_name(value))
        if name in ("axis", "block"):
            return "constant", _fixed(value)
        if name == "gate" and (inspect.isfunction(value) or hasattr(value, "py_func")):
            return "Epilog", ("constant", (_gate_key(getattr(value, "py_func", value)),))
        return self._flatten(value)


def _value_of(node: Tree, remaining: dict[str, Iterator[object]]) -> object:
    kind, *children = node
    if kind == "constant":
        return children[0]
    if kind in _MAKERS:
        return _MAKERS[kind](*[_value_of(child, remaining) for child in children])
    return next(remaining[kind])


def rebuilt(tree: Tree, **leaves: Sequence[object]) -> Arguments:
    """Reverse `Leaves.tree_of`, from the lists of leaves under their names."""
    remaining = {kind: iter(items) for kind, items in leaves.items()}
    return {name: _value_of(node, remaining) for name, node in tree}
