"""Reading other lanes' registers, for the portable forms of the warp-wide instructions.

A GPU shuffles. The emulator stops the warp once for `post` rather than once for every word.
"""

import numpy as np

from typing_ext.codegen.define import inlined
from typing_ext.core.hints import Vector
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.shared_memory import is_emulated
from typing_ext.threads.shuffles import shuffle
from typing_ext.vectors.classes import vector

_post = ptx("// post $0 $1 $2 $3", None, vector(np.uint64, 4))
_peek = ptx("// peek $0 $1 $2 $3 $4", vector(np.uint64, 4), np.int32)


@inlined
def post(words: Vector) -> None:
    """Offer a uint32x8 to the warp's other lanes. The whole warp must call it."""
    if is_emulated():
        _post(words.view(np.uint64))


@inlined
def peek(words: Vector, lane: int) -> Vector:
    """Return what `lane` posted last. `words` is what this lane posted."""
    if is_emulated():
        return _peek(lane).view(np.uint32)
    return shuffle(words, lane)
