import collections
import enum
import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.epilogs.apply import plan_apply
from devkit.runtime import arrays
from devkit.runtime.calls import plan_of
from devkit.runtime.device.target import EMULATOR
from devkit.runtime.user_launch import plan_launch
from tests.lanewise import run_once
from tests.processes import FORBID_THE_DRIVER, output_of, python


@cuda.jit
def add(x, y, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] + y[i]


@cuda.jit
def put(out, value):
    out[0] = value


Point = collections.namedtuple("Point", "x y")
Colour = enum.IntEnum("Colour", "RED GREEN")


def test_every_kind_of_argument():
    def kernel(out, flag, byte, half, single, z, pair, point, colour, record, huge):
        out[0], out[1], out[2], out[3], out[4] = flag, byte, np.float32(half), single, z.imag
        out[5], out[6], out[7] = pair[0] + pair[1][1], point.y, colour.value
        out[8], out[9] = record.b, huge >> np.uint64(62)

    out, record = np.zeros(10), np.array([(1, 2.5)], [("a", "i8"), ("b", "f8")])[0]
    scalars = True, np.int8(-3), np.float16(0.5), np.float32(1.5), 1 + 2j
    run_once(kernel, out, *scalars, (1, np.arange(2.0)), Point(1, 7.0), Colour.GREEN, record, 2**63)
    assert out.tolist() == [1, -3, 0.5, 1.5, 2, 2, 7, 2, 2.5, 2]


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_aliases_stay_aliases_and_gaps_stay_untouched(dtype):
    def kernel(whole, reversed_odd):
        whole[7] = 5
        reversed_odd[1] = reversed_odd[0] + 1

    x = np.zeros(10, dtype)
    run_once(kernel, x[2:], x[::-2])
    assert x.tolist() == [0] * 7 + [6, 0, 5]


def test_a_misaligned_host_array():
    x = np.zeros(17, np.uint8)[1:].view(np.float32)
    dk.launch(add, 1, 4, np.ones(4, "f"), np.broadcast_to(np.float32(2), 4), x)
    assert x.tolist() == [3] * 4


def test_an_explicit_signature_converts_scalars_and_refuses_the_rest():
    @cuda.jit("void(float64[:], float32)")
    def declared(out, value):
        out[0] = value

    out = np.zeros(1)
    dk.launch(declared, 1, 1, out, 0.1)
    assert out[0] == np.float32(0.1)
    with pytest.raises(TypeError, match="declared is declared for"):
        dk.launch(declared, 1, 1, np.zeros(1, np.int8), 0.1)


def test_dynamic_shared_memory_past_48_kib():
    @cuda.jit
    def kernel(out):
        words = cuda.shared.array(0, np.int32)
        words[words.size - 1] = words.size
        out[0] = words[words.size - 1]

    out = np.zeros(1)
    dk.launch(kernel, 1, 1, out, shared=60_000)
    assert out[0] == 15_000


def test_a_debug_kernel_raises():
    @cuda.jit(debug=True, opt=False)
    def kernel(x):
        if x[0] == 0:
            raise ValueError("zero")

    dk.launch(kernel, 1, 1, np.ones(1))
    with pytest.raises(ValueError, match="zero"):
        dk.launch(kernel, 1, 1, np.zeros(1))


def test_nothing_to_do():
    x = np.ones(4)
    dk.launch(add, 0, 32, x, x, x)
    dk.launch(add, 1, 32, x[:0], x[:0], x[:0])
    assert (x == 1).all()


@pytest.mark.parametrize(
    "error, message, call",
    [
        (TypeError, "must be a @cuda.jit kernel", lambda x: dk.launch(abs, 1, 1, x)),
        (TypeError, r"takes 2 arguments \(out, value\)", lambda x: dk.launch(put, 1, 1, x)),
        (TypeError, "grid must be an integer", lambda x: dk.launch(put, 1.5, 1, x, 1)),
        (TypeError, "cannot take", lambda x: dk.launch(put, 1, 1, x, object())),
        (TypeError, "stream must be", lambda x: dk.launch(put, 1, 1, x, 1, stream="s")),
        (ValueError, "grid .* out of range", lambda x: dk.launch(put, (1, 65536), 1, x, 1)),
        (ValueError, "block .* out of range", lambda x: dk.launch(put, 1, 0, x, 1)),
        (ValueError, "more than 1024 threads", lambda x: dk.launch(put, 1, (64, 32), x, 1)),
        (ValueError, "shared must be", lambda x: dk.launch(put, 1, 1, x, 1, shared=-1)),
    ],
)
def test_bad_launches(error, message, call):
    with pytest.raises(error, match=message):
        call(np.zeros(1))


def test_arrays_on_two_gpus_are_refused():
    first, second = (replace(arrays.require("", np.ones(2)), device=n) for n in (0, 1))
    with pytest.raises(ValueError, match="different devices: GPU 0 and GPU 1"):
        plan_of(plan_launch, ((first, second),), (put, 1, 1, 0, None), EMULATOR)
    with pytest.raises(ValueError, match="x is on GPU 0 and out is on GPU 1"):
        plan_of(plan_apply, (first, dk.relu, second), (None,), EMULATOR)


