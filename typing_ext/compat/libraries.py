"""Code that crosses between Numba and a C++ compiler."""

from collections.abc import Callable
from pathlib import Path

from cuda import pathfinder
from numba import cuda
from numba.cuda.core.base import BaseContext
from numba.cuda.cuda_paths import get_cuda_paths
from numba.cuda.cudadrv import nvrtc

from .dependencies import LinkableCode, include_paths
from .kernels import Architecture, entry_function, lower


def header_folders() -> list[str]:
    """Return the folders in which Numba's own C++ compiles look for headers."""
    own = Path(cuda.__file__).parent / "include" / str(nvrtc._get_nvrtc_version()[0])
    toolkit = get_cuda_paths()["include_dir"].info, pathfinder.find_nvidia_header_directory("cccl")
    return [str(folder) for folder in (own, *toolkit, *include_paths()) if folder]


def link_with(context: BaseContext, file: LinkableCode | str) -> None:
    """Link `file` into every kernel that calls the function being lowered."""
    context.active_code_library.add_linking_file(file)


def compile_beside(
    define: Callable[[], object], cc: Architecture, output: str
) -> tuple[bytes, list[LinkableCode]]:
    """Compile the functions that the device function `define` adds to its caller's module.

    Returns their LTO-IR or PTX, as `output` says, and the files that they must be linked with.
    """
    lowered = lower(cuda.jit(lambda: define()), (), cc)
    entry_function(lowered).linkage = "internal"
    library = lowered.library
    code = library.get_ltoir(cc) if output == "ltoir" else library.get_asm_str(cc).encode()
    return bytes(code), list(map(LinkableCode.from_path_or_obj, library._linking_files))
