"""`Epilog`, a chain of stages with their operands, and the decorator that makes stages."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, get_args, overload

import numpy as np

from typing_ext.codegen.define import inlined
from typing_ext.compat import CUDADispatcher, types
from typing_ext.core.formats import format_of_dtype
from typing_ext.core.hints import Data, Index, Position, Shape, Vector
from typing_ext.language.epilog import Effect, EpilogType, Stage, stage_of
from typing_ext.memory.operands import PYTHON_FLOAT, OperandArray, Slot, serial_numbers
from typing_ext.vectors.classes import Constant

from ..runtime import arrays
from ..runtime.arrays import ArrayLike, tensors
from ..runtime.arrays.array import Scalar
from ..runtime.arrays.hints import ArrayHint, Cleanups
from ..runtime.arrays.trees import Composite
from ..runtime.device.driver import StreamLike, stream_handle
from ..runtime.launch.signatures import element_type, type_of

Operand = ArrayLike | complex | np.generic | Constant | Scalar
# A graph of torch.compile can hold only text, and finds a step here by its key.
STEPS: "weakref.WeakValueDictionary[str, Step]" = weakref.WeakValueDictionary()
_NUMBERS = int, float, complex, np.generic, Constant, Scalar


@dataclass(frozen=True, eq=False)
class Step:
    """A stage as the host sees it. Arrays can change in place, so each call asks it again.

    `choose(*operands)` refuses unsuitable operands, and returns the stage that suits them.
    `check(shape, *operands)` refuses those that do not fit a result of that shape. An operand
    that the stage reads with `load_along` lies along its entry of `axes`.
    """

    arity: int
    choose: Callable[..., Stage]
    check: Callable[..., None] | None = None
    axes: tuple[int, ...] = ()
    key: str = field(default_factory=lambda: f"step{next(serial_numbers)}")

    def __post_init__(self) -> None:
        STEPS[self.key] = self

    def axis_of(self, place: int) -> int:
        return self.axes[place] if self.axes else -1

    @classmethod
    def of(cls, stage: Stage) -> "Step":
        return cls(len(stage.slots), lambda *operands: stage)


class _ArrayOperand(ArrayHint):
    """An array operand in a plain Numba launch, which places it once the stages are compiled."""

    def __init__(self, value: ArrayLike, slot: Slot) -> None:
        super().__init__(value)
        self.slot = slot

    def to_device(self, retr: Cleanups, stream: StreamLike = 0) -> object:
        array = self._array()
        if self.slot.is_written and not array.writable:
            raise ValueError(f"{self.slot} is written to, but the array is read-only")
        placed = self._placed(array, retr, stream_handle(stream))
        if self.slot.is_written:
            retr.append(functools.partial(tensors.announce_write, array))
        return placed


@functools.lru_cache(maxsize=1024)
def _array_type(dtype: np.dtype[Any], rank: int, slot: Slot) -> OperandArray:
    return OperandArray(element_type(dtype), rank, slot)


def _operand_type(slot: Slot, value: Operand) -> types.Type:
    if isinstance(value, _NUMBERS):
        is_float = (value.kind if isinstance(value, Scalar) else type(value)) is float
        return PYTHON_FLOAT if is_float else type_of(value)
    dtype, shape = arrays.outline(slot.name, value)
    return _array_type(dtype, len(shape), slot)


_epilog_type = functools.lru_cache(maxsize=1024)(EpilogType)


class Epilog(Composite):
    """A chain of stages with their operands, for a kernel or for a host function such as `apply`.

    `a | b` runs `a` and then `b`. An epilog holds the operands themselves, and each call reads
    them as they are then.

    Inside a kernel, `epilog(v, index)` runs the stages on the lanes at `index`, and
    `epilog(v, index, shape)` also keeps them from the lanes outside `shape`, which become 0.

    Example:
        y = dk.apply(x, dk.bias(b) | dk.gelu)
    """

    _parts: tuple[Any, ...] = ()  # This hides the property, which would be slower.

    def __init__(self, steps: tuple[Step, ...] = (), *operands: Operand) -> None:
        self._parts = steps, *operands

    @classmethod
    def _of_parts(cls, steps: tuple[Step, ...], *operands: Operand) -> "Epilog":
        return cls(steps, *operands)

    def __or__(self, other: "EpilogLike") -> "Epilog":
        following = require_epilog("what follows |", other)
        if type(self) is Deferred or type(following) is Deferred:
            return Deferred(joined, self, following)
        first, second = self._parts, following._parts
        return Epilog(first[0] + second[0], *first[1:], *second[1:])

    def __ror__(self, other: "EpilogLike") -> "Epilog":
        return require_epilog("what precedes |", other) | self

    @overload
    def __call__(self) -> "Epilog": ...
    @overload
    def __call__(self, x: Data, /) -> Data: ...
    @overload
    def __call__(
        self, v: Vector, index: int | Index | Position, shape: Shape | None = None, /
    ) -> Vector: ...
    def __call__(self, *args: object) -> object:
        """Return the epilog itself, so that `stage()` is `stage`. Only kernels pass arguments."""
        if args:
            raise TypeError(f"{self!r} takes no operands; to run it on an array, use devkit.apply")
        return self

    def __repr__(self) -> str:
        return str(self._numba_type_)

    def __bool__(self) -> bool:
        return True

    @property
    def _steps(self) -> tuple[Step, ...]:
        return self._parts[0]

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(step.axis_of(place) for step in self._steps for place in range(step.arity))

    def _bound_steps(self) -> Iterator[tuple[Step, tuple[Operand, ...]]]:
        start = 1
        for step in self._steps:
            yield step, self._parts[start : (start := start + step.arity)]

    @property
    def _numba_type_(self) -> EpilogType:
        stages = tuple(step.choose(*operands) for step, operands in self._bound_steps())
        slots = (slot for stage in stages for slot in stage.slots)
        return _epilog_type(stages, tuple(map(_operand_type, slots, self._parts[1:])))

    def _arrays(self) -> list[tuple[Slot, arrays.Array]]:
        pairs = zip(self._numba_type_, self._parts[1:], strict=True)
        return [(t.slot, arrays.require("", x)) for t, x in pairs if isinstance(t, OperandArray)]

    # A plain Numba launch takes an epilog apart as it does a tuple.

    def __len__(self) -> int:
        return len(self._parts) - 1

    def __iter__(self) -> Iterator[object]:
        for numba_type, value in zip(self._numba_type_, self._parts[1:], strict=True):
            if numba_type == PYTHON_FLOAT:
                with np.errstate(over="ignore"):
                    value = np.float32(value), np.float64(value).view(np.uint64)
            is_array = isinstance(numba_type, OperandArray)
            yield _ArrayOperand(value, numba_type.slot) if is_array else value


def _checked_operand(slot: Slot, value: Operand) -> Operand:
    """Return the operand to hold. A narrow NumPy float widens, as the value of a stage does."""
    if isinstance(value, np.generic) and not isinstance(value, np.complexfloating):
        return format_of_dtype(value.dtype, f"the dtype of {slot}").widened.dtype.type(value)
    if not (isinstance(value, _NUMBERS) or arrays.is_array(value)):
        raise TypeError(f"{slot} must be an array or a number, not {type(value).__name__}")
    _operand_type(slot, value)
    return value


def bind(step: Step, *operands: Operand) -> Epilog:
    """Return the epilog of one step, refusing at once the operands that it can never take."""
    if tensors.is_tracing():
        return Epilog((step,), *operands)
    return Epilog((step,), *map(_checked_operand, step.choose(*operands).slots, operands))


class Deferred(Epilog):
    """The epilog that `function(*args)` will make, as torch.compile cannot trace that."""

    def __init__(self, function: Callable[..., Epilog], *args: object) -> None:
        self._function, self._args = function, args

    @property
    def _parts(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self._function(*self._args)._parts

    @classmethod
    def _of_parts(cls, steps: tuple[Step, ...], *operands: Operand) -> Epilog:
        return Epilog(steps, *operands)


def joined(first: Epilog, second: Epilog) -> Epilog:
    return Epilog(first._steps + second._steps, *first._parts[1:], *second._parts[1:])


class UnboundStage:
    """A decorated function that has operands. Calling it binds them."""

    def __init__(
        self, dispatcher: CUDADispatcher, stage: Stage, operands: inspect.Signature
    ) -> None:
        functools.update_wrapper(self, dispatcher.py_func, updated=())
        self._stage, self._step, self._signature = stage, Step.of(stage), operands
        self._names = tuple(operands.parameters)
        self._defaults = {
            n: p.default for n, p in operands.parameters.items() if p.default is not p.empty
        }
        self._numba_type_ = dispatcher._numba_type_  # With this, one stage can call another.

    def __call__(self, *args: Operand, **keywords: Operand) -> Epilog:
        if keywords or len(args) != self._step.arity:
            if tensors.is_tracing():  # torch.compile follows no `Signature`.
                named = {**self._defaults, **keywords}
                return bind(self._step, *args, *[named[name] for name in self._names[len(args) :]])
            try:
                operands = self._signature.bind(*args, **keywords)
            except TypeError as error:
                raise TypeError(f"stage {self._stage.name}: {error}") from None
            operands.apply_defaults()
            args = operands.args
        return bind(self._step, *args)

    def __or__(self, other: "EpilogLike") -> Epilog:
        return self() | other

    def __repr__(self) -> str:
        return f"stage {self._stage.name}{self._signature}"


EpilogLike = Epilog | UnboundStage


def is_our_stage(function: Callable[..., object]) -> bool:
    """Return whether a function makes a built-in stage. One made by `exec` may have no module."""
    return (function.__module__ or "").startswith("devkit.epilogs.")


def require_epilog(name: str, value: EpilogLike) -> Epilog:
    """Return the argument called `name` as an epilog, or raise a TypeError that says why not."""
    if isinstance(value, Epilog):
        return value
    if isinstance(value, UnboundStage):
        return value()
    if inspect.isfunction(value) and is_our_stage(value):
        raise TypeError(f"{name} needs its operands, as in {value.__name__}(...)")
    raise TypeError(
        f"{name} must be an epilog, such as devkit.gelu or a function decorated with "
        f"@devkit.epilog, not {type(value).__name__}"
    )


@overload
def epilog(function: Callable[[Vector, Position], Vector]) -> Epilog: ...  # type: ignore[overload-overlap]
@overload
def epilog(function: Callable[..., Vector]) -> UnboundStage: ...
def epilog(function: Callable[..., Vector]) -> EpilogLike:
    """Make an epilog stage of a Python function.

    Args:
        function: `function(v, at, *operands)` gets a vector and its position, and returns as many
            lanes. Operands are arrays and numbers.

    Returns:
        An `Epilog` if the function has no operands. Otherwise a stage that gives one when it is
        called with them.

    Raises:
        TypeError: `function` is no Python function, or does not take (v, at) and named operands.

    Example:
        @dk.epilog
        def residual(v, at, skip):
            return v + dk.load(skip, at)

        y = dk.apply(x, residual(h) | dk.relu)
    """
    if isinstance(function, CUDADispatcher):
        function = function.py_func
    if not inspect.isfunction(function):
        raise TypeError(f"@epilog decorates a Python function, not {type(function).__name__}")
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 2 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise TypeError(f"stage {function.__name__} must take (v, at), then each operand by name")
    stage = _unbound(function, is_builtin=False)
    return stage if parameters[2:] else stage()


def builtin(function: Callable[..., Vector], effect: Effect = "any") -> UnboundStage:
    """Make one of devkit's own stages, which must do its arithmetic as `widening` does."""
    return _unbound(function, is_builtin=True, effect=effect)


observing, shifting, scaling = (functools.partial(builtin, effect=e) for e in get_args(Effect)[:3])


def _unbound(
    function: Callable[..., Vector], is_builtin: bool, effect: Effect = "any"
) -> UnboundStage:
    dispatcher = inlined(function)
    operands = list(inspect.signature(function).parameters.values())[2:]
    stage = stage_of(dispatcher, function.__name__, [p.name for p in operands], is_builtin, effect)
    return UnboundStage(dispatcher, stage, inspect.Signature(operands))


identity = Epilog()


def optional_epilog(value: EpilogLike | None) -> Epilog:
    return identity if value is None else require_epilog("epilog", value)
