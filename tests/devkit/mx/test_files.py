import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import devkit as dk

from .oracle import assert_is_mx_of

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
        (version_1(version=2), "format version 2, and this devkit reads 1"),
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
