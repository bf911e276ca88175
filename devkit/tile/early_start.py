"""Instructions for a kernel with `starts_early`, which begins while the last one still runs."""

import numpy as np

from typing_ext.codegen.define import DeviceFunction, specialised
from typing_ext.compat import types
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.shared_memory import element_address

# The kernel must call this before it reads or writes global memory.
follow_earlier_kernel = ptx(
    "griddepcontrol.wait; griddepcontrol.launch_dependents;", None, portable=lambda: None, cc=(9, 0)
)
_prefetch = ptx("prefetch.global.L2 [$0];", None, np.int64, portable=lambda address: None)


@specialised
def prefetch(array: types.Type, index: types.Type) -> DeviceFunction:
    """Prefetch an element into the L2, or do nothing if `array` is not an array.

    The L2 sees every write, so this may come before `follow_earlier_kernel`.
    """
    if not isinstance(array, types.Array):
        return lambda: None
    return lambda array, index: _prefetch(element_address(array, index))
