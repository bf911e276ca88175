"""Replaying a forward or backward pass, without the decisions that its rule makes on the way.

Those decisions follow from the call's constants and its tensors' layouts, and cost the host more
than the launches do. So when a pass comes a second time with the same constants and layouts, it is
written down as a straight-line function of calls to torch and to `run`, which later passes call.
A pass that looks at anything else, such as a tensor's values, is not replayed.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from types import MethodWrapperType
from typing import Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..environment import AUTOTUNE, FORCE_FP32
from ..runtime import calls
from ..runtime.arrays import is_array
from ..runtime.arrays.tensors import is_plain
from ..runtime.arrays.trees import Composite

Result = TypeVar("Result")
Inputs = Sequence[Tensor | None]
Replay = Callable[[Inputs], object]
# A pass may ask a tensor these, since the answers follow from the layouts in the pass's key.
_LAYOUT_QUERIES = {
    *("shape", "ndim", "stride", "numel", "__len__", "requires_grad"),
    *("dtype", "is_complex", "is_floating_point", "device", "is_meta"),
}
_MOST_PASSES = 4096
_passes: dict[Hashable, Replay | Literal["seen once", "unrepeatable"]] = {}


def _name_of(function: Callable[..., object]) -> str:
    """Return the name of one of torch's functions, or of the property that it gets."""
    if isinstance(function, MethodWrapperType) and function.__name__ == "__get__":
        return getattr(function.__self__, "__name__", "")  # A Python property may have no name.
    return function.__name__


class _Transcript(TorchFunctionMode):
    """Writes down a running pass as source code. Only names that it makes up enter the source."""

    def __init__(self, inputs: Inputs) -> None:
        self._variables, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self._constants: dict[str, object] = {}
        self._lines: list[str] = []
        self._last_uses: dict[str, int] = {}
        self._inputs = self._target(tuple(inputs))
        self.is_complete = True

    def _target(self, value: object) -> str:
        """Return the left side of an assignment, which gives each tensor a new variable."""
        if isinstance(value, (tuple, list)):
            return f"[{', '.join(map(self._target, value))}]"
        if not isinstance(value, Tensor):
            return "_"
        self._variables[value] = f"v{next(self._numbers)}"
        return self._expression(value)

    def _constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _expression(self, value: object) -> str:
        """Return code that makes a like value from the variables."""
        if isinstance(value, Tensor) and value in self._variables:
            self._last_uses[name := self._variables[value]] = len(self._lines)
            return name
        if not isinstance(value, (Composite, tuple, list)):
            # An array of unknown origin may be another next time, unless it is a stand-in.
            self.is_complete &= not is_array(value) or getattr(value, "is_meta", False)
            return self._constant(value)
        parts = [*map(self._expression, value._parts if isinstance(value, Composite) else value)]
        listed = "".join(f"{part}, " for part in parts)
        if type(value) is list:
            return f"[{listed}]"
        if all(part in self._constants for part in parts):
            return self._constant(value)
        if isinstance(value, Composite):
            return f"{self._constant(value._of_parts)}({listed})"
        if type(value) is tuple:
            return f"({listed})"
        return f"{self._constant(tuple.__new__)}({self._constant(type(value))}, ({listed}))"

    def _add(
        self, function: object, args: Sequence[object], keywords: dict[str, object], value: object
    ) -> None:
        given = [*map(self._expression, args)]
        given += [f"{key}={self._expression(x)}" for key, x in keywords.items()]
        self._lines.append(
            f"{self._target(value)} = {self._constant(function)}({', '.join(given)})"
        )

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> object:
        value, name = function(*args, **(keywords or {})), _name_of(function)
        first = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(first, Tensor):
            self.is_complete &= name in _LAYOUT_QUERIES
        elif name == "detach" and args[0] in self._variables:  # A pass records no gradients.
            self._variables[value] = self._variables[args[0]]
        elif not first.is_meta:
            self._add(function, args, keywords or {}, value)
        return value

    def _run(
        self, operation: calls.Operation, arguments: calls.Arguments, options: calls.Arguments
    ) -> object:
        with calls.running_with(None), torch._C.DisableTorchFunction():
            value = calls.run(operation, arguments, options)
            self._add(calls.run, (operation, arguments, options), {}, value)
        return value

    def follow(self, function: Callable[[Inputs], Result], inputs: Inputs) -> Result:
        """Run the pass and write it down. `is_complete` then says whether it can be replayed."""
        with self, calls.running_with(self._run):
            self.is_complete &= torch._C._is_torch_function_mode_enabled()
            result = function(inputs)
        self._lines.append(f"return {self._expression(result)}")
        return result

    def compiled(self) -> Replay:
        """Return the pass as a function, which drops each tensor after its last use."""
        lines = [f"{self._inputs} = inputs"]
        for number, line in enumerate(self._lines):
            lines += line, *(f"del {x}" for x, last in self._last_uses.items() if last == number)
        exec("\n    ".join(["def replay(inputs):", *lines]), self._constants)
        return cast(Replay, self._constants["replay"])


def replayed(function: Callable[[Inputs], Result], inputs: Inputs, *facts: Hashable) -> Result:
    """Return `function(inputs)`, which may depend only on the facts and on the inputs' layouts."""
    if not all(map(is_plain, [x for x in inputs if x is not None])):
        return function(inputs)
    layouts = [
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        for x in inputs
    ]
    key = *facts, *layouts, FORCE_FP32.read(), AUTOTUNE.read()
    found = _passes.get(key)
    if callable(found):
        return cast(Result, found(inputs))
    if found != "seen once":
        if len(_passes) >= _MOST_PASSES:
            _passes.clear()
        _passes.setdefault(key, "seen once")
        return function(inputs)
    # A tensor that is given twice needs two variables, since the next call may give two tensors.
    own = list(inputs)
    for place, x in enumerate(inputs):
        if x is not None and any(x is earlier for earlier in inputs[:place]):
            own[place] = x.detach().requires_grad_(x.requires_grad)
    result = (transcript := _Transcript(own)).follow(function, own)
    _passes[key] = transcript.compiled() if transcript.is_complete else "unrepeatable"
    return result
