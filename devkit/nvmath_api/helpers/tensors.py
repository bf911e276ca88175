"""The check that every helper starts with."""

import sys
from typing import Any

from ...runtime.arrays import derives_from


def torch_of(name: str, value: object) -> Any:
    """Return the module torch, after checking that the argument is one of its tensors."""
    if not derives_from(type(value), "torch", "Tensor"):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    return sys.modules["torch"]
