"""Lets CUDA C++ call Python device functions, and Python kernels call CUDA C++."""

from .compiler import CompileError
from .exported import Code, compile
from .imported import function
from .kernels import Kernel, kernel
from .prototypes import pointer

__all__ = ["Code", "CompileError", "Kernel", "compile", "function", "kernel", "pointer"]
