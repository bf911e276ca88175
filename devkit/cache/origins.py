"""Tells whose code a file holds, and stamps each compiler and library behind a cubin."""

import enum
import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from types import ModuleType

import llvmlite
import ml_dtypes
import numba
import numba_cuda
import numpy as np
from cuda import bindings, core, pathfinder

from typing_ext.compat import dependencies

_OURS = tuple(Path(__file__).parents[2] / package for package in ("devkit", "typing_ext"))
_VERSIONED = numba, numba_cuda, llvmlite, np, ml_dtypes, bindings, core
_IMPORTED_AT = time.time()


class Uncacheable(Exception):
    """Something may reach the compiled code that no key can stand for."""


class Origin(enum.Enum):
    """Whose code something is.

    KNOWN code is that of Python, devkit, Numba and their dependencies. Every key holds its
    versions, so a function or class of it is identified by its name.
    """

    KNOWN, INSTALLED, USER = range(3)


def _prefixes(*folders: Path) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)


_KNOWN = "<frozen", *_prefixes(*_OURS, *(Path(p.__file__ or "").parent for p in _VERSIONED))


@functools.cache
def origin_of_file(file: str) -> Origin:
    if file.startswith(_KNOWN):
        return Origin.KNOWN
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Origin.INSTALLED
    return Origin.KNOWN if file.startswith(_prefixes(Path(os.__file__).parent)) else Origin.USER


def origin_of_module(module: ModuleType) -> Origin:
    if file := vars(module).get("__file__"):
        return origin_of_file(file)
    if folders := list(vars(module).get("__path__") or ()):  # a namespace package
        return max((origin_of_file(os.path.join(f, "")) for f in folders), key=lambda o: o.value)
    return Origin.KNOWN if module.__name__ in sys.builtin_module_names else Origin.USER


def origin_of_class(kind: type) -> Origin:
    module = sys.modules.get(kind.__module__)
    return origin_of_module(module) if module else Origin.USER


def stamp(file: str | Path) -> tuple[str, int, int]:
    """Return a file's path, size and time of modification."""
    status = os.stat(file)
    return str(file), status.st_size, status.st_mtime_ns


def stamp_of_module(name: str) -> tuple[str, int, int] | None:
    """Return the stamp of a module's file, or None if it has none or its version is in the key."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return stamp(file) if file and origin_of_file(file) is not Origin.KNOWN else None


@functools.cache
def _own_source() -> str:
    digest = hashlib.sha256()
    for file in sorted(file for folder in _OURS for file in folder.rglob("*.py")):
        if _IMPORTED_AT < file.stat().st_mtime <= time.time():
            raise Uncacheable(f"{file} changed after it may have been imported")
        digest.update(file.read_bytes())
    return digest.hexdigest()


@functools.cache
def _compilers() -> list[object]:
    """Return stamps of the CUDA compilers' files.

    Asking NVVM and NVRTC for versions would load them, which takes longer than a warm start.
    """
    libdevice = Path(dependencies.libdevice_path())
    folders = [libdevice.parents[1] / "lib64"]
    if linker := pathfinder.load_nvidia_dynamic_lib("nvJitLink").abs_path:
        folders.append(Path(linker).parent)
    files = [libdevice, *(file for folder in folders for file in folder.glob("*nv[vrJ]*"))]
    wheels = [
        wheel.name
        for folder in map(Path, sys.path)
        if folder.name.endswith("-packages")
        for wheel in folder.glob("nvidia_*.dist-info")
    ]
    return [*sorted(map(stamp, files)), *sorted(wheels)]


def environment() -> str:
    """Describe everything outside a kernel and its architecture that decides its code."""
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("NUMBA_") and name != "NUMBA_CUDA_MEMORY_MANAGER"
    }
    versions = [sys.version, sys.flags.optimize, *(p.__version__ for p in _VERSIONED)]
    try:
        return repr((_own_source(), versions, _compilers(), dependencies.settings(), variables))
    except (OSError, pathfinder.DynamicLibNotFoundError) as error:
        raise Uncacheable(str(error)) from None
