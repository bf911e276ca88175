"""Following `torch.autocast`, in the calls that no earlier release accepted."""

import torch

from .trees import Arguments


@torch.compiler.assume_constant_result
def _runs_in_float32(name: str, device: str) -> bool:
    """Return whether autocast widens torch's own function of that name, on that kind of device."""
    own = "softmax.int" if name == "softmax" else name
    key = "AutocastCUDA" if device == "cuda" else "AutocastCPU"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{own}", key))


def _is_eligible(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16, torch.float32)


def following_autocast(name: str, given: Arguments, records: bool) -> Arguments:
    """Return the arguments with autocast's types, if the call records or mixes types."""
    if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
        return given
    names = [key for key in ("a", "b", "x") if _is_eligible(given.get(key))]
    if not names or not torch.is_autocast_enabled(device := given[names[0]].device.type):
        return given
    if name == "matmul":
        is_mixed = len(names) == 2 and given["a"].dtype != given["b"].dtype
        dtype = torch.get_autocast_dtype(device)
        return {**given, **{key: given[key].to(dtype) for key in names if records or is_mixed}}
    is_row = name in ("rms_norm", "layer_norm", "softmax")
    if records and is_row and given.get("dtype") is None and _runs_in_float32(name, device):
        return {**given, "dtype": torch.float32}
    return given
