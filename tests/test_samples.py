import io
import zipfile

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from safetensors.numpy import save_file

import devkit as dk
from samples import plain_numba
from samples.inputs import read_matrices
from samples.reference import count_mismatches
from tests.processes import python

NO_FLOATS = {str(t): np.ones((2, 2), t) for t in (np.int32, bool, float8_e4m3fn, float8_e5m2)}


@pytest.mark.slow
def test_the_demo_on_a_safetensors_file(tmp_path, rng):
    weight, bias = rng.normal(size=(9, 70)).astype(bfloat16), rng.normal(size=70).astype(bfloat16)
    file = tmp_path / "model.safetensors"
    save_file({"a.weight": weight, "a.bias": bias, **NO_FLOATS}, file)
    ((name, _, paired),) = read_matrices(file)
    assert name == "a.weight" and (paired == bias).all()
    finished = python("-m", "samples.bias_gelu_mx", file)
    assert finished.returncode == 0 and finished.stdout.count("matches NumPy") == 1


@pytest.mark.parametrize("dtype", [">f4", bfloat16, np.float64])
def test_npy_files(tmp_path, rng, dtype):
    x = rng.normal(size=(2, 3, 40)).astype(dtype)
    np.save(tmp_path / "x.npy", x)
    ((_, matrix, bias),) = read_matrices(tmp_path / "x.npy")
    assert (matrix == x.reshape(6, 40)).all() and matrix.dtype.isnative and not bias.any()


def test_a_suffix_in_capitals(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(5))
    (matrix,) = read_matrices((tmp_path / "x.npy").rename(tmp_path / "X.NPY"))
    assert matrix.x.shape == (1, 5)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_files(tmp_path, rng, save):
    x, bias = np.asfortranarray(rng.normal(size=(3, 40))), rng.normal(size=40).astype(">f4")
    others = NO_FLOATS | {"notes": np.array([None]), "b.bias": np.full(40, "text")}
    saved = {"a.weight": x, "a.bias": bias, "b.weight": x.astype(bfloat16), **others}
    save(tmp_path / "layers.npz", **saved)
    a, b = read_matrices(tmp_path / "layers.npz")
    assert (a.x == x).all() and a.x.flags.c_contiguous
    assert (a.bias == bias).all() and a.bias.dtype.isnative
    assert b.name == "b.weight" and b.x.dtype == b.bias.dtype == bfloat16 and not b.bias.any()


def npy_header(shape, descr="<f4"):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


HUGE, WHOLE = npy_header((2**20, 2**20)) + bytes(99), npy_header((2, 2)) + bytes(16)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("huge.npy", HUGE, "truncated: shape .* takes 4398046511104 bytes, and 99 are there"),
        ("short.npy", WHOLE[:-1], "truncated"),
        ("empty.npy", b"", "truncated"),
        ("header.npy", WHOLE.replace(b"}", b"("), "damaged"),
        ("integers.npy", npy_header((2, 2), "<i4") + bytes(16), "holds no matrix"),
        ("huge.npz", zipped(HUGE), "truncated: shape"),
        ("short.npz", zipped(WHOLE)[:-30], "truncated"),
        ("damaged.npz", zipped(WHOLE)[:40] + bytes(9) + zipped(WHOLE)[49:], "damaged"),
        ("cut.safetensors", WHOLE, "truncated"),
        ("other.txt", WHOLE, "expected a .npy, .npz or .safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_with_a_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_matrices(tmp_path / name)


@pytest.mark.parametrize("name", ["huge.npy", "missing.npz"])
def test_a_bad_file_gets_one_line(tmp_path, name):
    (tmp_path / "huge.npy").write_bytes(HUGE)
    finished = python("-m", "samples.bias_gelu_mx", tmp_path / name)
    assert finished.returncode == 2 and len(finished.stderr.splitlines()) == 1


def test_plain_numba_does_the_same_job_and_the_check_can_fail(rng):
    x, bias = rng.normal(size=(4, 70)).astype(bfloat16), rng.normal(size=70).astype(bfloat16)
    codes, scales = np.zeros((4, 70), np.uint8), np.zeros((4, 3), np.uint8)
    dk.launch(plain_numba.bias_gelu_mx, (1, 4), 96, x, bias, codes, scales)
    assert count_mismatches(x, bias, codes, scales) == 0
    codes[0, codes[0].argmax()] -= 1
    assert count_mismatches(x, bias, codes, scales) == 1
    scales[1, 0] += 1
    assert count_mismatches(x, bias, codes, scales) == 33
