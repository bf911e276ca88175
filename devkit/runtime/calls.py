"""The way of every host call: read its arguments, find or make its plan, and run that.

An operation is a function `operation(target, *arguments, *options) -> LaunchPlan`. It gets the
arguments with a spec in place of each array and a `Scalar` in place of each number, so it cannot
depend on an address or a value. Options reach it as they are, and are part of the plan's key.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from .arrays import staging, tensors, trees
from .arrays.array import Array, Buffer, common_device
from .arrays.reading import is_array
from .device.target import Target, target_of
from .native import repeats
from .operations.executor import base_of, execute
from .operations.overlaps import buffers_to_copy
from .operations.plan import LaunchPlan

Operation = Callable[..., LaunchPlan]
Arguments = tuple[object, ...]
_MOST_ENTRIES = 8192
# This holds each plan by its specs. One that the native path can repeat has a second key, which
# that path makes from the same facts.
_cache: dict[Hashable, Any] = {}
MISSED = repeats.MISSED
native = repeats.NativePath(_cache)
forget_plans = _cache.clear
Runner = Callable[[Operation, Arguments, Arguments], object]
_runner = ContextVar[Runner | None]("runner", default=None)


@contextlib.contextmanager
def running_with(runner: Runner | None) -> Iterator[None]:
    """Hand this thread's calls to another function, or with None make them as usual."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


@contextlib.contextmanager
def _read(arguments: Arguments) -> Iterator[tuple[trees.Node | int | None, list[object]]]:
    """Give the arguments' structure and leaves, with each array in a form that kernels can read."""
    leaves: list[object] = []
    structure = trees.flatten(arguments, leaves)
    with staging.readable({i: x for i, x in enumerate(leaves) if isinstance(x, Array)}) as arrays:
        yield structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]


def _is_cacheable(option: object) -> bool:
    """An array that serves as a number can change in place, and a list cannot be a key."""
    if isinstance(option, tuple):
        return all(map(_is_cacheable, option))
    try:
        hash(option)
    except TypeError:
        return False
    return isinstance(option, type) or not is_array(option)


def _plan(
    operation: Operation,
    structure: trees.Node | int | None,
    leaves: list[object],
    options: Arguments,
    target: Target | None = None,
) -> tuple[LaunchPlan, bool]:
    """Return the plan, and whether it came from the cache."""
    specs = tuple(map(trees.spec_of, range(len(leaves)), leaves))
    # The plan names the arrays if they lie on different devices.
    devices = (x.device for x in leaves if isinstance(x, Array) and x.size)
    target = target or target_of(next((device for device in devices if device is not None), None))
    key = (operation, options, target, structure, specs) if _is_cacheable(options) else None
    if plan := _cache.get(key):
        return plan, True
    plan = operation(target, *trees.rebuild(structure, specs), *options)
    common_device(spec for spec in specs if isinstance(spec, Array))
    if len(_cache) >= _MOST_ENTRIES:
        _cache.clear()
    if key:
        _cache[key] = plan
    return plan, False


def plan_of(
    operation: Operation, arguments: Arguments, options: Arguments, target: Target | None = None
) -> LaunchPlan:
    """Check a call and return its plan, for any target, without running it."""
    with _read(arguments) as (structure, leaves):
        plan, _ = _plan(operation, structure, leaves, options, target)
        arrays = ((i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Array))
        buffers_to_copy(plan.hazards, {Buffer("argument", i): base_of(a) for i, a in arrays})
    return plan


def run_in_python(operation: Operation, arguments: Arguments, options: Arguments) -> Any:
    """Make the call with the Python executor. A second like call prepares the native path."""
    with _read(arguments) as (structure, leaves):
        plan, is_repeated = _plan(operation, structure, leaves, options)
        done = execute(plan, leaves)
    for buffer in done.written:
        tensors.announce_write(leaves[buffer.number])  # type: ignore[arg-type]
    if is_repeated:
        native.record((operation, arguments, options), leaves, plan, done)
    return done.value


def run(operation: Operation, arguments: Arguments, options: Arguments, out: object = None) -> Any:
    """Make the call, and return `out` if the caller gave one, or else the plan's value."""
    if tensors.is_tracing():
        return tensors.untraced(run, operation, arguments, options, out)
    value = (_runner.get() or native.repeat)(operation, arguments, options)
    if value is MISSED:
        value = run_in_python(operation, arguments, options)
    return value if out is None else out
