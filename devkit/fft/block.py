"""`block_fft`: its checks, and the types and direction around the forward transform."""

import functools

from typing_ext.codegen.define import (
    DeviceFunction,
    Plan,
    Value,
    device_function,
    inlined,
    plan_call,
)
from typing_ext.codegen.registers import Registers
from typing_ext.compat import types
from typing_ext.core import hints
from typing_ext.core.errors import refuse
from typing_ext.core.formats import Format
from typing_ext.core.signatures import called_as
from typing_ext.core.types import (
    Vector,
    constant,
    count_of,
    describe,
    format_of,
    option,
    shaped_like,
)
from typing_ext.threads.common_slots import common_slots
from typing_ext.threads.faults import require_block
from typing_ext.vectors.arithmetic import fma
from typing_ext.vectors.convert import convert

from .. import signatures
from .passes import forward_transform
from .schedule import MOST_BYTES, MOST_SLICES, Schedule, schedule_for

_MOST_THREADS = 1024


@functools.cache
def _either_way(schedule: Schedule, format: Format) -> DeviceFunction:
    forward, real = forward_transform(schedule), format.real.dtype.type
    scale, zero = real(1 / schedule.size), real(-0.0)

    def transform(v: hints.Vector, inverse: bool, slots: hints.DeviceArray) -> hints.Vector:
        # Swapping the parts before and after a forward transform turns it into the inverse.
        v = forward(v.dtype(v.imag, v.real) if inverse else v, slots)
        return v.dtype(fma(v.imag, scale, zero), fma(v.real, scale, zero)) if inverse else v

    return inlined(transform)


def _positive(name: str, given: types.Type) -> int:
    value = constant(f"the {name} of block_fft()", given)
    if not isinstance(given, types.IntegerLiteral) or value < 1:
        raise refuse(f"the {name} of block_fft() must be a positive integer, not {value!r}")
    return int(value)


def _checked_schedule(
    format: Format, lanes: int, size: int, transforms: int, is_striped: bool
) -> Schedule:
    if size & size - 1:
        raise refuse(f"the size of block_fft() must be a power of two, not {size}")
    if size % lanes:
        raise refuse(f"block_fft() needs a lane count that divides the size {size}, not {lanes}")
    if (threads := size // lanes * transforms) > _MOST_THREADS:
        raise refuse(
            f"block_fft() of size {size} with {lanes} lanes and transforms={transforms} needs "
            f"{threads} threads, and a block has at most {_MOST_THREADS}"
        )
    schedule = schedule_for(size, lanes, transforms, format.widened.dtype.itemsize, is_striped)
    if schedule is None and is_striped:
        raise refuse(
            f"a striped block_fft() of size {size} in {format} with transforms={transforms} does "
            f"not fit in {MOST_BYTES} bytes of shared memory; use fewer transforms, or the "
            "blocked layout"
        )
    if schedule is None:
        raise refuse(
            f"block_fft() of size {size} in {format} with transforms={transforms} needs too much "
            f"shared memory: it has {MOST_BYTES} bytes, through which each transform passes in at "
            f"most {MOST_SLICES} slices; use fewer transforms or a smaller size"
        )
    return schedule


@called_as(signatures.block_fft)
@device_function
def block_fft(
    v: types.Type,
    size: types.Type,
    inverse: types.Type = False,
    transforms: types.Type = 1,
    layout: types.Type = "blocked",
) -> Plan:
    """Take the Fourier transform of the lanes of a block's threads. All must make the call.

    The block must be `size // len(v)` threads along x by `transforms` along y. Any other stops the
    kernel with an error.

    Args:
        v: Elements `threadIdx.x * len(v)` onward, as a vector of complex32, complex64 or
            complex128. A complex scalar counts as one lane.
        size: The length of a transform, a constant power of two.
        inverse: Whether to take the inverse transform, which divides by `size` as NumPy's does.
            It may vary at run time, but not among the threads of one transform.
        transforms: The block's extent along y, a constant. Each `threadIdx.y` has its own.
        layout: "blocked" is as above. With "striped", lane k is element `threadIdx.x + k * size //
            len(v)`, which is faster.

    Returns:
        The same elements of the result, in the type of `v`. complex32 is computed in complex64.

    Raises:
        KernelTypeError: `v` is not complex, the size is not a power of two that the lanes divide,
            or the transforms need more threads or shared memory than a block has.

    Example:
        spectrum = dk.block_fft(dk.load(x, (cuda.blockIdx.x, cuda.threadIdx.x * 8), 8), 1024)
    """
    format, lanes = format_of(v), count_of(v)
    if format is None or not format.part:
        raise refuse(
            f"block_fft() takes a complex vector, not {describe(v)}; "
            "convert a real one with astype(np.complex64)"
        )
    if not isinstance(inverse, (types.Boolean, types.Integer)):
        raise refuse(f"inverse must be True or False, not {describe(inverse)}")
    extents = _positive("size", size), _positive("number of transforms", transforms)
    is_striped = option("layout", layout, ("blocked", "striped")) == "striped"
    schedule = _checked_schedule(format, lanes, *extents, is_striped)
    wide = Vector(format.widened, max(lanes, 2))
    needs = wide.lane_type, types.literal(schedule.slots), types.literal("fft")
    allocate = plan_call(common_slots, *needs)
    call = plan_call(_either_way(schedule, wide.format), wide, types.boolean, allocate.result)
    shape = schedule.threads, schedule.transforms, 1

    def emit(v: Value, _: Value, inverse: Value, *__: Value) -> Registers:
        require_block(v, "block_fft", shape, "which is (size / lanes, transforms, 1)")
        # The buffer is made in the caller's function, so that its other transforms share it.
        slots = v.beside(allocate.result, allocate.emit(site=v))
        given = v.beside(wide, convert(v.registers(), wide.format).repeated(wide.count))
        result = v.beside(wide, call.emit(given, inverse, slots))
        return convert(result.registers().first(lanes), format)

    return Plan(shaped_like(format, v), emit)
