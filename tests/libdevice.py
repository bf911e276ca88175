"""Running libdevice's own code on the emulator, which otherwise takes the host's libm for it."""

import contextlib
from unittest import mock

from llvmlite import ir
from numba.cuda.cudadrv import nvrtc

from devkit.emulator import definitions
from typing_ext.codegen.models import struct_of
from typing_ext.codegen.registers import join, split
from typing_ext.codegen.softfloat import I32, I64

CUDA_VERSION = nvrtc._get_nvrtc_version()
IS_CUDA_12 = CUDA_VERSION[0] == 12


def _multiply_add(builder, *words):
    a, b, *c = (builder.zext(word, ir.IntType(2 * word.type.width)) for word in words)
    return builder.add(builder.mul(a, b), c[0]) if c else builder.mul(a, b)


# The reduction of a huge angle does double-word arithmetic in PTX, known here by a piece of each.
_DOUBLE_WORDS = {
    ":: =r,=r,r,r,r": (I32, 3, _multiply_add),
    "mul.hi.u32": (I64, 2, _multiply_add),
    "madc.lo.cc.u32": (I64, 3, _multiply_add),
    "add.cc.u32": (I64, 4, lambda b, *words: b.add(join(b, words[:2]), join(b, words[2:]))),
    "sub.cc.u32": (I64, 4, lambda b, *words: b.sub(join(b, words[:2]), join(b, words[2:]))),
}


@contextlib.contextmanager
def libdevice_itself():
    """Link libdevice into the kernels that the emulator compiles in this context."""
    usual = definitions.lookup

    def lookup(name):
        # In 12 and 13.0, but not in 13.5, pow shifts by 64 or more, which only PTX defines.
        if CUDA_VERSION < (13, 5) and name == "__nv_pow":
            return usual(name)
        for piece, (word, arity, emit) in _DOUBLE_WORDS.items():
            if piece in name:
                return definitions.Definition(
                    ir.LiteralStructType([word] * 2),
                    [word] * arity,
                    lambda b, *words, emit=emit: struct_of(b, split(b, emit(b, *words), 2)),
                )
        return None if name.startswith("__nv_") else usual(name)

    with mock.patch.object(definitions, "lookup", lookup):
        yield
