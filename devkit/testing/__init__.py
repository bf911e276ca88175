"""Running unchanged Numba programs on the CPU emulator.

With `pytest_plugins = ["devkit.testing"]` in conftest.py, tests can ask for `devkit_emulator`.
"""

import contextlib
import sys
from collections.abc import Iterator

__all__ = ["devkit_emulator", "emulated"]


@contextlib.contextmanager
def emulated() -> Iterator[None]:
    """Make the CPU emulator Numba's only device, in every thread, whether or not there is a GPU.

    Inside the block, `kernel[grid, block](...)`, device arrays, streams, events, CUDA ufuncs and
    device queries work as they do on a GPU, and so do devkit's own operations. Blocks may nest.
    Device arrays that were made inside can still be copied to the host afterwards.

    Returns:
        A context manager, which also serves as a decorator.

    Raises:
        EmulatorError: From a launch, if the kernel faults or uses what only a GPU can run.

    Example:
        >>> with emulated():
        ...     x = cuda.to_device(np.float32([1, 2]))
        ...     double[1, 2](x)
    """
    from .stand_ins import emulation  # A test run that never emulates need not load the emulator.

    with emulation:
        yield


def devkit_emulator() -> Iterator[None]:
    """Run a test inside `emulated()`. This is a pytest fixture, and its value is None.

    Example:
        >>> def test_double(devkit_emulator):
        ...     double[1, 2](np.float32([1, 2]))
    """
    with emulated():
        yield


if "pytest" in sys.modules:
    devkit_emulator = sys.modules["pytest"].fixture(devkit_emulator)
