"""`launch`: the operation whose plan is one launch of the user's kernel."""

import functools
from collections.abc import Callable, Sequence

from typing_ext.compat import CUDADispatcher, types
from typing_ext.memory.bundle import Parts

from .arrays.hints import Cleanups
from .arrays.tensors import is_tracing, untraced
from .calls import MISSED, Arguments, native, run, run_in_python
from .device.driver import StreamLike, stream_handle
from .device.geometry import Extents
from .device.target import Target, uses_gpu
from .launch.parameters import Converted
from .launch.signatures import signature_of
from .launch.steps import OTHER_COMPILERS, ForeignKernel
from .operations.plan import LaunchPlan


def plan_launch(
    target: Target,
    args: Arguments,
    kernel: CUDADispatcher | ForeignKernel,
    grid: Extents,
    block: Extents,
    shared: int,
    stream: int | None,
) -> LaunchPlan:
    plan = LaunchPlan(target, stream)
    if compiler := OTHER_COMPILERS.get(type(kernel)):
        kernel = compiler.specialise(kernel, args, target)
    plan.launch(kernel, grid, block, args, shared, is_users=True)
    return plan


def _converted(
    prepare: Sequence[Callable[..., tuple[types.Type, object]]], declared: types.Type, value: object
) -> Converted:
    """Pass an argument, and then each item of a tuple, through the kernel's extensions."""
    launched = declared
    for extension in prepare:
        launched, value = extension(launched, value)
    if isinstance(launched, types.BaseTuple) and not isinstance(launched, Parts):
        value = tuple(_converted(prepare, *pair) for pair in zip(launched, value, strict=True))  # type: ignore[call-overload]
    return Converted(declared, launched, value)


def launch(
    kernel: CUDADispatcher | ForeignKernel,
    grid: Extents,
    block: Extents,
    *args: object,
    stream: StreamLike | None = None,
    shared: int = 0,
) -> None:
    """Launch a `@cuda.jit` or C++ kernel on the GPU or, without one, on the CPU emulator.

    Args:
        kernel: A `@cuda.jit` kernel, or one from `dk.cpp.kernel`.
        grid: One to three numbers of blocks. A grid with no blocks does nothing.
        block: One to three numbers of threads.
        *args: The kernel's arguments. NumPy arrays are copied in and written back, and make the
            call block.
        stream: The stream to launch on. The default is that of the device arrays.
        shared: The bytes of dynamic shared memory.

    Raises:
        TypeError: A kernel cannot take one of the arguments.
        ValueError: The grid or the block is out of range, or the arrays lie on two GPUs.

    Example:
        >>> @cuda.jit
        ... def double(x):
        ...     dk.store(x, 4 * cuda.grid(1), 2 * dk.load(x, 4 * cuda.grid(1), 4))
        >>> dk.launch(double, 1, 32, x := np.ones(100, np.float32))
        >>> float(x.sum())
        200.0
    """
    if is_tracing():
        return untraced(launch, kernel, grid, block, *args, stream=stream, shared=shared)
    handle = None if stream is None else stream_handle(stream)
    options = kernel, grid, block, shared, handle
    if native.repeat(plan_launch, (args,), options) is not MISSED:
        return
    cleanups: Cleanups = []
    if isinstance(kernel, ForeignKernel):
        return run(plan_launch, (kernel._values_of(args),), options)
    compiler = OTHER_COMPILERS.get(type(kernel))
    if compiler and uses_gpu() and compiler.needs_its_own_launcher(kernel):
        return kernel[grid, block, handle or 0, shared](*args)
    if not compiler and (extensions := getattr(kernel, "extensions", None)):
        prepare = [
            functools.partial(extension.prepare_args, stream=handle or 0, retr=cleanups)
            for extension in reversed(extensions)
        ]
        args = tuple(map(functools.partial(_converted, prepare), signature_of(kernel, args), args))
    run_in_python(plan_launch, (args,), options)
    for cleanup in cleanups:
        cleanup()
