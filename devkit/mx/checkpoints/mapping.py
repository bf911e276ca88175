"""`load_checkpoint`, and the lazy mapping that it returns."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from .. import files
from ..formats import LibraryArray
from ..placement import Device, gpu_of
from .producers import weights_in
from .shards import Json, Tensor, read_json, shards_of
from .weights import Weight, of_devkit


class Checkpoint(Mapping[str, LibraryArray]):
    """A checkpoint's weights by name. Each lookup reads one from its file, and nothing is kept."""

    def __init__(self, path: Path, weights: dict[str, Weight], gpu: int | None) -> None:
        self._path, self._weights, self._gpu = path, weights, gpu

    def __getitem__(self, name: str) -> LibraryArray:
        return self._weights[name].read(self._gpu)

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        size = sum(weight.nbytes for weight in self._weights.values())
        return f"<Checkpoint {self._path}: {len(self)} weights, {size} bytes>"


def _quantization_config(folder: Path) -> Json:
    path = folder / "config.json"
    found = read_json(path).get("quantization_config") if path.is_file() else None
    return found if isinstance(found, dict) else {}


def describe_weights(path: Path) -> dict[str, Weight]:
    """Check a checkpoint from its headers, and return its weights by their logical names."""
    tensors: dict[str, Tensor] = {}
    seen: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    ours: dict[str, Weight] = {}
    for shard in shards_of(path):
        for name, tensor in shard.tensors.items():
            if seen.setdefault(name, tensor) is not tensor:
                raise tensor.error(f"is also in {seen[name].file.name}; name one of the files")
        if files.KEY in shard.metadata:
            try:
                entries = files.entries_in(shard.metadata)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"cannot load {shard.file}: {error}") from None
            ours |= {name: of_devkit(shard, name, entry) for name, entry in entries.items()}
        else:
            tensors, metadata = tensors | shard.tensors, metadata | shard.metadata
    config = _quantization_config(path if path.is_dir() else path.parent) if tensors else {}
    return ours | weights_in(tensors, metadata, config)


def load_checkpoint(
    path: "str | os.PathLike[str]", device: Device = None
) -> Mapping[str, LibraryArray]:
    """Open a model's weights, as gpt-oss, compressed-tensors, ModelOpt and others store them.

    Only the files' headers are read now. Nothing is dequantised, and nothing is unpickled.

    Args:
        path: A folder, an index file or one safetensors file.
        device: "cpu", "cuda", "cuda:1", a torch device or a GPU's number. The results are NumPy
            arrays on the host, which is the default, and Numba arrays on a GPU.

    Returns:
        A mapping from each weight's logical name to an `MXArray` of shape (..., N, K), or to a
        plain array. Each lookup reads the weight anew, so keep what you use again.

    Raises:
        FileNotFoundError: The path or a shard is missing.
        ValueError: A file is truncated or damaged, a weight's scales are missing or have the wrong
            shape, or its scheme is not supported. The message names the file and the tensor.

    Example:
        weights = dk.mx.load_checkpoint("models/llama-nvfp4", "cuda")
        y = dk.matmul(x, weights["model.layers.0.mlp.down_proj.weight"].mT)
    """
    gpu, place = gpu_of(device), Path(path).expanduser().absolute()
    return Checkpoint(place, describe_weights(place), gpu)
