"""Compiling a kernel once more, to find which of the user's lines each instruction comes from."""

import os
import re
from dataclasses import dataclass, replace

from cuda.bindings import nvvm

from typing_ext.compat import CUDADispatcher, assembly, kernels
from typing_ext.compat.kernel_code import ir_modules

from ..cache.origins import Origin, origin_of_file
from ..runtime.launch.signatures import Signature
from .instructions import Instruction, Place, instructions

# For huge arguments, these functions of libdevice take a path through float64, local memory and a
# table. No line of the user's can change that, so the trace leaves them as calls.
_REDUCES_ITS_ARGUMENT = re.compile(r'(@"?)__nv_((?:sin|cos|tan|sincos|[jy][01n])f?\b)')
_FASTMATH = "-ftz=1", "-fma=1", "-prec-div=0", "-prec-sqrt=0"


@dataclass(frozen=True)
class Trace:
    """A kernel's instructions, and the typed steps of its Python and of all that it calls.

    `lines` are those of the kernel's own body. Instructions of a device function that has no line
    information count for the line that calls it.
    """

    code: list[Instruction]
    steps: list[assembly.Step]
    parameters: Signature
    start: Place
    lines: frozenset[Place]

    @property
    def users_steps(self) -> list[assembly.Step]:
        return [step for step in self.steps if _is_users(step.file, self.start[0])]


def _is_users(file: str, kernels_file: str) -> bool:
    """Return whether the kernel's author can edit a file, which an installed library's is not."""
    is_beside_the_kernel = os.path.dirname(file) == os.path.dirname(kernels_file)
    return is_beside_the_kernel or origin_of_file(file) is Origin.USER


def _ptx(modules: list[str], options: list[str]) -> str:
    program = nvvm.create_program()
    try:
        for module in modules:
            text = _REDUCES_ITS_ARGUMENT.sub(r"\1opaque_\2", module).encode()
            nvvm.add_module_to_program(program, text, len(text), "kernel")
        libdevice = kernels.libdevice_bitcode()
        nvvm.lazy_add_module_to_program(program, libdevice, len(libdevice), "libdevice")
        nvvm.compile_program(program, len(options), options)
        result = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, result)
        return result.decode()
    finally:
        nvvm.destroy_program(program)


def trace(kernel: CUDADispatcher, parameters: Signature, cc: kernels.Architecture) -> Trace:
    given, body = kernel.targetoptions, kernel.py_func.__code__
    lowered = assembly.lower_as_kernel(kernel, parameters, cc, lines=True)
    options = [f"-arch=compute_{''.join(map(str, cc))}", f"-opt={3 if given.get('opt') else 0}"]
    options += _FASTMATH if given.get("fastmath") else ()
    modules = ir_modules(lowered.library)
    if given.get("debug"):  # NVVM takes only one module with debug information at a time.
        ptxs = [_ptx([module], [*options, "-g"]) for module in modules]
    else:
        ptxs = [_ptx(modules, options)]
    file = body.co_filename
    lines = frozenset((file, line) for *_, line in body.co_lines() if line)
    # What Numba sets up, such as a local array's zeros, has the line of the `def`.
    first = min((line for _, line in lines if line > body.co_firstlineno), default=0)
    header = {(file, line) for line in range(body.co_firstlineno, first)}
    code = [
        replace(step, place=None) if step.place in header else step
        for ptx in ptxs
        for step in instructions(ptx, lambda other: _is_users(other, file))
    ]
    steps = list(assembly.typed_steps(lowered))
    return Trace(code, steps, parameters, (file, body.co_firstlineno), lines)
