"""Matrices from a user's file."""

from pathlib import Path

import numpy as np
import safetensors.numpy
from ml_dtypes import bfloat16

FLOATS = (np.float16, bfloat16, np.float32, np.float64)


def _read_safetensors(path):
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot be read as safetensors ({error})") from None


def _read_npy(path):
    with path.open("rb") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    # NumPy saves bfloat16 as two raw bytes.
    return {path.stem: np.atleast_2d(array.view(bfloat16) if array.dtype == "V2" else array)}


def read_matrices(file):
    """The name, values and bias of each float matrix. NAME.weight takes NAME.bias if it fits."""
    path = Path(file)
    readers = {".npy": _read_npy, ".safetensors": _read_safetensors}
    if path.suffix not in readers:
        raise ValueError("expected a .npy or .safetensors file")
    arrays, matrices = readers[path.suffix](path), []
    for name, array in sorted(arrays.items()):
        if array.ndim >= 2 and array.size and array.dtype.type in FLOATS:
            x = np.ascontiguousarray(array.reshape(-1, array.shape[-1]), array.dtype.type)
            bias = arrays.get(name.removesuffix("weight") + "bias", x)
            matrices.append((name, x, bias if bias.shape == x.shape[1:] else np.zeros_like(x[0])))
    if not matrices:
        raise ValueError("holds no matrix of float16, bfloat16, float32 or float64")
    return matrices
