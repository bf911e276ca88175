"""MX arrays in safetensors files."""

import json
import operator
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import cuda

from typing_ext.compat.workarounds import has_gpu

from ..runtime.device import driver
from . import origins
from .array import MXArray
from .formats import ELEMENTS

if TYPE_CHECKING:
    import safetensors
    import torch

VERSION = 1
_KEY = "devkit.mx"
_FIELDS = {"format": str, "layout": str, "axis": int, "length": int}


def save_file(arrays: Mapping[str, MXArray], path: "str | os.PathLike[str]") -> None:
    """Write named `MXArray`s. A failure leaves what was at `path` as it was."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file as save_tensors

    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a dict of MXArrays by name, not {type(arrays).__name__}")
    tensors, described = {}, {}
    for name, q in arrays.items():
        if not (isinstance(name, str) and isinstance(q, MXArray)):
            raise TypeError(f"arrays must map text to MXArrays, not {name!r} to {type(q).__name__}")
        for part, array in zip(("data", "scales"), q.with_axis(-1).to_numpy(), strict=True):
            tensors[f"{name}.{part}"] = np.ascontiguousarray(array.view(np.uint8))
        described[name] = {field: getattr(q, field) for field in _FIELDS}
    metadata = {_KEY: json.dumps({"version": VERSION, "arrays": described})}
    target = Path(path).resolve()
    draft = target.with_name(f".devkit-{secrets.token_hex(8)}")
    try:
        save_tensors(tensors, draft, metadata)
        draft.replace(target)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def _described(metadata: Mapping[str, str] | None) -> dict[str, dict[str, Any]]:
    if not metadata or _KEY not in metadata:
        raise ValueError("it is a safetensors file, but not one that save_file wrote")
    header = json.loads(metadata[_KEY])
    version = header.get("version") if isinstance(header, dict) else None
    if version != VERSION:
        raise ValueError(f"it has format version {version!r}, and this devkit reads {VERSION}")
    described = header.get("arrays")
    if not isinstance(described, dict) or not all(
        isinstance(fields, dict) and {name: type(v) for name, v in fields.items()} == _FIELDS
        for fields in described.values()
    ):
        raise ValueError("its description of the arrays is damaged")
    return described


def _read(
    file: "safetensors.safe_open", name: str, fields: dict[str, Any], device: int | None
) -> MXArray:
    parts = []
    for key in (f"{name}.data", f"{name}.scales"):
        if (dtype := file.get_slice(key).get_dtype()) != "U8":
            raise ValueError(f"{key} is {dtype}, not U8")
        parts.append(file.get_tensor(key))
    if device is not None:
        with driver.on_device(device):
            parts = list(map(cuda.to_device, parts))
    q = MXArray(parts[0], parts[1], fields["format"], fields["layout"], -1, fields["length"])
    if device is None and not (element := ELEMENTS[q.format]).is_coded:
        q = replace(q, data=q.data.view(element.dtype))
    q = q.with_axis(fields["axis"])
    origins.remember(q.data, q.format, q.length)
    return q


def _device_number(device: "int | str | torch.device | None") -> int | None:
    """Return the number of the GPU that `device` names, or None for the host."""
    if hasattr(device, "__index__"):
        return operator.index(device)  # type: ignore[arg-type]
    named = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", "cpu" if device is None else str(device))
    if not named:
        raise ValueError(
            f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, not {device!r}"
        )
    return None if named[0] == "cpu" else int(named[1] or (has_gpu() and driver.device_of(0)))


def load_file(
    path: "str | os.PathLike[str]", device: "int | str | torch.device | None" = None
) -> dict[str, MXArray]:
    """Return what `save_file` wrote, in NumPy arrays, or in Numba's on the GPU that `device` names.

    `device` is "cpu", "cuda", "cuda:1", a torch device or a GPU's number. Raises ValueError for a
    damaged file.
    """
    from safetensors import SafetensorError, safe_open

    number = _device_number(device)
    if number is not None and not (has_gpu() and 0 <= number < len(cuda.gpus)):
        raise ValueError(f"device is {device!r}, and there is no such GPU")
    with open(path, "rb"):  # Python's own errors name the file.
        pass
    try:
        with safe_open(path, "numpy") as file:
            described = _described(file.metadata())
            return {name: _read(file, name, fields, number) for name, fields in described.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load MX arrays from {path}: {error}") from None
