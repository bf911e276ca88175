"""Whose code a file holds, and a stamp for each compiler and library behind a cubin."""

import enum
import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any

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
    """Every key holds the versions of KNOWN code, so there a name stands for the rest."""

    KNOWN, INSTALLED, USER = range(3)


def _prefixes(*folders: Any) -> tuple[str, ...]:
    return tuple(os.path.join(folder, "") for folder in folders)


_KNOWN = "<frozen", *_prefixes(*_OURS, *(Path(p.__file__ or "").parent for p in _VERSIONED))


@functools.cache
def origin_of_file(file: str) -> Origin:
    if file.startswith(_KNOWN):
        return Origin.KNOWN
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Origin.INSTALLED
    return Origin.KNOWN if file.startswith(_prefixes(Path(os.__file__).parent)) else Origin.USER


def origin_of_module(module: Any) -> Origin:
    if file := vars(module).get("__file__"):
        return origin_of_file(file)
    return Origin.KNOWN if module.__name__ in sys.builtin_module_names else Origin.USER


def stamp(file: Any) -> tuple[str, int, int]:
    status = os.stat(file)
    return str(file), status.st_size, status.st_mtime_ns


@functools.cache
def _own_source() -> str:
    digest = hashlib.sha256()
    for file in sorted(file for folder in _OURS for file in folder.rglob("*.py")):
        if _IMPORTED_AT < file.stat().st_mtime <= time.time():
            raise Uncacheable(f"{file} changed after it may have been imported")
        digest.update(file.read_bytes())
    return digest.hexdigest()


@functools.cache
def _compilers() -> list[Any]:
    """Asking NVVM and NVRTC would load them, which takes longer than the rest of a warm start."""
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
    return sorted(map(stamp, files)) + sorted(wheels)


def environment() -> str:
    """Everything outside a kernel and its architecture that decides its code."""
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
