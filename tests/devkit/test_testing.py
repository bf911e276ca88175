import ctypes
import gc
import os
import threading

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda, guvectorize, vectorize
from numba.cuda import random
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.testing import emulated, real_memory
from tests.processes import python
from typing_ext.compat import stored, typeof
from typing_ext.compat.workarounds import has_gpu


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


def numbas_state():
    driver = cuda.driver.driver
    owners = type(double), cuda.dispatcher, cuda.dispatcher._Kernel, type(cuda.gpus)
    # Python adds this name to a module when it first warns.
    attributes = [{**vars(owner), "__warningregistry__": None} for owner in owners]
    return attributes, id(vars(driver)), dict(os.environ)


def test_faults_are_raised_and_numba_is_put_back():
    before = numbas_state()
    fault = r"double \(.*line \d+\): thread \(8, 0, 0\)"
    with pytest.raises(dk.EmulatorError, match=fault), emulated(), emulated():
        double[1, 9](cuda.device_array(8, np.float32))
    assert numbas_state() == before and cuda.is_available() == has_gpu()


def test_device_queries(devkit_emulator, capsys):
    assert cuda.is_available() and cuda.detect() and "emulator" in capsys.readouterr().out
    with cuda.gpus[0]:
        context = cuda.current_context()
        assert context.device == cuda.select_device(0) and cuda.gpus.current.id == 0
    assert context.device.MAX_BLOCK_DIM_Z == 64 and context.device.supports_bfloat16
    with pytest.raises(IndexError):
        cuda.select_device(1)
    cuda.close()
    assert cuda.to_device(np.ones(1))[0] == 1


def test_memory_is_counted_and_freed(devkit_emulator):
    gc.collect()
    context = cuda.current_context()
    free, total = context.get_memory_info()
    x = cuda.device_array(1 << 20, np.uint8)[5:]
    assert context.get_memory_info().free == free - (1 << 20)
    del x
    assert context.get_memory_info().free == free
    with pytest.raises(cuda.driver.CudaAPIError, match="OUT_OF_MEMORY"):
        cuda.device_array(total + 1, np.uint8)


def test_memory_that_the_host_shares(devkit_emulator):
    for make in (cuda.mapped_array, cuda.managed_array, cuda.pinned_array):
        x = make(4, np.float32)
        x[:] = 3
        double[1, 4](x)
        assert x.tolist() == [6] * 4
    host = np.ones(4, np.float32)
    with cuda.mapped(host) as mapped:
        double[1, 4](mapped)
    assert host.tolist() == [2] * 4


def test_what_only_a_real_driver_can_do_is_named(devkit_emulator):
    with pytest.raises(dk.EmulatorError, match="cuIpcGetMemHandle"):
        cuda.device_array(4).get_ipc_handle()


@cuda.jit
def add_one(x, seen):
    i = cuda.grid(1)
    seen[i] = x[i]
    x[i] = 1 + seen[i]


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("hint, after", [(cuda.In, 5), (cuda.InOut, 6), (lambda x: x, 6)])
def test_hints_and_host_views(devkit_emulator, hint, after, step):
    whole, seen = np.full(4 * abs(step), 5.0), np.zeros(4)
    add_one[1, 4](hint(whole[::step]), seen)
    assert (seen == 5).all() and (whole[::step] == after).all()
    assert whole.sum() == 5 * len(whole) + 4 * (after - 5)


def test_an_out_hint_is_not_copied_in(devkit_emulator):
    x, seen = np.zeros(4), np.zeros(4)
    add_one[1, 4](cuda.Out(x), seen)
    assert np.isnan(seen).all() and np.isnan(x).all()


def test_a_cpu_tensor(devkit_emulator, torch):
    x = torch.ones(4)
    double[1, 4](x)
    assert x.tolist() == [2] * 4


def test_both_kinds_of_launch_see_the_globals_of_the_moment_of_a_signature(devkit_emulator):
    value = 1

    @cuda.jit("void(int64[::1])")
    def put(out):
        out[0] = value

    value, out = 2, np.zeros(2, np.int64)
    put[1, 1](out[:1])
    dk.launch(put, 1, 1, out[1:])
    assert out.tolist() == [1, 1]


def test_a_kernel_of_which_only_a_cubin_was_kept(devkit_emulator):
    kernel, x = cuda.jit(double.py_func), np.ones(2, np.float32)
    stored.restore(kernel, (typeof(x),), "entry", b"not read")
    kernel[1, 2](x)
    assert x.tolist() == [2, 2]


def test_ufuncs_and_reductions(devkit_emulator):
    @vectorize(["float32(float32, float32)"], target="cuda")
    def add(a, b):
        return a + b

    @guvectorize(["void(float32[:], float32[:])"], "(n)->()", target="cuda")
    def last(row, out):
        out[0] = row[-1]

    x = np.arange(300, dtype=np.float32)
    assert_array_equal(add(cuda.to_device(x), np.float32(1)).copy_to_host(), x + 1)
    assert_array_equal(last(x.reshape(3, 100)), [99, 199, 299])
    assert cuda.reduce(lambda a, b: a + b)(x) == x.sum()


