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
    function: object  # the function being typed, until that has been tried in a simpler form


class KernelShapeError(KernelTypeError, ValueError):
    """An array's shape is wrong in a way that already shows in its type."""


class NotConstantError(KernelTypeError):
    """An argument that must be constant, which the message calls `need`, is not a literal.

    `language/constants.py` then looks for its value, or else for the `culprit` that varies.
    """

    culprit: object

    def __init__(self, need: str, varying: str = "") -> None:
        self.need = need
        reason = f", and `{varying}` is not" * bool(varying.strip("."))
        super().__init__(
            f"{need} must be known when the kernel compiles{reason}{_line_being_compiled()}"
        )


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
        # Reading a frame's locals keeps them alive, so the user's own frames are left alone.
        is_a_pass = (
            frame.f_code.co_varnames[:1] == ("self",) and "numba" in frame.f_code.co_filename
        )
        location = getattr(frame.f_locals.get("self"), "loc", None) if is_a_pass else None
        file = getattr(location, "filename", None)
        if location and isinstance(file, str) and not is_library_file(file):
            return f" ({file}, line {location.line})"
        frame = frame.f_back
    return ""


class DTypeError(TypeError, ValueError):
    """An array or option has a dtype that the operation does not take."""
