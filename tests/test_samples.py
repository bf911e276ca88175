import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import devkit as dk
from samples import plain_numba
from samples.inputs import read_matrices
from samples.reference import count_mismatches
from tests.processes import python


def test_the_demo_on_a_safetensors_file(tmp_path, rng):
    weight, bias = rng.normal(size=(9, 70)).astype(bfloat16), rng.normal(size=70).astype(bfloat16)
    file = tmp_path / "model.safetensors"
    save_file({"a.weight": weight, "a.bias": bias, "ids": np.ones((2, 2), np.int32)}, file)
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


@pytest.mark.parametrize("name", ["cut.npy", "cut.safetensors", "other.txt", "missing.npy"])
def test_a_bad_file_gets_one_line(tmp_path, name):
    if "missing" not in name:
        (tmp_path / name).write_bytes(b"\x93NUM")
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
