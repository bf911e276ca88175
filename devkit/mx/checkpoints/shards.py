"""Finding a checkpoint's files, and the tensors in them, from the files' headers alone.

safetensors gives NumPy no FP8, so this reads the bytes at the places that a header names.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np

from ...runtime.arrays.array import HostArray, Shape
from ..files import CODES

MOST_JSON_BYTES = 100_000_000  # safetensors has the same limit for a header.
_DTYPES = {code: np.dtype(name) for name, code in CODES.items()} | {
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")
Json = dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read. `code` is safetensors' name for its dtype."""

    file: Path
    name: str
    code: str
    shape: Shape
    start: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self.code]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.file}: the tensor {self.name} {cause}")

    def read(self) -> HostArray:
        stored = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.start)
        if len(stored) < self.nbytes:
            raise self.error("is cut short, as the file has been truncated")
        return stored.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Shard:
    """One safetensors file."""

    file: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def parsed(text: bytes | str, source: object) -> Json:
    """Return a JSON object, or raise an error that names its source."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is no valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{source} holds no JSON object")
    return found


def read_json(path: Path) -> Json:
    if path.stat().st_size > MOST_JSON_BYTES:
        raise ValueError(f"{path} has more than {MOST_JSON_BYTES} bytes")
    return parsed(path.read_bytes(), path)


def _tensor(file: Path, name: str, fields: object, base: int, size: int) -> Tensor:
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            start >= 0 and all(type(n) is int and n >= 0 for n in shape)
        ):
            if code == "F4" and shape:  # Two of these share a byte.
                code, shape[-1] = "U8", shape[-1] // 2
            tensor = Tensor(file, name, code, tuple(shape), base + start)
        case _:
            raise ValueError(f"{file}: the header's entry for the tensor {name} is damaged")
    if code not in _DTYPES:
        raise tensor.error(f"has the dtype {code!r:.40}, which devkit does not support")
    if end - start != tensor.nbytes:
        raise tensor.error(
            f"takes {end - start} bytes, which is wrong for {code} of {tensor.shape}"
        )
    if base + end > size:
        raise tensor.error(f"ends at byte {base + end}, and the file is truncated at {size}")
    return tensor


def read_shard(file: Path) -> Shard:
    """Read a file's header, and check that every tensor lies within the file."""
    size = file.stat().st_size
    with open(file, "rb") as stream:
        length = int.from_bytes(start := stream.read(8), "little")
        if start == b"version ":
            raise ValueError(
                f"{file} is a Git LFS pointer; fetch the file itself with git lfs pull"
            )
        if length > min(MOST_JSON_BYTES, size - 8):
            raise ValueError(f"{file} is truncated or no safetensors file; nothing is unpickled")
        header = parsed(stream.read(length), f"the header of {file}")
    metadata = header.pop("__metadata__", None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(x, str) for x in metadata.values())):
        raise ValueError(f"{file}: the header's metadata is damaged")
    tensors = {name: _tensor(file, name, x, 8 + length, size) for name, x in header.items()}
    return Shard(file, tensors, metadata)


def _indexed(index: Path) -> list[Shard]:
    """Links are followed, since the Hugging Face cache is made of them."""
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(x, str) for x in places.values())):
        raise ValueError(f"{index} is no index: it has no weight_map from tensors to files")
    names: dict[str, list[str]] = {}
    for tensor, file in places.items():
        names.setdefault(file, []).append(tensor)
    shards = []
    for file, listed in names.items():
        if (place := PurePosixPath(file)).is_absolute() or ".." in place.parts:
            raise ValueError(f"{index} puts the tensor {listed[0]} in {file}, outside its folder")
        if not (path := index.parent / file).is_file():
            raise FileNotFoundError(f"{path} is missing, and {index.name} puts {listed[0]} in it")
        shard = read_shard(path)
        if lost := next((name for name in listed if name not in shard.tensors), None):
            raise ValueError(f"{path} lacks the tensor {lost}, which {index.name} puts in it")
        kept = {name: x for name, x in shard.tensors.items() if places.get(name, file) == file}
        shards.append(Shard(path, kept, shard.metadata))
    return shards


def _in_folder(folder: Path) -> list[Shard]:
    for usual in ("model.safetensors.index.json", "model.safetensors"):
        if (folder / usual).exists():
            return shards_of(folder / usual)
    indexes, files = (sorted(folder.glob(f"[!.]*.safetensors{end}")) for end in (".index.json", ""))
    if len(indexes) > 1:
        raise ValueError(f"{folder} has {indexes[0].name} and {indexes[1].name}; name one of them")
    if indexes:
        return _indexed(indexes[0])
    if not files:
        raise FileNotFoundError(f"{folder} has no safetensors file, and nothing is unpickled")
    series = {named.groups() for file in files if (named := _SHARD.fullmatch(file.name))}
    for stem, count in series:
        first = int(not (folder / f"{stem}-00000-of-{count}.safetensors").exists())
        for number in range(first, first + int(count)):
            if not (path := folder / f"{stem}-{number:05}-of-{count}.safetensors").exists():
                raise FileNotFoundError(f"{path} is missing")
    return list(map(read_shard, files))


def shards_of(path: Path) -> list[Shard]:
    """Return the shards of a folder, of an index, or of one safetensors file."""
    if path.is_dir():
        return _in_folder(path)
    return _indexed(path) if path.suffix.lower() == ".json" else [read_shard(path)]
