"""Both ways between Python device code and CUDA C++."""

from .compiler import CompileError
from .exported import Code, compile
from .imported import function
from .kernels import Kernel, kernel
from .prototypes import pointer

__all__ = ["Code", "CompileError", "Kernel", "compile", "function", "kernel", "pointer"]
