import json
import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import save_file

import devkit as dk

from .oracle import assert_is_mx_of

RELEASED = Path(__file__).with_name("data") / "devkit-0.1.0.safetensors"
FIELDS = {"format": "e2m1", "layout": "rows", "axis": -2, "length": 3}


def version_1(version=1, dtype="U8", **changes):
    """A file as the first release wrote it, spelt out so that it never follows the code."""
    header = {
        "__metadata__": {
            "devkit.mx": json.dumps({"version": version, "arrays": {"w": FIELDS | changes}})
        },
        "w.data": {"dtype": dtype, "shape": [1, 2], "data_offsets": [0, 2]},
        "w.scales": {"dtype": "U8", "shape": [1, 1], "data_offsets": [2, 3]},
    }
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes([0xF1, 0x02, 128])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_version_1_opens(path):
    path.write_bytes(version_1())
    assert dk.mx.load_file(path)["w"].dequantize().tolist() == [[1], [-12], [2]]


def header_of(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["devkit.mx"])


def test_a_file_of_the_first_release_opens_whole_and_is_written_again_to_the_byte(path):
    x, loaded = (
        (np.arange(225, dtype=np.float32).reshape(5, 45) - 100) / 7,
        dk.mx.load_file(RELEASED),
    )
    assert list(loaded) == ["e4m3", "e5m2", "e2m1", "e2m3", "e3m2"]
    for name, q in loaded.items():
        assert q.format == name
        assert_is_mx_of(q, x)
    dk.mx.save_file(loaded, path)
    assert path.read_bytes() == RELEASED.read_bytes()


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "dtype",
    [
        *("?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16", dk.complex32.dtype),
        *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn", "int4"),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_plain_arrays_keep_their_dtype_shape_and_bits(rng, path, dtype, device):
    x = rng.integers(0, 2, (3, 8, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    saved = {"x": x, "turned": x.T, "strided": x[::-1, ::3], "scalar": x[1, 1, ...], "none": x[:0]}
    dk.mx.save_file(saved, path)
    dk.mx.save_file(dk.mx.load_file(path, device), path)
    loaded = dk.mx.load_file(path)
    assert list(loaded) == list(saved)
    for name, array in saved.items():
        assert_same_bits(loaded[name], array)


def test_plain_arrays_beside_mx_ones_make_version_2(rng, path):
    w, bias = rng.normal(size=(4, 40)).astype(np.float32), np.arange(4, dtype=">f4")
    clashing = {name: np.full(2, n) for n, name in enumerate(["w.data", "w.data_", "__metadata__"])}
    saved = {"bias": bias, **clashing, "w": dk.mx.quantize(w), "step": np.int32(7)}
    dk.mx.save_file(saved, path)
    loaded = dk.mx.load_file(path)
    assert list(loaded) == list(saved) and header_of(path)["version"] == 2
    assert_is_mx_of(loaded.pop("w"), w)
    for name, array in loaded.items():
        assert_array_equal(array, saved[name])
    with safe_open(path, "numpy") as file:  # Any other reader finds it under its own name.
        assert_array_equal(file.get_tensor("bias"), bias)


def test_tensors_are_saved_as_their_values(torch, path):
    x = torch.arange(6.0, device="cuda" if dk.uses_gpu() else "cpu").reshape(2, 3)
    saved = {"parameter": torch.nn.Parameter(x.bfloat16()), "fp8": x.to(torch.float8_e4m3fn).T}
    saved |= {
        "lazy": (1j * x).conj(),
        "halves": torch.view_as_complex(x[:, 1:].half().contiguous()),
    }
    dk.mx.save_file(saved, path)
    loaded, values = dk.mx.load_file(path), x.cpu().numpy()
    assert_same_bits(loaded["parameter"], values.astype(ml_dtypes.bfloat16))
    assert_same_bits(loaded["fp8"], values.astype(ml_dtypes.float8_e4m3fn).T)
    assert_array_equal(loaded["lazy"], -1j * values)
    assert loaded["halves"].tolist() == [(1, 2), (4, 5)]


@pytest.mark.parametrize(
    "saved, message",
    [
        ({"x": [1, 2]}, "'x' must be an MXArray or an array, not list"),
        ({"x": np.array(["text"])}, "'x' has dtype <U4"),
        ({"x": np.array([None])}, "Python objects"),
        ({0: np.ones(1)}, "must be text, not 0"),
    ],
)
def test_what_cannot_be_saved_is_named(path, saved, message):
    with pytest.raises(TypeError, match=message):
        dk.mx.save_file(saved, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "version, dtype, tensor, message",
    [
        (1, "uint8", "x", "description of 'x' is damaged"),
        (2, "float32", "x", "x is U8, not F32"),
        (2, "complex64", "x", "so it is no complex64"),
        (2, "object", "x", "dtype 'object'"),
        (2, "uint8", "lost", "lost"),
    ],
)
def test_a_bad_description_of_a_plain_array(path, version, dtype, tensor, message):
    header = {"version": version, "arrays": {"x": {"dtype": dtype, "tensor": tensor}}}
    save_file({"x": np.zeros(16, np.uint8)}, path, {"devkit.mx": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        dk.mx.load_file(path)


@pytest.mark.parametrize("umask, mode", [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_file_gets_the_mode_that_the_umask_gives(path, umask, mode):
    before = os.umask(umask)
    try:
        for saved in (dk.mx.load_file(RELEASED), {"x": np.ones(1)}):
            dk.mx.save_file(saved, path)
            assert path.stat().st_mode & 0o777 == mode
    finally:
        os.umask(before)


def test_a_round_trip(rng, path):
    x = rng.normal(size=(131, 3, 45)).astype(np.float32)
    saved = {
        "plain": dk.mx.quantize(x),
        'a "name".data/..\n': dk.mx.quantize(x, "e2m1", layout="tiled", axis=0),
        "": dk.mx.quantize(x, "e3m2", axis=1),
        "empty": dk.mx.quantize(x[:0]),
    }
    dk.mx.save_file(saved, path)
    loaded = dk.mx.load_file(str(path))
    assert list(loaded) == list(saved) and loaded.pop("empty").shape == (0, 3, 45)
    for name, q in loaded.items():
        assert (q.format, q.layout, q.data.dtype) == (
            saved[name].format,
            saved[name].layout,
            saved[name].data.dtype,
        )
        assert_is_mx_of(q, x)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "content, message",
    [
        (version_1()[:-1], "truncated"),
        (version_1()[:20], "truncated"),
        (b"", "truncated"),
        (b"\x93NUMPY" + bytes(100), "no safetensors file"),
        (version_1().replace(b"devkit.mx", b"someother"), "not one that save_file wrote"),
        (version_1().replace(b"w.scales", b"x.scales"), "w.scales"),
        (version_1(version=4), "format version 4, and this devkit reads 1 to 3"),
        (version_1(dtype="I8"), "w.data is I8"),
        (version_1(axis="0"), "damaged"),
        (version_1(axis=5), "axis is 5"),
        (version_1(length=40), "length is 40"),
        (version_1(format="e9m9"), "format must be"),
        (version_1(layout="tiled"), r"needs \(512,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message) as raised:
        dk.mx.load_file(path)
    assert str(path) in str(raised.value)


def test_a_failed_save_loses_nothing(path, monkeypatch):
    def disk_full(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space left")

    path.write_bytes(b"precious")
    q = dk.mx.quantize(np.ones(3))
    with pytest.raises(TypeError, match="dict of MXArrays"):
        dk.mx.save_file(q, path)
    with pytest.raises(OSError, match="cannot write"):
        dk.mx.save_file({"q": q}, path.parent / "missing" / "file")
    monkeypatch.setattr("safetensors.numpy.save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        dk.mx.save_file({"q": q}, path)
    assert path.read_bytes() == b"precious" and list(path.parent.iterdir()) == [path]
    with pytest.raises(FileNotFoundError):
        dk.mx.load_file(path.parent / "missing")


@pytest.mark.gpu
def test_to_and_from_the_gpu(rng, path):
    q = dk.mx.quantize(rng.normal(size=(131, 45)), "e5m2", layout="tiled", axis=0)
    dk.mx.save_file({"q": q}, path)
    on_gpu = dk.mx.load_file(path, device=0)["q"]
    values = dk.mx.apply_mxfp8_scale(on_gpu.data, on_gpu.scales)
    assert_array_equal(values.copy_to_host(), q.dequantize())
    dk.mx.save_file({"q": on_gpu}, path)
    assert_array_equal(dk.mx.load_file(path)["q"].dequantize(), q.dequantize())
