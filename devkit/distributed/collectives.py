"""All-gather, reduce-scatter and all-reduce."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import FLOAT32, Format, format_of_dtype

from ..epilogs.apply import apply
from ..epilogs.chain import Epilog, EpilogLike, identity, optional_epilog
from ..epilogs.fusion import declare_epilog
from ..memory.sizes import ceil_div, round_up
from ..mx.argument import Blocks
from ..mx.formats import BLOCK, ELEMENTS, Element
from ..runtime import arrays
from ..runtime.arrays import Array, ArrayLike, ArrayT, DTypeLike, checks
from ..runtime.arrays.array import Shape
from ..runtime.arrays.results import Allocation, empty_beside
from ..runtime.calls import run
from ..runtime.device.target import Target
from ..runtime.operations.plan import LaunchPlan, plan_beside
from . import wire
from .agreement import Terms, agree, on_every_rank
from .context import DistributedContext, require_context
from .transports import Backend, Transport
from .wire import WireFormat


class _Buffer(NamedTuple):
    """The same memory as bytes, for a transport, and as packets, for a kernel."""

    bytes: Array
    packets: Blocks


def _flat(array: Array) -> Array:
    return replace(array, shape=(array.size,), strides=(array.dtype.itemsize,))


def _cut(array: Array, axis: int, start: int, end: int) -> Array:
    shape = (*array.shape[:axis], end - start, *array.shape[axis + 1 :])
    return replace(array, address=array.address + start * array.strides[axis], shape=shape)


def _plan_result(
    target: Target,
    x: Array,
    epilog: Epilog,
    out: Array | None,
    shape: Shape,
    dtype: DTypeLike | None,
) -> LaunchPlan:
    """Check the epilog and `out`, or allocate the result. Both may overlap x, which is packed."""
    checks.require_usable_together({"x": x})
    plan = plan_beside(target, "x", x)
    declare_epilog(plan, epilog, FLOAT32, wire.LANES, shape)
    plan.output(out, shape, dtype, format_of_dtype(x.dtype))
    return plan


@dataclass
class _Collective:
    """One rank's checked arguments."""

    context: DistributedContext
    source: Array
    element: Element
    backend: str
    epilog: Epilog
    target: Array | None = None

    @classmethod
    def of(
        cls,
        context: DistributedContext,
        x: ArrayLike,
        format: WireFormat,
        backend: Backend | None,
        epilog: EpilogLike | None,
    ) -> "_Collective":
        source = arrays.require("x", x)
        checks.require_choice("format", format, ("e4m3", "e5m2"))
        given = format_of_dtype(source.dtype, "the dtype of x")
        if not given.is_float or not source.shape:
            raise DTypeError(
                f"x must hold floats along one axis or more, not {given} of shape {source.shape}"
            )
        if source.device not in (None, context.device_id) and context.device_id is not None:
            raise ValueError(f"x is on {source.place}, and this rank has GPU {context.device_id}")
        return cls(
            context, source, ELEMENTS[format], context._backend(backend), optional_epilog(epilog)
        )

    @property
    def format(self) -> Format:
        return format_of_dtype(self.source.dtype)

    @property
    def transport(self) -> Transport:
        return self.context._transports[self.backend]

    def terms(self, shape: Sequence[int | str]) -> Terms:
        """Return what the ranks must agree on."""
        return {
            "shape": shape,
            "dtype": str(self.format),
            "format": self.element.name,
            "backend": self.backend,
        }

    def choose_target(self, shape: Shape, out: ArrayLike | None, dtype: DTypeLike | None) -> None:
        arguments = self.source, self.epilog, out
        self.target = arrays.require("out", run(_plan_result, arguments, (shape, dtype), out))

    def result(self, out: ArrayT | None) -> ArrayT:
        assert self.target
        return self.target.owner if out is None else out

    def flat_source(self) -> Array:
        if not self.source.is_contiguous("C"):
            self.source = arrays.require("x", apply(self.source, identity))
        return _flat(self.source)

    def packets(self, elements: int, *counts: int) -> list[_Buffer]:
        """Return a buffer for each count, with room for that many packets of `elements`."""
        buffers = self.transport.buffers(
            self.source, *(n * wire.packet_bytes(elements) for n in counts)
        )
        return [_Buffer(b, wire.packets_in(b, elements, self.element)) for b in buffers]

    def arrive(self, unpack: Callable[[Epilog, Array], None], takes_rows: bool = True) -> None:
        """Fill the target by `unpack(epilog, out)`, through a float32 copy if that cannot do it.

        With `takes_rows`, `unpack` fills a 1-D array or one whose rows hold whole runs of lanes.
        Without, it fills any array but runs no epilog.
        """
        target = self.target
        assert target
        has_epilog = bool(self.epilog._steps)
        if takes_rows and not has_epilog and target.is_contiguous("C"):
            unpack(identity, _flat(target))
        elif (
            len(target.shape) == 1 or target.shape[-1] % wire.LANES == 0
            if takes_rows
            else not has_epilog
        ):
            unpack(self.epilog, target)
        else:
            whole = empty_beside(self.source, Allocation(target.shape, FLOAT32))
            unpack(identity, _flat(whole) if takes_rows else whole)
            apply(whole, self.epilog, target)


