"""Running a plan. This is the reference that the native path is tested against."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...memory.sizes import round_up
from ..arrays import tensors
from ..arrays.array import ALIGNMENT, Array, Buffer
from ..arrays.results import empty_beside
from ..launch import gpu
from ..launch.steps import Arrays, ForeignKernel, Launch, Launcher
from .overlaps import buffers_to_copy
from .plan import WORKSPACE, WORKSPACE_ALIGNMENT, LaunchPlan


@dataclass(frozen=True)
class Run:
    """What a run returned, and what it found out that a repetition needs."""

    value: Any
    launcher: Launcher
    loaded: list[Any]
    written: set[Buffer]
    copied: list[Buffer]


def base_of(array: Array) -> int:
    """Return the address that a plan's offsets into this array count from."""
    return array.address - array.address % ALIGNMENT


def _session(plan: LaunchPlan, arrays: Arrays) -> contextlib.AbstractContextManager[Launcher]:
    if not plan.target.is_emulated:
        return gpu.session(plan.target, arrays.values(), plan.stream)
    from ..launch.emulated import EmulatorLauncher  # Most processes never need the emulator.

    return contextlib.nullcontext(EmulatorLauncher())


def _accesses(plan: LaunchPlan, arrays: Arrays) -> tuple[dict[Buffer, bool], set[Buffer]]:
    """Return whether each buffer in use may be written, and those that are known to be.

    This follows compiling, which finds out what the stages do with their operands.
    """
    may_write = {step.buffer: True for step in plan.steps if not isinstance(step, Launch)}
    written = set()
    for launch in plan.launches:
        for spec, number, slot in launch.parameters.accesses:
            is_written = slot.is_written if slot else spec.writable
            if is_written and not spec.writable:
                raise ValueError(f"{slot} is written to, but the array is read-only")
            may = is_written or bool(slot and spec.writable and "addressed" in slot.uses)
            may_write[spec.owner] = may_write.get(spec.owner, False) or may
            is_announced = is_written and spec.kind == "torch" and spec.owner in arrays
            if is_announced and (slot or not launch.is_users or _is_stored(launch, number)):
                written.add(spec.owner)
    for buffer in written:
        if tensors.lies_on_read_only_memory(arrays[buffer]):
            name = next((d.name for d in plan.declared if d.array.owner == buffer), "an argument")
            raise ValueError(f"{name} is written to, but its tensor lies on read-only memory")
    return may_write, written


def _is_stored(launch: Launch, number: int) -> bool:
    from ..launch.stores import stored_parameters  # Its imports would slow `import devkit`.

    is_numbas = not isinstance(launch.kernel, ForeignKernel)
    return is_numbas and number in stored_parameters(launch.kernel, launch.signature)


def _workspace(
    plan: LaunchPlan, launcher: Launcher, like: Array, copied: Mapping[Buffer, Array]
) -> tuple[dict[Buffer, int], object]:
    """Allocate the workspace and make the copies. Return their bases, and any foreign owner."""
    starts, size, owner = {}, plan.workspace_bytes, None
    for buffer, array in copied.items():
        start, end = array.span()
        starts[buffer] = round_up(size, WORKSPACE_ALIGNMENT) + start % ALIGNMENT
        size = round_up(starts[buffer] + end - start, ALIGNMENT)
    if plan.allocator and like.device is not None and not plan.target.is_emulated:
        address, owner = plan.allocator(size, like)
        launcher.keep(replace(like, owner=owner, kind="numba"))
    else:
        address = launcher.workspace(size, like)
    bases = {WORKSPACE: address}
    for buffer, array in copied.items():
        start, end = array.span()
        launcher.copy(address + starts[buffer], start, end - start)
        bases[buffer] = base_of(array) - start + address + starts[buffer]
    return bases, owner


def execute(plan: LaunchPlan, leaves: Sequence[object]) -> Run:
    """Run a plan on a call's leaves. Whatever can refuse the call does so before any write."""
    values: dict[Buffer, Any] = {Buffer("argument", i): leaf for i, leaf in enumerate(leaves)}
    arrays = {buffer: leaf for buffer, leaf in values.items() if isinstance(leaf, Array)}
    copied = buffers_to_copy(plan.hazards, {b: base_of(array) for b, array in arrays.items()})
    with _session(plan, arrays) as launcher:
        loaded = [launcher.load(step) if isinstance(step, Launch) else None for step in plan.steps]
        may_write, written = _accesses(plan, arrays)
        like = arrays[plan.like.owner] if plan.declared else None
        made = {
            Buffer("result", i): empty_beside(like, a) for i, a in enumerate(plan.results) if like
        }
        for result in made.values():
            launcher.keep(result)
        used = {
            b: replace(a, writable=may_write[b])
            for b, a in (arrays | made).items()
            if b in may_write
        }
        with launcher.staged(used) as staged:
            # A result's spec starts at 0, even if the allocator aligns it only as far as its size.
            values |= {b: a.address if b in made else base_of(a) for b, a in staged.items()}
            foreign = None
            if like and (plan.workspace_bytes or copied):
                bases, foreign = _workspace(
                    plan, launcher, like, {b: staged[b] for b in copied if b in staged}
                )
                values |= bases
            for step, kernel in zip(plan.steps, loaded, strict=True):
                if not isinstance(step, Launch):
                    launcher.zero(values[step.buffer] + step.offset, step.size)
                elif not step.geometry.is_empty:
                    launcher.start(step, kernel, values)
            # A caller's allocator, like the owner of a DLPack array, may know nothing of streams.
            if foreign is not None or any(array.must_finish for array in used.values()):
                launcher.wait()
    results = [result.owner for result in made.values()]
    value = plan.finish(*results) if plan.finish else next(iter(results), None)
    return Run(value, launcher, loaded, written, copied)
