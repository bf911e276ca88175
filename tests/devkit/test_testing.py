import numpy as np
import pytest
from numba import cuda
from numba.cuda import random

import devkit as dk
from devkit.testing import emulated
from tests.processes import python


@cuda.jit
def reverse(x, out):
    tile, t = cuda.shared.array(0, np.float32), cuda.threadIdx.x
    tile[t] = x[t]
    cuda.syncthreads()
    out[t] = tile[len(x) - 1 - t]


@cuda.jit("(float32[::1],)")
def double(x):
    x[cuda.grid(1)] *= 2


def test_an_unchanged_program(devkit_emulator):
    host, stream = np.arange(8, dtype=np.float32), cuda.stream()
    x = cuda.to_device(host, stream=stream)
    out, start, end = cuda.device_array_like(x), cuda.event(), cuda.event()
    assert np.isnan(out.copy_to_host()).all()
    start.record(stream)
    reverse[1, 8, stream, 32](x, out)
    double.forall(8, tpb=4)(out)
    double[1, 8](x)
    end.record(stream)
    cuda.synchronize()
    assert out.copy_to_host().tolist() == [14, 12, 10, 8, 6, 4, 2, 0]
    assert host[1] == 1 and start.elapsed_time(end) > 0
    with pytest.raises(TypeError, match="dtype"):
        out.copy_to_device(np.zeros(8))


def test_numbas_random_states(devkit_emulator):
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = random.xoroshiro128p_uniform_float32(states, cuda.grid(1))

    out = np.zeros(4, np.float32)
    draw[1, 4](random.create_xoroshiro128p_states(4, seed=1), out)
    assert len(set(out)) == 4 and (out > 0).all() and (out < 1).all()


def test_faults_are_raised_and_numba_is_put_back():
    before = cuda.to_device, type(double).configure
    with pytest.raises(dk.EmulatorError, match=r"thread \(8, 0, 0\)"), emulated():
        double[1, 9](cuda.device_array(8, np.float32))
    assert (cuda.to_device, type(double).configure) == before


def test_the_fixture_in_a_users_project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["devkit.testing"]')
    (tmp_path / "test_it.py").write_text(
        "import numpy as np\nfrom numba import cuda\n"
        "@cuda.jit\ndef one(x): x[0] = 1\n"
        "def test(devkit_emulator):\n    x = np.zeros(1); one[1, 1](x); assert x[0] == 1"
    )
    finished = python("-m", "pytest", "-q", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "1 passed" in finished.stdout, finished.stdout
