"""Compiles with NVRTC and links with nvJitLink, through cuda.core."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from cuda.core import Linker, LinkerOptions, ObjectCode, Program, ProgramOptions
from numba import cuda

from typing_ext.compat import libraries
from typing_ext.compat.dependencies import LinkableCode

from ..runtime.device.architecture import Architecture

Linkable: TypeAlias = str | bytes | ObjectCode | LinkableCode
MOST_BYTES = 16 << 20
_LOADERS = {
    cuda.LTOIR: ObjectCode.from_ltoir,
    cuda.PTXSource: ObjectCode.from_ptx,
    cuda.Cubin: ObjectCode.from_cubin,
    cuda.Fatbin: ObjectCode.from_fatbin,
    cuda.Object: ObjectCode.from_object,
    cuda.Archive: ObjectCode.from_library,
}
_LTOIR_MAGIC = b"\xed\x43\x4e\x7f"


class CompileError(RuntimeError):
    """C++ did not compile or link. The message ends with the `log` of the tool."""

    __module__ = "devkit.cpp"

    def __init__(self, action: str, log: str = "") -> None:
        super().__init__(f"{action}:\n{log}" if log else action)
        self.log = log


def require_source(name: str, source: object) -> str:
    """Return the argument called `name`, after checking that it can be C++ source."""
    if not isinstance(source, str):
        raise TypeError(f"{name} must be C++ in a string, not {type(source).__name__}")
    if len(source) > MOST_BYTES or "\0" in source:
        raise ValueError(f"{name} must be text of at most {MOST_BYTES} characters")
    return source


def linkable(name: str, code: Linkable) -> LinkableCode:
    """Return Numba's wrapper for C++ source, LTO-IR, PTX, or what cuda.core compiled."""
    if isinstance(code, LinkableCode):
        return code
    if isinstance(code, str):
        return cuda.CUSource(require_source(name, code), "linked.cu")
    data = bytes(code.code) if isinstance(code, ObjectCode) else code
    if not isinstance(data, bytes):
        raise TypeError(f"{name} must be C++ source, LTO-IR or PTX, not {type(code).__name__}")
    if data.startswith(_LTOIR_MAGIC):
        return cuda.LTOIR(data)
    if b".target" in data[:4096]:
        return cuda.PTXSource(data)
    raise ValueError(f"{name} is neither LTO-IR nor PTX; C++ source goes in a str")


def _architecture(cc: Architecture) -> str:
    return "sm_" + "".join(map(str, cc))


def compile_source(
    source: str, name: str, cc: Architecture, symbols: Sequence[str] = ()
) -> ObjectCode:
    """Compile C++ to LTO-IR, which knows the mangled names of the expressions in `symbols`."""
    options = ProgramOptions(
        name=name,
        arch=_architecture(cc),
        std="c++17",
        include_path=libraries.header_folders(),
        relocatable_device_code=True,
        link_time_optimization=True,
    )
    program = Program(source, "c++", options)
    try:
        return program.compile("ltoir", name_expressions=tuple(symbols))
    except Exception as error:  # cuda.core's classes for these are private.
        log = str(error).partition("compilation log:")[2].strip() or str(error)
        raise CompileError(f"{name} does not compile", log) from None


def object_code(file: LinkableCode, cc: Architecture) -> ObjectCode:
    """Return a linked file in the form that cuda.core's linker takes, compiling it if it is C++."""
    if isinstance(file, cuda.CUSource):
        text = file.data if isinstance(file.data, str) else file.data.decode()
        return compile_source(text, file.name, cc)
    return _LOADERS[type(file)](file.data.encode() if isinstance(file.data, str) else file.data)


def link(
    name: str,
    objects: Sequence[ObjectCode],
    cc: Architecture,
    output: Literal["cubin", "ptx"] = "cubin",
) -> bytes:
    """Link the objects with link-time optimisation, and return the cubin or its PTX."""
    options = LinkerOptions(
        arch=_architecture(cc), link_time_optimization=True, ptx=output == "ptx" or None
    )
    try:
        return bytes(Linker(*objects, options=options).link(output).code)
    except Exception as error:
        raise CompileError(f"{name} does not link", str(error)) from None
