"""For a kernel with `starts_early`, which is launched while the one before it still runs."""

from typing import Any

import numpy as np

from typing_ext.codegen.define import specialised
from typing_ext.compat import types
from typing_ext.language.inline_ptx import ptx
from typing_ext.memory.shared_memory import element_address

# It must call this before it reads or writes global memory.
follow_earlier_kernel = ptx(
    "griddepcontrol.wait; griddepcontrol.launch_dependents;", None, portable=lambda: None, cc=(9, 0)
)
_prefetch = ptx("prefetch.global.L2 [$0];", None, np.int64, portable=lambda address: None)


@specialised
def prefetch(array: Any, index: Any) -> Any:
    """Into the L2, which sees every write, so it may come first. What is no array is skipped."""
    if not isinstance(array, types.Array):
        return lambda: None
    return lambda array, index: _prefetch(element_address(array, index))
