"""Compile errors in the user's terms."""

import sys
from pathlib import Path
from types import FrameType

import numba
from numba import cuda

_LIBRARIES = [Path(__file__).parents[2] / package for package in ("typing_ext", "devkit")]
_LIBRARIES += [Path(package.__file__).parent for package in (numba, cuda)]


class KernelTypeError(TypeError):
    """A kernel uses devkit's types or functions wrongly.

    This is not one of Numba's errors, because Numba buries those in a list of every overload that
    it tried.
    """

    __module__ = "devkit"


class KernelShapeError(KernelTypeError, ValueError):
    """An array's shape is wrong in a way that already shows in its type."""


def refuse(message: str, kind: type[KernelTypeError] = KernelTypeError) -> KernelTypeError:
    """Return an error to raise while compiling, which names the kernel's line that caused it."""
    return kind(message + _line_being_compiled())


def is_library_file(file: str) -> bool:
    """Return whether a source file is devkit's or Numba's."""
    return any(Path(file).is_relative_to(library) for library in _LIBRARIES)


def _line_being_compiled() -> str:
    # Numba hands no location to typing templates; its passes further up the stack hold one.
    frame: FrameType | None = sys._getframe()
    while frame:
        location = getattr(frame.f_locals.get("self"), "loc", None)
        file = getattr(location, "filename", None)
        if location and file and not is_library_file(file):
            return f" ({file}, line {location.line})"
        frame = frame.f_back
    return ""


class DTypeError(TypeError, ValueError):
    """An array or option has a dtype that the operation does not take."""
