"""`LaunchPlan`: all that a host operation does, as data. Making one touches no GPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from typing_ext.compat import CUDADispatcher
from typing_ext.core.formats import Format, format_of_dtype

from ...memory.sizes import round_up
from ..arrays import checks
from ..arrays.array import ALIGNMENT, Array, Buffer, Shape
from ..arrays.reading import DTypeLike, numpy_dtype, require
from ..arrays.results import Allocation
from ..device.geometry import Extents, Geometry
from ..device.target import Target
from ..launch.parameters import parameters_of
from ..launch.signatures import signature_of
from ..launch.steps import ForeignKernel, Launch, Zeroing
from .overlaps import Declared, Hazard, Role, hazards_of

WORKSPACE, WORKSPACE_ALIGNMENT = Buffer("workspace"), 128  # Each piece starts a line of the L2.
Allocator = Callable[[int, Array], tuple[int, object]]


@dataclass
class LaunchPlan:
    """An operation fills this in from specs. It names every address and scalar by a `Buffer`.

    `finish(*results)` makes the value of the call; without it, that is the first result. With no
    `stream`, work goes on the arrays' own. `allocator(size, like)` gives the workspace's address
    and owner, in place of the library of `like`.
    """

    target: Target
    stream: int | None = None
    allocator: Allocator | None = None
    finish: Callable[..., Any] | None = None
    declared: list[Declared] = field(default_factory=list)
    results: list[Allocation] = field(default_factory=list)
    workspace_bytes: int = 0
    steps: list[Launch | Zeroing] = field(default_factory=list)

    @property
    def like(self) -> Array:
        """The first array that was declared. Results have its kind and device."""
        return self.declared[0].array

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @functools.cached_property
    def hazards(self) -> list[Hazard]:
        return list(hazards_of(self.declared))

    def declare(self, name: str, value: object, role: Role = Role.INPUT) -> Array:
        """Check that an argument is an array that can join the others, and note how it is used."""
        self.declared.append(Declared(name, array := require(name, value), role))
        checks.require_usable_together({self.declared[0].name: self.like, name: array})
        checks.require_aligned(name, array)
        return array

    def result(self, allocation: Allocation) -> Array:
        """Add a new array for the caller, and return a spec of all of it."""
        self.results.append(allocation)
        return allocation.beside(self.like, Buffer("result", len(self.results) - 1))

    def output(self, out: object, shape: Shape, dtype: DTypeLike | None, natural: Format) -> Array:
        """Return where a result goes: into `out`, or else a new array of `dtype` or `natural`."""
        format = None if dtype is None else format_of_dtype(numpy_dtype(dtype))
        if out is None:
            return self.result(Allocation(shape, format or natural))
        checks.require_output("out", array := self.declare("out", out, Role.OUTPUT), shape)
        stored = format_of_dtype(array.dtype, "the dtype of out")
        if format not in (None, stored):
            raise ValueError(f"dtype is {format}, and out has dtype {stored}")
        return array

    def workspace(self, shape: Shape, format: Format) -> Array:
        """Add a row-major array that lasts for the call."""
        start = round_up(self.workspace_bytes, WORKSPACE_ALIGNMENT)
        array = Allocation(shape, format).beside(self.like, WORKSPACE, start)
        # An allocator may align a block only as far as its size is, as guard mode does.
        self.workspace_bytes = round_up(array.span()[1], ALIGNMENT)
        return array

    def zero(self, array: Array) -> None:
        """Add a step that sets a result or a piece of workspace to zero."""
        if array.size:
            self.steps.append(
                Zeroing(array.owner, array.address, array.size * array.dtype.itemsize)
            )

    def launch(
        self,
        kernel: CUDADispatcher | ForeignKernel,
        grid: Extents,
        block: Extents,
        args: Sequence[object],
        shared: int = 0,
        is_users: bool = False,
    ) -> None:
        needs = getattr(kernel, "starts_early", False), getattr(kernel, "team", None)
        geometry = Geometry.checked(grid, block, shared, *needs)
        if isinstance(kernel, ForeignKernel):
            signature, parameters = (), kernel._parameters_for(args)
        else:
            signature = signature_of(kernel, args)
            parameters = parameters_of(signature, args, self.target)
        self.steps.append(Launch(kernel, signature, geometry, parameters, is_users))


def plan_beside(target: Target, name: str, like: object) -> LaunchPlan:
    """Start a plan whose results only resemble `like`, which it neither reads nor writes."""
    empty = replace(require(name, like), shape=(0,), strides=(0,), tracks_gradient=False)
    return LaunchPlan(target, declared=[Declared(name, empty, Role.INPUT)])
