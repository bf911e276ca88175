"""Turning a plan, after a run, into the tables that the native path follows."""

import array
import functools
import itertools
import sys
from collections.abc import Iterable, Sequence

from cuda.bindings import driver as api

from typing_ext.core.formats import UINT8

from ...memory.driver import check
from ...memory.sizes import round_up
from ..arrays import results, tensors
from ..arrays.array import Array, Buffer
from ..arrays.reading import require
from ..device import driver
from ..launch.gpu import GpuLauncher
from ..launch.steps import Launch
from ..operations.executor import Run, base_of
from ..operations.plan import LaunchPlan
from .compiler import address_of
from .routines import Recording

_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2  # These are the keys of cuLaunchKernelEx's `extra`.
Row = tuple[object, ...]


class _Image:
    """The memory that the driver's calls read, with the patches that each repetition makes."""

    def __init__(self, own_source: int) -> None:
        self.data, self._own_source = bytearray(), own_source
        self.patches: list[Row] = []

    def add(self, data: bytes) -> int:
        position = len(self.data)
        self.data += data.ljust(round_up(len(data), 8), b"\0")
        return position

    def add_words(self, words: Sequence[int], pointers: Iterable[int] = ()) -> int:
        """The words with the numbers in `pointers` are positions, and become addresses."""
        start = self.add(array.array("q", words).tobytes())
        self.patches += [(start + 8 * i, self._own_source, words[i], 0, False) for i in pointers]
        return start


def _add_launch(
    image: _Image, launch: Launch, config: bytes, function: int, sources: dict[Buffer, int]
) -> int:
    """Return the position of cuLaunchKernelEx's arguments."""
    parameters = launch.parameters
    start = image.add(bytes(parameters.template))
    for position, source, offset, encode in parameters.bindings:
        image.patches.append(
            (start + position, sources[source], offset or 0, encode or 0, offset is None)
        )
    # One buffer is quicker, but only the driver knows where a descriptor goes among parameters.
    if parameters.has_descriptors or not parameters.positions:
        places = [start + position for position in parameters.positions]
        pointers = image.add_words(places, range(len(places)))
        return image.add_words([image.add(config), function, pointers, 0], (0, 2))
    size = image.add_words([len(parameters.template)])
    extra = image.add_words([_BUFFER, start, _BUFFER_SIZE, size, _END], (1, 3))
    return image.add_words([image.add(config), function, 0, extra], (0, 3))


def _hazards(plan: LaunchPlan, leaves: Sequence[object]) -> Iterable[Row]:
    for hazard in plan.hazards:
        specs = hazard.written.array, hazard.other.array
        (start, end), (other_start, other_end) = (spec.span() for spec in specs)
        first, second = (spec.owner.number for spec in specs)
        distance = base_of(require("", leaves[first])) - base_of(require("", leaves[second]))
        yield first, second, other_start - end, other_end - start, distance


def _announce(value: object) -> None:
    tensors.announce_write(require("", value))


def _fail(status: int) -> None:
    check(api.CUresult(status), "a launch")


def record(
    plan: LaunchPlan,
    run: Run,
    launcher: GpuLauncher,
    leaves: Sequence[object],
    given: Sequence[object],
) -> Recording:
    """`leaves` are the described leaves of the run, and `given` are the user's objects."""
    allocations = [
        *plan.results,
        *[results.Allocation((plan.workspace_bytes,), UINT8)] * bool(plan.workspace_bytes),
    ]
    buffers = [Buffer("argument", i) for i in range(len(leaves))]
    buffers += [Buffer("result", i) for i in range(len(plan.results))] + [Buffer("workspace")]
    sources = dict(zip(buffers, itertools.count()))
    image, calls, library = _Image(len(leaves) + len(allocations)), list[Row](), driver.library()
    for step, loaded in zip(plan.steps, run.loaded, strict=True):
        if not isinstance(step, Launch):
            position = image.add_words([0, 0, step.size, launcher.stream])
            image.patches.append((position, sources[step.buffer], step.offset, 0, False))
            calls.append((address_of(library.cuMemsetD8Async), position))
        elif not step.geometry.is_empty:
            config = bytes(launcher.config(step.geometry))
            position = _add_launch(image, step, config, loaded.function, sources)
            calls.append((address_of(library.cuLaunchKernelEx), position))

    makers: list[Row] = []
    needs_executor, torch_device = bool(plan.workspace_bytes), None
    for allocation in allocations:
        like = leaves[plan.like.owner.number]
        assert isinstance(like, Array)
        make, address = results.maker(like, allocation), results.ADDRESS_OF[like.kind]
        is_plain = isinstance(make, functools.partial) and not make.keywords
        makers.append((make.func, make.args, address) if is_plain else (make, (), address))  # type: ignore[attr-defined]
        needs_executor |= like.kind != "torch"
        if like.kind == "torch" and driver.device_count() > 1:
            torch_device = sys.modules["torch"]._C._cuda_getDevice
    announcements: list[Row] = []
    for buffer in run.written:
        is_tensor = isinstance(given[buffer.number], (torch := sys.modules["torch"]).Tensor)
        announcements.append(
            (torch.autograd.graph.increment_version if is_tensor else _announce, buffer.number)
        )

    tables = [list(_hazards(plan, leaves)), makers, image.patches, calls, announcements]
    hazards, made, patches, called, announced = (
        array.array(
            "q", [x if isinstance(x, int) else id(x) for row in rows for x in row]
        ).tobytes()
        for rows in tables
    )
    return Recording(
        bytes(image.data),
        hazards,
        made,
        patches,
        called,
        announced,
        len(plan.results),
        plan.finish,
        _fail,
        launcher.stream * needs_executor,
        torch_device,
        int(launcher.target.device or 0),
        (tables, run.loaded),
    )
