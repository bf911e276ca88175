"""MX arrays, and plain arrays beside them, in safetensors files."""

import contextlib
import json
import operator
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

import ml_dtypes
import numpy as np
from numba import cuda

from typing_ext.compat.kernels import address_of
from typing_ext.compat.workarounds import has_gpu
from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, FLOAT16
from typing_ext.vectors.classes import host_dtype

from ..runtime.arrays import ArrayLike, describe
from ..runtime.arrays.array import HostArray
from ..runtime.arrays.results import to_host
from ..runtime.device import driver
from . import origins
from .array import MXArray
from .formats import ELEMENTS

if TYPE_CHECKING:
    import safetensors
    import torch

_KEY = "devkit.mx"
# The dtypes that every safetensors release reads into NumPy, with their codes in a file.
_CODES = {"bool": "BOOL", "bfloat16": "BF16"}
_CODES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
_CODES |= {
    f"{k}{bits}": f"{k[0].upper()}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
_NARROW = [name for name in ml_dtypes.__all__ if re.match(r"(float|u?int)\d", name)]
_DTYPES = {name: np.dtype(name) for name in (*_CODES, *_NARROW, "complex64", "complex128")}
_DTYPES["complex32"] = host_dtype(COMPLEX[FLOAT16])
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_DTYPE_NAMES[COMPLEX[FLOAT16].dtype] = "complex32"  # This is how torch's is described.


@dataclass(frozen=True)
class _MXEntry:
    """The metadata of an MX array, whose tensors are NAME.data and NAME.scales."""

    format: str
    layout: str
    axis: int
    length: int


@dataclass(frozen=True)
class _PlainEntry:
    """The metadata of a plain array. A dtype with no code is U8, with an extra axis of bytes."""

    dtype: str
    tensor: str


_Entry = _MXEntry | _PlainEntry
_ENTRIES_BY_VERSION: dict[int, list[type[_Entry]]] = {1: [_MXEntry], 2: [_MXEntry, _PlainEntry]}


def _plain_tensor(name: str, value: object) -> tuple[str, HostArray]:
    """Return the name of an array's dtype, and the tensor that stores the array."""
    array = describe(np.asarray(value) if isinstance(value, np.generic) else value)
    if array is None:
        raise TypeError(f"{name!r} must be an MXArray or an array, not {type(value).__name__}")
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not (dtype := _DTYPE_NAMES.get(native)):
        raise DTypeError(f"{name!r} has dtype {array.dtype}, and only numbers can be saved")
    values = to_host(array).astype(native, order="C", copy=False)
    return dtype, values if dtype in _CODES else values[..., None].view(np.uint8)


def _write_whole(
    tensors: dict[str, HostArray], metadata: dict[str, str], path: "str | os.PathLike[str]"
) -> None:
    """Write a draft beside `path`, and then move it there."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file as save_tensors

    target = Path(path).resolve()
    draft = target.parent / f".devkit-{secrets.token_hex(8)}"
    try:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode  # It follows the umask, and the folder's default ACL.
        save_tensors(tensors, draft, metadata)
        if draft.stat().st_mode != mode:  # safetensors has put a private file in its place.
            draft.chmod(mode)
        draft.replace(target)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def save_file(arrays: Mapping[str, MXArray | ArrayLike], path: "str | os.PathLike[str]") -> None:
    """Write named arrays to a safetensors file, which gets the mode that the umask gives.

    `arrays` maps names to `MXArray`s, and to NumPy, Numba, CuPy or torch arrays of numbers. A file
    with a plain array has format version 2, and any other has version 1.

    Raises TypeError for anything else, and OSError if `path` cannot be written. A failure leaves
    what was at `path` as it was.

        dk.mx.save_file({"weight": dk.mx.quantize(w), "bias": bias}, "layer.safetensors")
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"arrays must be a dict of MXArrays or arrays by name, not {type(arrays).__name__}"
        )
    tensors: dict[str, HostArray] = {}
    entries: dict[str, _Entry] = {}
    # MX arrays go first, since their tensors' names are fixed and a plain one's can give way.
    for name, value in sorted(arrays.items(), key=lambda item: not isinstance(item[1], MXArray)):
        if not isinstance(name, str):
            raise TypeError(f"the names of arrays must be text, not {name!r:.60}")
        if isinstance(value, MXArray):
            for part, array in zip(("data", "scales"), value.with_axis(-1).to_numpy(), strict=True):
                tensors[f"{name}.{part}"] = np.ascontiguousarray(array.view(np.uint8))
            entries[name] = _MXEntry(value.format, value.layout, value.axis, value.length)
        else:
            key = name
            while key in tensors or key == "__metadata__":
                key += "_"
            dtype, tensors[key] = _plain_tensor(name, value)
            entries[name] = _PlainEntry(dtype, key)
    version = 2 if any(isinstance(entry, _PlainEntry) for entry in entries.values()) else 1
    header = {"version": version, "arrays": {name: asdict(entries[name]) for name in arrays}}
    _write_whole(tensors, {_KEY: json.dumps(header)}, path)


