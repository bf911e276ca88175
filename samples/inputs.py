"""The float matrices in a user's .npy, .npz or safetensors file."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import safetensors
from ml_dtypes import bfloat16

FLOATS = {"F16": np.float16, "BF16": bfloat16, "F32": np.float32, "F64": np.float64}


class Matrix(NamedTuple):
    name: str
    x: np.ndarray
    bias: np.ndarray


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {n: file.get_tensor(n) for n in names if file.get_slice(n).get_dtype() in FLOATS}
    except safetensors.SafetensorError as error:
        raise ValueError(f"is truncated, damaged or no safetensors file ({error})") from None


def _read_floats(file: BinaryIO, size: int) -> np.ndarray | None:
    """Return the array in `size` bytes of .npy format, or None if it holds no floats.

    NumPy allocates whatever the header asks for, so the header is checked first.
    """
    npy = np.lib.format
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        if str(error).endswith("f1'"):  # NumPy saves float8_e5m2 under a name that it cannot read.
            return None
        raise ValueError(f"is truncated, damaged or no NumPy file ({error})") from None
    is_bfloat16 = dtype == "V2"  # NumPy saves it as two raw bytes.
    if not is_bfloat16 and dtype.type not in FLOATS.values():
        return None
    needed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    if needed > held:
        raise ValueError(f"is truncated: shape {shape} takes {needed} bytes, and {held} are there")
    file.seek(0)
    array = npy.read_array(file)
    return array.view(bfloat16) if is_bfloat16 else array


def _read_npy(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        array = _read_floats(file, path.stat().st_size)
    return {} if array is None else {path.stem: np.atleast_2d(array)}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.lower().endswith(".npy"):
                    with archive.open(member) as file:
                        arrays[member.filename[:-4]] = _read_floats(file, member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"is truncated, damaged or no .npz file ({error})") from None
    return {name: array for name, array in arrays.items() if array is not None}


READERS = {".npy": _read_npy, ".npz": _read_npz, ".safetensors": _read_safetensors}


def read_matrices(file: str | Path) -> list[Matrix]:
    """Return the file's float matrices. Integer, FP8 and other tensors are passed over.

    NAME.weight gets NAME.bias if that fits, and any other matrix gets a bias of zeros. Raises
    OSError if the file cannot be opened, and ValueError if it is damaged or has no such matrix.
    """
    path = Path(file).expanduser()
    path.open("rb").close()  # Python's own errors name the cause.
    if not (read := READERS.get(path.suffix.lower())):
        raise ValueError("expected a .npy, .npz or .safetensors file")
    arrays = {name: np.asarray(a, a.dtype.type, order="C") for name, a in read(path).items()}
    matrices = []
    for name, array in sorted(arrays.items()):
        if array.ndim >= 2 and array.size:
            x = array.reshape(-1, array.shape[-1])
            bias = arrays.get(name.removesuffix("weight") + "bias", x)
            fits = bias.shape == x.shape[1:]
            matrices.append(Matrix(name, x, bias if fits else np.zeros_like(x[0])))
    if not matrices:
        raise ValueError("holds no matrix of float16, bfloat16, float32 or float64")
    return matrices
