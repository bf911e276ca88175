"""What is installed, what is missing, and how to get it."""

import difflib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

import numpy as np
from cuda import pathfinder
from numba import cuda

from typing_ext.codegen.asm import OLDEST_ARCHITECTURE
from typing_ext.compat.workarounds import has_gpu

from .. import __version__, environment
from ..cache import store
from ..epilogs.activations import relu
from ..epilogs.apply import apply
from ..runtime.device.target import uses_gpu

_NEEDED = "numba-cuda", "numba", "llvmlite", "numpy", "ml_dtypes", "cuda-core", "cuda-bindings"
_OPTIONAL = "torch", "cupy-cuda13x", "cupy-cuda12x", "scipy"
_TOOLKIT_FIX = "pip install 'numba-devkit[cu13]', or [cu12] for a driver of CUDA 12"


class Check(NamedTuple):
    """One line of the report. Its `fix` is only advice, unless the check has failed."""

    subject: str
    state: str
    fix: str = ""
    has_failed: bool = False


def _packages() -> Iterator[Check]:
    yield Check("devkit", __version__)
    yield Check("Python", f"{platform.python_version()} on {sys.platform}")
    for name in (*_NEEDED, *_OPTIONAL):
        for found in list(metadata.distributions(name=name))[:1]:
            yield Check(name, found.version)


def _variables() -> Iterator[Check]:
    known = environment.VARIABLES
    for name in environment.names_in_use():
        if name not in known:
            (nearest,) = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
            yield Check(name, "is not a variable of devkit's", f"the nearest is {nearest}")
            continue
        try:
            known[name].read()
        except ValueError as error:
            yield Check(name, str(error), has_failed=True)
        else:
            yield Check(name, os.environ[name])


def _compilers() -> Iterator[Check]:
    for name in ("nvvm", "nvJitLink", "nvrtc"):
        try:
            yield Check(name, pathfinder.load_nvidia_dynamic_lib(name).abs_path or "loaded")
        except pathfinder.DynamicLibNotFoundError:
            yield Check(name, "not found", _TOOLKIT_FIX, has_failed=True)


def _devices() -> Iterator[Check]:
    if not has_gpu():
        fix = "for a GPU, install NVIDIA's driver, and check nvidia-smi and CUDA_VISIBLE_DEVICES"
        yield Check("GPU", "none, so kernels run on the CPU emulator", fix)
        return
    yield Check("driver", "CUDA {}.{}".format(*cuda.driver.driver.get_version()))
    for device in cuda.gpus:
        major, minor = device.compute_capability
        is_old = 10 * major + minor < OLDEST_ARCHITECTURE
        fix = "devkit needs sm_75 or later; DEVKIT_DEVICE=cpu runs the emulator" * is_old
        yield Check(f"GPU {device.id}", f"{device.name}, sm_{major}{minor}", fix, is_old)


def _plugin() -> Iterator[Check]:
    chosen = os.environ.get("NUMBA_CUDA_MEMORY_MANAGER", "default")
    fix = "for devkit's, set NUMBA_CUDA_MEMORY_MANAGER=devkit.memory or call dk.memory.install()"
    yield Check("allocator", chosen, "" if chosen == "devkit.memory" else fix)


def _cache() -> Iterator[Check]:
    folder = store.directory()
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not store.size_cap():
        yield Check("cache", "off", "unset DEVKIT_CACHE_SIZE, and kernels compile only once")
    elif nearest.is_dir() and os.access(nearest, os.W_OK):
        yield Check("cache", f"{folder}, {len(store.listing())} entries")
    else:
        yield Check(
            "cache", f"cannot write to {folder}", "set DEVKIT_CACHE_DIR to a folder of yours"
        )


def _trial() -> Iterator[Check]:
    result = apply(np.array([-1, 2], np.float16), relu).tolist()
    if result != [0, 2]:
        raise RuntimeError(f"relu of [-1, 2] gave {result}")
    yield Check("a kernel", f"runs on the {'GPU' if uses_gpu() else 'emulator'}")


_CHECKS: dict[str, Callable[[], Iterator[Check]]] = {
    "packages": _packages,
    "variables": _variables,
    "compilers": _compilers,
    "GPU": _devices,
    "allocator": _plugin,
    "cache": _cache,
    "a kernel": _trial,
}


def checks() -> Iterator[Check]:
    """Yield the report's lines. A check that raises becomes a failed line, and the rest go on."""
    for subject, run in _CHECKS.items():
        try:
            yield from run()
        except Exception as error:  # The other checks may show its cause.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            fix = "" if "DEVKIT_" in reason else f"the toolkit must suit the driver: {_TOOLKIT_FIX}"
            yield Check(subject, reason, fix, has_failed=True)