APPLY_TWICE = "import devkit as dk, numpy as np\nfor _ in 1, 2: dk.apply(np.ones(2), dk.relu)"


@pytest.mark.parametrize(
    "environment, fails, message",
    [
        ({"DEVKIT_DEVICE": ""}, False, "kernels run on the CPU emulator"),
        ({"DEVKIT_DEVICE": "cuda"}, True, "no CUDA driver or GPU was found"),
        ({"DEVKIT_DEVICE": "tpu"}, True, "must be 'cpu' or 'cuda', not 'tpu'"),
        ({"NUMBA_ENABLE_CUDASIM": "1"}, True, "with DEVKIT_DEVICE=cpu instead"),
    ],
)
def test_the_choice_of_device_without_a_gpu(environment, fails, message):
    finished = python("-c", APPLY_TWICE, CUDA_VISIBLE_DEVICES="", **environment)
    assert (bool(finished.returncode), finished.stderr.splitlines()[-1].count(message)) == (
        fails,
        1,
    )
    assert fails or len(finished.stderr.splitlines()) == 1


def test_importing_touches_no_gpu_and_no_framework():
    program = (
        "import sys, devkit; print({'torch', 'cupy', 'devkit.emulator.launch'} & {*sys.modules})"
    )
    assert output_of(FORBID_THE_DRIVER + program) == "set()"


@pytest.mark.gpu
def test_a_repeated_launch_follows_its_arguments(torch, cupy):
    for place in (cuda.to_device, cupy.asarray, lambda a: torch.tensor(a).cuda()):
        outs = [place(np.zeros(2)) for _ in range(3)]
        for value in (1, 2, 2.5, 3.5, True, np.float32(4), np.int8(-5), 2**63, 7):
            for out in outs:
                dk.launch(put, 1, 1, out, value)
                assert cupy.asarray(out).tolist() == [value, 0]
        x = place(np.arange(8.0))
        for view in (x[:2], x[2:4], x[:4:2], x[4::2]):
            dk.launch(add, 1, 2, view, view, outs[0])
            assert cupy.asarray(outs[0]).tolist() == (cupy.asarray(view) * 2).tolist()


@pytest.mark.gpu
def test_threads_launch_at_once(torch):
    totals, one = torch.zeros(8, 1, device="cuda"), torch.ones(1, device="cuda")

    def count(total):
        for _ in range(500):
            dk.launch(add, 1, 1, total, one, total)

    threads = [threading.Thread(target=count, args=(total,)) for total in totals]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert totals.flatten().tolist() == [500] * 8


@pytest.mark.gpu
def test_arrays_of_two_streams_are_ordered(torch, cupy):
    x, out = torch.zeros(4, device="cuda"), cupy.zeros(4, "f")
    dk.launch(add, 1, 4, x, x, out)
    cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(100_000_000)
        x += 1
        dk.launch(add, 1, 4, out, x, out)
        assert out.tolist() == [1] * 4


@pytest.mark.gpu
def test_an_explicit_stream_and_graph_capture(torch):
    x = torch.ones(4, device="cuda")
    for stream in (cuda.stream(), torch.cuda.Stream(), 0):
        torch.cuda.synchronize()
        dk.launch(add, 1, 4, x, x, x, stream=stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dk.launch(add, 1, 4, x, x, x)
    graph.replay()
    graph.replay()
    assert x.tolist() == [32] * 4


@pytest.mark.gpu
def test_a_cooperative_kernel():
    @cuda.jit
    def kernel(x):
        x[cuda.blockIdx.x] = 1
        cuda.cg.this_grid().sync()
        cuda.atomic.add(x, 2, x[1 - cuda.blockIdx.x])

    x = np.zeros(3, np.int32)
    dk.launch(kernel, 2, 1, x)
    assert x[2] == 2


@pytest.mark.gpu
def test_the_emulator_takes_device_arrays(monkeypatch):
    x = cuda.to_device(np.arange(4.0))
    monkeypatch.setenv("DEVKIT_DEVICE", "cpu")
    dk.launch(cuda.jit(add.py_func), 1, 4, x, x, x)
    assert_array_equal(x.copy_to_host(), [0, 2, 4, 6])


@pytest.mark.parametrize("signature", ["", "'void()'"])
def test_a_plain_launch_without_a_gpu_points_to_launch(signature):
    program = (
        f"import devkit; from numba import cuda; cuda.jit({signature})(lambda: None)[999, 1]()"
    )
    assert "devkit.launch runs" in python("-c", program, CUDA_VISIBLE_DEVICES="").stderr


@cuda.jit
def touch(x):
    x[0] = 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x: dk.launch(touch, 1, 1, x),
        lambda x: dk.apply(x, dk.bias(x) | dk.relu),
        lambda x: dk.apply(x, dk.relu, out=x),
        lambda x: dk.mx.quantize(x).dequantize(),
    ],
)
def test_arguments_are_freed_without_a_collection(use):
    place = cuda.to_device if dk.uses_gpu() else np.copy
    use(place(np.ones(32, np.float32)))  # Numba's compiler does leave cycles.
    gc.disable()
    try:
        for _ in range(2):
            x = place(np.ones(64, np.float32))
            use(x)
            reference = weakref.ref(x)
            del x
            assert reference() is None
    finally:
        gc.enable()
