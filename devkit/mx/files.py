"""MX arrays, and plain arrays beside them, in safetensors files."""

import contextlib
import functools
import json
import os
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

import ml_dtypes
import numpy as np

from typing_ext.core.errors import DTypeError
from typing_ext.core.formats import COMPLEX, FLOAT16
from typing_ext.vectors.classes import host_dtype

from ..runtime.arrays import ArrayLike, describe, require
from ..runtime.arrays.array import HostArray
from ..runtime.arrays.results import to_host
from .array import MXArray
from .formats import Fields, block_shape, scheme_of
from .placement import Device, gpu_of, placed, placed_blocks

if TYPE_CHECKING:
    import safetensors

KEY = "devkit.mx"
# The dtypes that every safetensors release reads into NumPy, with their codes in a file.
CODES = {"bool": "BOOL", "bfloat16": "BF16"}
CODES |= {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
CODES |= {
    f"{k}{bits}": f"{k[0].upper()}{bits}" for k in ("int", "uint") for bits in (8, 16, 32, 64)
}
_NARROW = [name for name in ml_dtypes.__all__ if re.match(r"(float|u?int)\d", name)]
_DTYPES = {name: np.dtype(name) for name in (*CODES, *_NARROW, "complex64", "complex128")}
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

    @property
    def fields(self) -> Fields:
        return Fields(*astuple(self))


@dataclass(frozen=True)
class _ScaledEntry(_MXEntry):
    """The entry of a block FP8 array, or of an NVFP4 one, which also has NAME.tensor_scale."""

    block_rows: int
    block_length: int

    @property
    def fields(self) -> Fields:
        format, layout, axis, length, *block = astuple(self)
        return Fields(format, layout, axis, length, block_shape(block))


@dataclass(frozen=True)
class PlainEntry:
    """The metadata of a plain array. A dtype with no code is U8, with an extra axis of bytes."""

    dtype: str
    tensor: str


Entry = _MXEntry | PlainEntry
_ENTRIES_BY_VERSION: dict[int, list[type[Entry]]] = {
    1: [_MXEntry],
    2: [_MXEntry, PlainEntry],
    3: [_MXEntry, PlainEntry, _ScaledEntry],
}
Fetch = Callable[[str, str], HostArray]


def _plain_tensor(name: str, value: object) -> tuple[str, HostArray]:
    """Return the name of an array's dtype, and the tensor that stores the array."""
    array = describe(np.asarray(value) if isinstance(value, np.generic) else value)
    if array is None:
        raise TypeError(f"{name!r} must be an MXArray or an array, not {type(value).__name__}")
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not (dtype := _DTYPE_NAMES.get(native)):
        raise DTypeError(f"{name!r} has dtype {array.dtype}, and only numbers can be saved")
    values = to_host(array).astype(native, order="C", copy=False)
    return dtype, values if dtype in CODES else values[..., None].view(np.uint8)


def _quantized_tensors(q: MXArray) -> tuple[Entry, dict[str, HostArray]]:
    scheme, (data, scales) = q._scheme, q.with_axis(-1).to_numpy()
    parts = {"data": data.view(np.uint8), "scales": scales.view(scheme.held_scale.dtype)}
    if scheme.has_tensor_scale:
        parts["tensor_scale"] = to_host(require("tensor_scale", q.tensor_scale))
    fields = q.format, q.layout, q.axis, q.length
    entry = _MXEntry(*fields) if scheme.is_mx else _ScaledEntry(*fields, scheme.rows, scheme.length)
    return entry, parts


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

    `arrays` maps names to `MXArray`s, and to NumPy, Numba, CuPy or torch arrays of numbers. The
    file has the lowest format version that holds them: 1 for MX, 2 with a plain array, and 3 with
    NVFP4 or block FP8.

    Raises TypeError for anything else, and OSError if `path` cannot be written. A failure leaves
    what was at `path` as it was.

        dk.mx.save_file({"weight": dk.mx.quantize(w), "bias": bias}, "layer.safetensors")
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"arrays must be a dict of MXArrays or arrays by name, not {type(arrays).__name__}"
        )
    tensors: dict[str, HostArray] = {}
    entries: dict[str, Entry] = {}
    # MX arrays go first, since their tensors' names are fixed and a plain one's can give way.
    for name, value in sorted(arrays.items(), key=lambda item: not isinstance(item[1], MXArray)):
        if not isinstance(name, str):
            raise TypeError(f"the names of arrays must be text, not {name!r:.60}")
        if isinstance(value, MXArray):
            entries[name], parts = _quantized_tensors(value)
            tensors |= {f"{name}.{part}": np.ascontiguousarray(x) for part, x in parts.items()}
        else:
            key = name
            while key in tensors or key == "__metadata__":
                key += "_"
            dtype, tensors[key] = _plain_tensor(name, value)
            entries[name] = PlainEntry(dtype, key)
    kinds = set(map(type, entries.values()))
    version = min(number for number, known in _ENTRIES_BY_VERSION.items() if kinds <= set(known))
    header = {"version": version, "arrays": {name: asdict(entries[name]) for name in arrays}}
    _write_whole(tensors, {KEY: json.dumps(header)}, path)