def _entries(metadata: Mapping[str, str] | None) -> dict[str, _Entry]:
    if not metadata or _KEY not in metadata:
        raise ValueError("it is a safetensors file, but not one that save_file wrote")
    header = json.loads(metadata[_KEY])
    version = header.get("version") if isinstance(header, dict) else None
    if type(version) is not int or version not in _ENTRIES_BY_VERSION:
        raise ValueError(f"it has format version {version!r:.60}, and this devkit reads 1 and 2")
    kinds = {kind: get_type_hints(kind) for kind in _ENTRIES_BY_VERSION[version]}

    def entry(name: str, fields: object) -> _Entry:
        for kind, types in kinds.items():
            if isinstance(fields, dict) and {key: type(v) for key, v in fields.items()} == types:
                return kind(**fields)
        raise ValueError(f"its description of {name!r:.60} is damaged")

    if not isinstance(described := header.get("arrays"), dict):
        raise ValueError("its description of the arrays is damaged")
    return {name: entry(name, fields) for name, fields in described.items()}


def _tensor(file: "safetensors.safe_open", key: str, code: str = "U8") -> HostArray:
    if (found := file.get_slice(key).get_dtype()) != code:
        raise ValueError(f"{key} is {found}, not {code}")
    return file.get_tensor(key)


def _placed(values: HostArray, device: int | None) -> ArrayLike:
    """Return a contiguous array on that GPU. `cuda.to_device` refuses most of ml_dtypes' types."""
    if device is None:
        return values
    with driver.on_device(device):
        made = cuda.device_array(values.shape, values.dtype)
        if values.size:
            driver.copy(address_of(made), values.ctypes.data, values.nbytes, 0)
        return made


def _read_plain(file: "safetensors.safe_open", entry: _PlainEntry) -> HostArray:
    if entry.dtype in _CODES:
        return _tensor(file, entry.tensor, _CODES[entry.dtype])
    if (dtype := _DTYPES.get(entry.dtype)) is None:
        raise ValueError(f"{entry.tensor} has dtype {entry.dtype!r:.60}, which ml_dtypes lacks")
    stored = _tensor(file, entry.tensor)
    if stored.shape[-1:] != (dtype.itemsize,):
        raise ValueError(f"{entry.tensor} has shape {stored.shape}, so it is no {entry.dtype}")
    return stored.view(dtype)[..., 0]


def _read(
    file: "safetensors.safe_open", name: str, entry: _Entry, device: int | None
) -> MXArray | ArrayLike:
    if isinstance(entry, _PlainEntry):
        return _placed(_read_plain(file, entry), device)
    data, scales = (_placed(_tensor(file, f"{name}.{part}"), device) for part in ("data", "scales"))
    q = MXArray(data, scales, **asdict(replace(entry, axis=-1)))
    if device is None and not (element := ELEMENTS[q.format]).is_coded:
        q = replace(q, data=q.data.view(element.dtype))
    q = q.with_axis(entry.axis)
    origins.remember(q.data, q.format, q.length)
    return q


def _device_number(device: "int | str | torch.device | None") -> int | None:
    """Return the number of the GPU that `device` names, or None for the host."""
    if hasattr(device, "__index__"):
        return operator.index(device)  # type: ignore[arg-type]
    name = "cpu" if device is None else str(device).lower()
    if not (named := re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", name)):
        raise ValueError(
            f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, not {device!r}"
        )
    return None if named[1] == "cpu" else int(named[2] or (has_gpu() and driver.device_of(0)))


def load_file(
    path: "str | os.PathLike[str]", device: "int | str | torch.device | None" = None
) -> dict[str, Any]:
    """Return the `MXArray`s and plain arrays that `save_file` wrote, by name and in their order.

    `device` is "cpu", "cuda", "cuda:1", a torch device or a GPU's number. The results are NumPy
    arrays on the host, which is the default, and Numba arrays on a GPU.

    Raises OSError if `path` cannot be opened, and ValueError for a truncated, damaged, foreign or
    newer file, or for a GPU that does not exist.

        layer = dk.mx.load_file("layer.safetensors", "cuda")
        y = dk.matmul(x, layer["weight"].T, dk.bias(layer["bias"]))
    """
    from safetensors import SafetensorError, safe_open

    number = _device_number(device)
    if number is not None and not (has_gpu() and 0 <= number < len(cuda.gpus)):
        raise ValueError(f"device is {device!r}, and there is no such GPU")
    with open(path, "rb"):  # Python's own errors name the file.
        pass
    try:
        with safe_open(path, "numpy") as file:
            entries = _entries(file.metadata())
            return {name: _read(file, name, entry, number) for name, entry in entries.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load MX arrays from {path}: {error}") from None