def test_a_debug_kernel_raises_as_on_a_gpu(devkit_emulator):
    @cuda.jit(debug=True, opt=False)
    def kernel(x):
        if cuda.threadIdx.x == x[0]:
            raise ValueError("mine")
        cuda.syncthreads()

    with pytest.raises(ValueError, match=r"tid=\[0, 0, 2\] ctaid=\[0, 0, 0\]: mine"):
        kernel[1, 4](np.int32([2]))
    kernel[1, 4](np.int32([9]))


def test_a_kernel_reports_a_gpus_resources(devkit_emulator):
    table = np.arange(32.0)

    @cuda.jit("void(float64[::1])", launch_bounds=64)
    def kernel(x):
        own, t = cuda.shared.array(100, np.float64), cuda.threadIdx.x
        own[t] = cuda.const.array_like(table)[t]
        cuda.syncthreads()
        x[t] = own[t ^ 1]

    assert (kernel.get_shared_mem_per_block(), kernel.get_max_threads_per_block()) == (800, 64)
    assert kernel.get_regs_per_thread() > 0 and kernel.get_const_mem_size() >= table.nbytes
    with pytest.raises(ValueError, match=r"CUDA_ERROR_INVALID_VALUE.*launch_bounds=64"):
        kernel[1, 65](np.zeros(65))


def test_devkits_own_operations_and_types(devkit_emulator):
    @cuda.jit
    def kernel(x, out, epilog):
        dk.store(out, 0, epilog(dk.load(x, 0, 4), 0))

    x, out = cuda.to_device(np.float32([-1, 2, -3, 4])), np.zeros(4, bfloat16)
    assert dk.apply(x, dk.relu).copy_to_host().tolist() == [0, 2, 0, 4]
    kernel[1, 1, cuda.stream()](x, out, dk.bias(np.ones(4, np.float32)) | dk.relu)
    assert out.tolist() == [0, 3, 0, 5]
    ones = cuda.to_device(np.ones((2, 32), np.float32))
    assert (dk.mx.quantize(ones).dequantize().copy_to_host() == 1).all()


def test_objects_outlast_their_block():
    with emulated():
        stream, start, end = cuda.stream(), cuda.event(), cuda.event()
        start.record(stream)
        x = cuda.to_device(np.float32([1, 2]), stream=stream)
        end.record(stream)
    stream.synchronize()
    assert x[1:].copy_to_host().tolist() == [2] and start.elapsed_time(end) > 0
    with emulated():
        double[1, 2, stream](x)
    assert np.asarray(x).tolist() == [2, 4]


def test_other_threads_are_emulated_too(devkit_emulator):
    rows = np.ones((4, 64), np.float32)
    threads = [threading.Thread(target=double[2, 32], args=[row]) for row in rows]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (rows == 2).all()


def test_memory_of_a_real_gpu_is_reached_through_its_driver(devkit_emulator, monkeypatch):
    card = np.ones(4, np.float32)
    array = cuda.from_cuda_array_interface(card.__array_interface__)
    with pytest.raises(dk.EmulatorError, match="outside every array"):
        double[1, 4](array)
    with pytest.raises(cuda.driver.CudaAPIError, match="no allocation holds"):
        array.copy_to_host()
    monkeypatch.setattr(real_memory, "device_of", {card.ctypes.data: 0}.get)
    monkeypatch.setattr(real_memory, "copy", lambda *call: ctypes.memmove(*call[:3]))
    double[1, 4](array)
    dk.launch(double, 1, 4, array)
    assert array.copy_to_host().tolist() == card.tolist() == [4] * 4


@pytest.mark.gpu
def test_a_gpu_works_before_inside_and_after():
    kernel = cuda.jit(double.py_func, shared_memory_carveout="MaxShared")
    x, dropped = cuda.to_device(np.ones(4, np.float32)), [cuda.device_array(8) for _ in range(40)]
    name = cuda.get_current_device().name
    double[1, 4](x)
    with emulated():
        assert cuda.get_current_device().name != name
        dropped.clear()
        kernel[1, 4](x)
        double[1, 4](x)
        dk.launch(kernel, 1, 4, x)
        assert x.copy_to_host().tolist() == [16] * 4
    kernel[1, 4](x)
    dk.launch(kernel, 1, 4, x)
    assert x.copy_to_host().tolist() == [64] * 4 and cuda.get_current_device().name == name


@pytest.mark.slow
def test_a_program_from_the_command_line(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "from numba import cuda\n"
        "@cuda.jit('void(int64[:])', cache=True)\ndef put(x): x[cuda.grid(1)] = 7"
    )
    (tmp_path / "program.py").write_text(
        "import sys, numpy as np\nfrom kernels import put\nx = np.zeros(2, np.int64)\n"
        "put[1, int(sys.argv[1])](x)\nprint(x, len(put.stats.cache_hits))"
    )
    first, cached = (python("-m", "devkit.testing", tmp_path / "program.py", n) for n in (2, 3))
    assert first.stdout == "[7 7] 0\n", first.stderr
    assert "kernels.py, line 3): thread (2, 0, 0)" in cached.stderr and cached.returncode


def test_the_fixture_in_a_users_project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["devkit.testing"]')
    (tmp_path / "test_it.py").write_text(
        "import numpy as np\nfrom numba import cuda\n"
        "@cuda.jit\ndef one(x): x[0] = 1\n"
        "def test(devkit_emulator):\n    x = np.zeros(1); one[1, 1](x); assert x[0] == 1"
    )
    finished = python("-m", "pytest", "-q", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "1 passed" in finished.stdout, finished.stdout