def all_gather(
    x: ArrayT,
    epilog: EpilogLike | None = None,
    out: ArrayT | None = None,
    dtype: DTypeLike | None = None,
    *,
    axis: int = 0,
    uneven: bool = False,
    format: WireFormat = "e4m3",
    backend: Backend | None = None,
) -> ArrayT:
    """Return every rank's `x`, joined along `axis` and then put through `epilog`.

    With `uneven`, the arrays may differ along that axis. A rank's own part is quantised too. The
    other arguments, and the errors, are those of `all_reduce`.

        weight = distributed.all_gather(shard, axis=0)
    """
    context = require_context()

    def prepare() -> tuple[tuple[_Collective, int], Terms]:
        job = _Collective.of(context, x, format, backend, epilog)
        shape: list[int | str] = list(job.source.shape)
        if not -len(shape) <= operator.index(axis) < len(shape):
            raise ValueError(f"axis is {axis}, and x has {len(shape)} axes")
        along, length = axis % len(shape), shape[axis]
        shape[along] = "any" if uneven else length
        return (job, along), {"axis": int(along), **job.terms(shape), "own": length}

    (job, along), lengths = agree(context.process_group, "all_gather", prepare)
    before, after = job.source.shape[:along], job.source.shape[along + 1 :]
    shape, size = (*before, sum(lengths), *after), math.prod((*before, max(lengths), *after))
    on_every_rank(context.process_group, "all_gather", lambda: job.choose_target(shape, out, dtype))
    with context._on_device():
        if size:
            (sent, own), (received, packets) = job.packets(size, 1, context.nranks)
            wire.pack(job.flat_source(), own)
            job.transport.exchange("all_gather", sent, received)

            def unpack_each(_: Epilog, whole: Array) -> None:
                for rank, end in enumerate(itertools.accumulate(lengths)):
                    wire.unpack_one(packets, rank, _cut(whole, along, end - lengths[rank], end))

            if math.prod(before) == 1 and len(set(lengths)) == 1 and size % wire.LANES == 0:
                job.arrive(lambda stages, whole: wire.unpack(packets, size, stages, whole))
            else:
                job.arrive(unpack_each, takes_rows=False)
    return job.result(out)


