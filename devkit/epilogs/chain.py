"""`Epilog`, a chain of stages with their operands, and the decorator that makes stages."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher, typeof
from typing_ext.core.formats import format_of_dtype
from typing_ext.language.epilog import EpilogType, Stage, stage_of
from typing_ext.memory.operands import PYTHON_FLOAT, OperandArray, Slot
from typing_ext.vectors.classes import Constant

from ..runtime import arrays
from ..runtime.arguments import element_type, require_writable_if_written
from ..runtime.fingerprints import READERS
from ..runtime.hints import ArrayHint

_SAFE_IN_FLOAT32 = 1e38


class _ArrayOperand(ArrayHint):
    def __init__(self, value: Any, numba_type: OperandArray) -> None:
        super().__init__(value)
        self.numba_type = numba_type

    def to_device(self, retr: list[Any], stream: Any = 0) -> Any:
        require_writable_if_written(self.numba_type, self._array())
        return super().to_device(retr, stream)


class PythonFloat(tuple[np.float32, np.uint64]):
    """In the form in which it is launched."""

    @classmethod
    def of(cls, value: float) -> "PythonFloat":
        if abs(value) < _SAFE_IN_FLOAT32:  # Silencing the warning takes longer than the rest.
            single = np.float32(value)
        else:
            with np.errstate(over="ignore"):
                single = np.float32(value)
        return cls((single, np.float64(value).view(np.uint64)))


def _bound(slot: Slot, value: Any) -> tuple[Any, Any]:
    """An operand's Numba type, and the form in which it is launched."""
    value = PythonFloat.of(value) if type(value) is float else value
    if type(value) is PythonFloat:
        return PYTHON_FLOAT, value
    if isinstance(value, np.generic) and not isinstance(value, np.complexfloating):
        value = format_of_dtype(value.dtype, f"the dtype of {slot}").widened.dtype.type(value)
    if type(value) is int and -(2**63) <= value < 2**63:
        value = np.int64(value)  # A repeated call takes every Python int for an address.
    if isinstance(value, (int, complex, np.generic, Constant)):
        return typeof(value), value
    array = arrays.describe(value)
    if array is None:
        raise TypeError(f"{slot} must be an array or a number, not {type(value).__name__}")
    return operand_type(array.dtype, len(array.shape), slot), value


@functools.lru_cache(maxsize=1024)
def operand_type(dtype: np.dtype[Any], rank: int, slot: Slot) -> OperandArray:
    return OperandArray(element_type(dtype), rank, slot)


_epilog_type = functools.lru_cache(maxsize=1024)(EpilogType)
ShapeCheck = Callable[[tuple[int, ...]], None]


class Epilog:
    """Stages with their operands. Chain with `|`; pass to a kernel, `apply` or `mx.quantize`.

    Inside a kernel, `epilog(v, index)` runs the stages on the lanes at `index`, and
    `epilog(v, index, shape)` also keeps them from the lanes outside `shape`, which become 0.
    """

    def __init__(
        self,
        stages: tuple[Stage, ...] = (),
        operands: tuple[tuple[Any, Any], ...] = (),
        checks: tuple[ShapeCheck, ...] = (),
    ) -> None:
        self._stages, self._operands, self._checks = stages, operands, checks
        self._numba_type_ = _epilog_type(stages, tuple([t for t, _ in operands]))

    def __or__(self, other: Any) -> "Epilog":
        other = require_epilog("what follows |", other)
        return Epilog(
            self._stages + other._stages,
            self._operands + other._operands,
            self._checks + other._checks,
        )

    def __ror__(self, other: Any) -> "Epilog":
        return require_epilog("what precedes |", other) | self

    def __call__(self, *args: Any) -> Any:
        """A stage with no operands needs no binding, but allows it."""
        if args:
            raise TypeError(f"{self!r} takes no operands; to run it on an array, use devkit.apply")
        return self

    def __repr__(self) -> str:
        return str(self._numba_type_)

    def __bool__(self) -> bool:
        return True

    # A plain Numba launch takes an epilog apart as it does a tuple.

    def __len__(self) -> int:
        return len(self._operands)

    def __iter__(self) -> Iterator[Any]:
        for numba_type, value in self._operands:
            yield (
                _ArrayOperand(value, numba_type) if isinstance(numba_type, OperandArray) else value
            )

    def _fingerprint(self, key: list[Any], values: list[Any]) -> None:
        key.append(self._stages)
        for _, value in self._operands:
            READERS[type(value)](value, key, values)

    def _values(self) -> list[Any]:
        return [value for _, value in self._operands]

    def _has_side_outputs(self) -> bool:
        return bool(self._operands) and any(
            "written" in slot.uses for stage in self._stages for slot in stage.slots
        )

    def _arrays(self) -> list[tuple[Slot, arrays.Array]]:
        bound = ((t.slot, value) for t, value in self._operands if isinstance(t, OperandArray))
        return [(slot, arrays.require(slot.name, value)) for slot, value in bound]


def bind(stage: Stage, *operands: Any) -> Epilog:
    return Epilog((stage,), tuple(map(_bound, stage.slots, operands)))


class UnboundStage:
    """A decorated function that has operands. Calling it binds them."""

    def __init__(self, dispatcher: Any, stage: Stage, operands: inspect.Signature) -> None:
        functools.update_wrapper(self, dispatcher.py_func, updated=())
        self._stage, self._signature = stage, operands
        self._numba_type_ = dispatcher._numba_type_  # so that one stage can call another

    def __call__(self, *args: Any, **keywords: Any) -> Epilog:
        try:
            operands = self._signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"stage {self._stage.name}: {error}") from None
        operands.apply_defaults()
        return bind(self._stage, *operands.args)

    def __or__(self, other: Any) -> Epilog:
        return self() | other

    def __repr__(self) -> str:
        return f"stage {self._stage.name}{self._signature}"


def require_epilog(name: str, value: Any) -> Epilog:
    if isinstance(value, UnboundStage):
        return value()
    if inspect.isfunction(value) and value.__module__.startswith("devkit.epilogs."):
        raise TypeError(f"{name} needs its operands, as in {value.__name__}(...)")
    if not isinstance(value, Epilog):
        raise TypeError(
            f"{name} must be an epilog, such as devkit.gelu or a function decorated with "
            f"@devkit.epilog, not {type(value).__name__}"
        )
    return value


def epilog(function: Callable[..., Any]) -> Any:
    """Make a stage of `function(v, at, *operands)`. Calling the result binds the operands."""
    if isinstance(function, CUDADispatcher):
        function = function.py_func
    if not inspect.isfunction(function):
        raise TypeError(f"@epilog decorates a Python function, not {type(function).__name__}")
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 2 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise TypeError(f"stage {function.__name__} must take (v, at), then each operand by name")
    dispatcher, operands = inlined(function), parameters[2:]
    stage = stage_of(dispatcher, function.__name__, [p.name for p in operands])
    return UnboundStage(dispatcher, stage, inspect.Signature(operands)) if operands else bind(stage)


identity = Epilog()


def optional_epilog(value: Any) -> Epilog:
    return identity if value is None else require_epilog("epilog", value)