def entries_in(metadata: Mapping[str, str] | None) -> dict[str, Entry]:
    if not metadata or KEY not in metadata:
        raise ValueError("it is a safetensors file, but not one that save_file wrote")
    header = json.loads(metadata[KEY])
    version = header.get("version") if isinstance(header, dict) else None
    if type(version) is not int or version not in _ENTRIES_BY_VERSION:
        raise ValueError(f"it has format version {version!r:.60}, and this devkit reads 1 to 3")
    kinds = {kind: get_type_hints(kind) for kind in _ENTRIES_BY_VERSION[version]}

    def entry(name: str, fields: object) -> Entry:
        for kind, types in kinds.items():
            if isinstance(fields, dict) and {key: type(v) for key, v in fields.items()} == types:
                return kind(**fields)
        raise ValueError(f"its description of {name!r:.60} is damaged")

    if not isinstance(described := header.get("arrays"), dict):
        raise ValueError("its description of the arrays is damaged")
    return {name: entry(name, fields) for name, fields in described.items()}


def _read_plain(fetch: Fetch, entry: PlainEntry) -> HostArray:
    if entry.dtype in CODES:
        return fetch(entry.tensor, CODES[entry.dtype])
    if (dtype := _DTYPES.get(entry.dtype)) is None:
        raise ValueError(f"{entry.tensor} has dtype {entry.dtype!r:.60}, which ml_dtypes lacks")
    stored = fetch(entry.tensor, "U8")
    if stored.shape[-1:] != (dtype.itemsize,):
        raise ValueError(f"{entry.tensor} has shape {stored.shape}, so it is no {entry.dtype}")
    return stored.view(dtype)[..., 0]


def read_entry(fetch: Fetch, name: str, entry: Entry, device: int | None) -> MXArray | ArrayLike:
    """Return one of a file's arrays. `fetch(tensor, code)` reads a tensor that has that dtype."""
    if isinstance(entry, PlainEntry):
        return placed(_read_plain(fetch, entry), device)
    scheme = scheme_of(entry.fields.format, entry.fields.block)
    scales = fetch(f"{name}.scales", CODES[scheme.held_scale.dtype.name])
    outer = fetch(f"{name}.tensor_scale", "F32") if scheme.has_tensor_scale else None
    return placed_blocks(entry.fields, fetch(f"{name}.data", "U8"), scales, outer, device)


def _tensor(file: "safetensors.safe_open", key: str, code: str) -> HostArray:
    if (found := file.get_slice(key).get_dtype()) != code:
        raise ValueError(f"{key} is {found}, not {code}")
    return file.get_tensor(key)


def load_file(path: "str | os.PathLike[str]", device: Device = None) -> dict[str, Any]:
    """Return the `MXArray`s and plain arrays that `save_file` wrote, by name and in their order.

    `device` is "cpu", "cuda", "cuda:1", a torch device or a GPU's number. The results are NumPy
    arrays on the host, which is the default, and Numba arrays on a GPU.

    Raises OSError if `path` cannot be opened, and ValueError for a truncated, damaged, foreign or
    newer file, or for a GPU that does not exist.

        layer = dk.mx.load_file("layer.safetensors", "cuda")
        y = dk.matmul(x, layer["weight"].T, dk.bias(layer["bias"]))
    """
    from safetensors import SafetensorError, safe_open

    number = gpu_of(device)
    with open(path, "rb"):  # Python's own errors name the file.
        pass
    try:
        with safe_open(path, "numpy") as file:
            entries, fetch = entries_in(file.metadata()), functools.partial(_tensor, file)
            return {name: read_entry(fetch, name, entry, number) for name, entry in entries.items()}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot load MX arrays from {path}: {error}") from None