def reduce_scatter(
    x: ArrayT,
    epilog: EpilogLike | None = None,
    out: ArrayT | None = None,
    dtype: DTypeLike | None = None,
    *,
    format: WireFormat = "e4m3",
    backend: Backend | None = None,
) -> ArrayT:
    """Return this rank's share of the sum of every rank's `x`, put through `epilog`.

    The first axis is shared out as by `np.array_split`, and the epilog and `out` see the share
    alone. The other arguments, and the errors, are those of `all_reduce`.

        own_gradient = distributed.reduce_scatter(gradient)
    """
    context = require_context()

    def prepare() -> tuple[tuple[_Collective, list[int]], Terms]:
        job = _Collective.of(context, x, format, backend, epilog)
        (rows, *rest), ranks = job.source.shape, context.nranks
        lengths = [rows // ranks + (rank < rows % ranks) for rank in range(ranks)]
        job.choose_target((lengths[context.rank], *rest), out, dtype)
        return (job, [length * math.prod(rest) for length in lengths]), job.terms(job.source.shape)

    (job, sizes), _ = agree(context.process_group, "reduce_scatter", prepare)
    with context._on_device():
        if sizes[0]:
            (sent, own), (received, packets) = job.packets(sizes[0], *[context.nranks] * 2)
            flat = job.flat_source()
            if sizes[0] == sizes[-1] and sizes[0] % BLOCK == 0:
                wire.pack(flat, own, count=len(sizes), size=sizes[0])
            else:
                for rank, end in enumerate(itertools.accumulate(sizes)):
                    wire.pack(_cut(flat, 0, end - sizes[rank], end), own, rank)
            job.transport.exchange("all_to_all", sent, received)
            job.arrive(lambda stages, share: wire.add_up(packets, stages, share))
    return job.result(out)


def all_reduce(
    x: ArrayT,
    epilog: EpilogLike | None = None,
    out: ArrayT | None = None,
    dtype: DTypeLike | None = None,
    *,
    format: WireFormat = "e4m3",
    backend: Backend | None = None,
) -> ArrayT:
    """Return the sum of every rank's `x`, put through `epilog`, with the same bits on all ranks.

    `x` holds floats, which travel as MXFP8 of that `format`, over `backend` or the default one.
    The result is `out`, which may be `x`, or a new array of x's kind with `dtype` or x's own.

    Raises RuntimeError before `initialize`. If the ranks differ in shape, dtype or options, or one
    has a bad argument, all raise the same ValueError or TypeError before any data moves.

        mean = distributed.all_reduce(gradient, dk.stages.scale(1 / context.nranks))
    """
    context = require_context()

    def prepare() -> tuple[_Collective, Terms]:
        job = _Collective.of(context, x, format, backend, epilog)
        job.choose_target(job.source.shape, out, dtype)
        return job, job.terms(job.source.shape)

    job, _ = agree(context.process_group, "all_reduce", prepare)
    with context._on_device():
        if job.source.size:
            # For two, sending all to all costs no more bytes, and quantises only once.
            (_sum_everywhere if context.nranks <= 2 else _sum_in_shares)(job)
    return job.result(out)


def _sum_everywhere(job: _Collective) -> None:
    """Send the whole array to every rank, and let each add them all up."""
    (sent, own), (received, packets) = job.packets(job.source.size, 1, job.context.nranks)
    wire.pack(job.flat_source(), own)
    job.transport.exchange("all_gather", sent, received)
    job.arrive(lambda stages, whole: wire.add_up(packets, stages, whole))


def _sum_in_shares(job: _Collective) -> None:
    """Let each rank add up one share of the array, and then gather the sums."""
    ranks = job.context.nranks
    size = round_up(ceil_div(job.source.size, ranks), BLOCK)
    (spread, shares), (collected, terms), (summed, total) = job.packets(size, ranks, ranks, 1)
    wire.pack(job.flat_source(), shares, count=ranks, size=size)
    job.transport.exchange("all_to_all", spread, collected)
    wire.add_up_into(terms, total)
    job.transport.exchange("all_gather", summed, spread)
    job.arrive(lambda stages, whole: wire.unpack(shares, size, stages, whole))
