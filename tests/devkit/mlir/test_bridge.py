"""Kernels of numba-cuda-mlir. Without a GPU they are only compiled."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.runtime.calls import plan_of
from devkit.runtime.user_launch import plan_launch

from ...processes import output_of, own_process, python
from ..runtime.test_plans import H100

cuda = pytest.importorskip("numba_cuda_mlir.cuda")
pytestmark = pytest.mark.slow
HALF = dk.half4(0.5)
SQUASH = dk.relu | dk.tanh


def ran(kernel, grid, block, *args):
    """Check that every operation is inlined, and run the kernel if there is a GPU."""
    summary = dk.summary(kernel, *args)
    assert "devkit_operation" not in summary.ptx and summary.local_bytes == 0
    if dk.uses_gpu():
        dk.launch(kernel, grid, block, *args)
    return dk.uses_gpu()


@cuda.jit
def through(x, out, epilog):
    index = cuda.blockIdx.y, cuda.grid(1) * 8
    dk.store(out, index, epilog(dk.load(x, index, lanes=8), index, shape=x.shape))


@cuda.jit(device=True)
def doubled(v):
    return v + v


@dk.epilog
def scaled(v, at, rows, factor):
    return doubled(v) * dk.load(rows, at) * factor


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, float8_e4m3fn, np.float64])
def test_an_epilog_with_operands(rng, dtype):
    x = rng.normal(size=(5, 203)).astype(dtype)[:, 2:]
    bias, rows = rng.normal(size=201).astype("f"), rng.normal(size=(5, 1))
    epilog, out = dk.bias(bias) | scaled(rows, 0.1) | dk.gelu, np.zeros(x.shape, dtype)
    if ran(through, (1, 5), 32, x, out, epilog):
        assert_array_equal(out.astype(float), dk.apply(x, epilog).astype(float))


def test_the_summary_is_of_the_linked_code():
    x = np.zeros((4, 64), bfloat16)
    summary = dk.summary(through, x, x, dk.bias(x[0]) | dk.gelu_tanh, cc=(8, 0))
    assert ".target sm_80" in summary.ptx and summary.cc == (8, 0) and summary.registers
    assert 128 in summary.loads["global"] and set(summary.loads) == {"global"}
    assert summary.findings == []


def test_the_parameters_lie_where_the_driver_expects_them():
    """A repeated launch hands the driver one buffer, so its padding must be the kernel's."""
    kernel = cuda.jit(lambda a, b, z, c, v, d, w, x, nothing, e: None)
    args = True, np.int8(1), np.complex64(1), np.float16(1), dk.uint8x2(1, 2), np.float32(1), 1j
    args += np.ones(1), None, np.int16(1)
    places, end = [], 0
    declared = r"\.param (?:\.align (\d+) )?\.[a-z](\d+) \w+(?:\[(\d+)\])?"
    for alignment, bits, count in re.findall(declared, dk.summary(kernel, *args).ptx):
        size = int(count or int(bits) // 8)
        places.append(end + -end % int(alignment or size))
        end = places[-1] + size
    (launch,) = plan_of(plan_launch, (args,), (kernel, 1, 1, 0, None), H100).launches
    assert (launch.parameters.positions, len(launch.parameters.template)) == (places, end)
    assert f".entry {launch.kernel._symbol}(" in dk.summary(kernel, *args).ptx


class Pair(NamedTuple):
    data: np.ndarray
    shift: int


def test_arguments_of_every_kind():
    @cuda.jit
    def kernel(flag, small, z, nothing, v, pair, single, vectors, out):
        out[0], out[1], out[2], out[3] = flag, small, z.imag, v.sum()
        out[4], out[5], out[6] = pair.data[1] + pair.shift, single, vectors[1].y
        vectors[0] = vectors[1] * 2

    packed = np.zeros(2, [("tag", "u1"), ("data", "f4")])
    packed["data"] = 3, 4
    vectors, out = np.arange(4, dtype="f"), np.zeros(7)
    args = True, np.int8(-3), 1 + 2j, None, dk.float32x4(1, 2, 3, 4), Pair(packed["data"], 10)
    if ran(kernel, 1, 1, *args, np.float32(0.25), dk.view(vectors, dk.float32x2), out):
        assert_array_equal(out, [1, -3, 2, 10, 14, 0.25, 3])
        assert_array_equal(vectors, [4, 6, 2, 3])


def test_values_that_meet_after_a_branch_or_a_loop():
    """If these values were structs, CUDA 13.0's linker would never return."""

    @cuda.jit
    def kernel(x, y, turns, out):
        i = cuda.grid(1)
        first, here, there = x[i], x, y
        total = first + first if i else first
        for _ in range(turns):
            total = total * 2 + here[i]
            here, there = there, here
        out[i] = (-total, total + first)[i]

    x, y, out = np.arange(24, dtype="f").reshape(3, 2, 4)
    views = [dk.view(array.ravel(), dk.float32x4) for array in (x, y, out)]
    if ran(kernel, 1, 2, *views[:2], 2, views[2]):
        assert_array_equal(out, [-6 * x[0] - y[0], 11 * x[1] + y[1]])


@pytest.mark.parametrize("kind", [dk.uint8x3, dk.vector(np.float16, 6)], ids=str)
def test_no_access_is_wider_than_its_types_alignment(kind):
    @cuda.jit
    def kernel(x, step):
        x[cuda.grid(1)] = x[cuda.grid(1) + 1] + step

    summary = dk.summary(kernel, dk.view(np.zeros(4 * kind.size, kind.real_dtype), kind), kind(1))
    assert max(summary.stores["global"] | summary.loads["global"]) == 8 * kind.numba_type.alignment


def test_values_in_globals_loops_tuples_and_device_functions():
    @cuda.jit
    def kernel(x, turns, out):
        both = dk.load(x, 0, 4), HALF
        for _ in range(turns):
            both = doubled(both[1]), both[0]
        a, b = both[0][2:]
        total = 0.0
        for lane in SQUASH(both[1].astype(np.float32)):
            total += lane
        for place in dk.unroll(2):
            out[place] = b if place else a
        out[2] = total

    x, out = np.array([-1, 0, 1, 2], np.float16), np.zeros(3)
    if ran(kernel, 1, 1, x, 2, out):
        assert_allclose(out, [2, 4, 4 * np.tanh(1)], rtol=1e-5)


def test_threads_work_together(rng):
    @cuda.jit
    def kernel(x, sums, totals, tile_sum):
        t, slots = cuda.threadIdx.x, cuda.shared.array(256, np.int32)
        v = dk.load(x, 4 * t, 4)
        dk.store(slots, 4 * t, v)
        totals[t] = dk.block_scan(v.sum(), lambda a, b: a + b, 0)
        dk.atomic_add(sums, 0, dk.block_reduce(v, max))
        tile_sum[t] = dk.load(slots, 252 - 4 * t, 4).sum()

    x = rng.integers(-99, 99, 256, np.int32)
    sums, totals, tile_sum = np.zeros(4, np.int32), *np.zeros((2, 64), np.int32)
    if ran(kernel, 1, 64, x, sums, totals, tile_sum):
        each = x.reshape(64, 4)
        assert_array_equal(sums, 64 * each.max(0))
        assert_array_equal(totals, np.cumsum(each.sum(1)) - each.sum(1))
        assert_array_equal(tile_sum, each.sum(1)[::-1])


@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
def test_mx_loads_and_stores(rng, format):
    @cuda.jit
    def copy(source, target):
        index = cuda.blockIdx.x, cuda.threadIdx.x * 32
        dk.store(target, index, dk.load(source, index, 32))

    x = rng.normal(size=(3, 128)).astype("f")
    q, back = dk.mx.quantize(np.zeros_like(x), format), np.zeros_like(x)
    if ran(copy, 3, 4, x, q) & ran(copy, 3, 4, q, back):
        assert_array_equal(back, dk.mx.quantize(x, format).dequantize(np.float32))


def test_random_numbers_are_numba_cudas():
    x, out = np.ones((2, 256), "f"), np.zeros((2, 256), "f")
    if ran(through, (1, 2), 32, x, out, dk.dropout(0.5, 7)):
        assert_array_equal(out, dk.apply(x, dk.dropout(0.5, 7)))


@pytest.mark.gpu
def test_a_plain_launch_takes_epilogs_and_follows_its_stream(torch):
    x, bias = torch.randn(4, 256, device="cuda").bfloat16(), torch.randn(256, device="cuda")
    stream, out = cuda.stream(), torch.zeros_like(x)
    torch.cuda.synchronize()
    through[(1, 4), 32, stream](x, out, dk.bias(bias) | dk.relu)
    stream.synchronize()
    assert torch.equal(out, (x + bias).relu().bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("signature", [None, "void(float32[::1])"])
def test_either_launcher_takes_that_compilers_arrays(signature):
    def square(x):
        dk.store(x, 0, dk.load(x, 0, 4) ** 2)

    kernel = cuda.jit(signature)(square) if signature else cuda.jit(square)
    x = cuda.to_device(np.arange(4, dtype="f"))
    kernel[1, 1](x)
    for _ in range(3):
        dk.launch(kernel, 1, 1, x)
    assert_array_equal(x.copy_to_host()[:3], [0, 1, 2**16])


@pytest.mark.gpu
@own_process()
def test_the_allocator_serves_its_arrays():
    dk.memory.install()
    x = cuda.to_device(np.arange(1 << 18, dtype="f"))
    view = x[4:]
    del x
    assert dk.memory.stats().live_bytes >= 1 << 20 and view.copy_to_host()[0] == 4
    del view
    assert dk.memory.stats().live_bytes == 0


def uses_a_tile(x):
    dk.tile.accumulator(16, 16)


BIASED = dk.bias(np.ones(4, "f"))


@pytest.mark.parametrize(
    "function, message",
    [
        (uses_a_tile, r"dk\.tile\.accumulator does not work .* numba\.cuda\.jit"),
        (lambda x: dk.apply(x, dk.relu), "apply runs on the host"),
        (lambda x: print(dk.load(x, 0, 4)), "print their lanes"),
        (lambda x: dk.store(x, 0, BIASED(dk.load(x, 0, 4), 0)), "must be an argument"),
        (lambda x: cuda.atomic.add(x, 0, dk.load(x, 0, 2)), r"atomic\.add does not take"),
        (lambda x: dk.store(x, 0, dk.load(x, 0, x.size)), r"known when .*test_bridge\.py, line"),
    ],
)
def test_what_is_not_bridged_is_named(function, message):
    with pytest.raises(dk.KernelTypeError, match=message):
        dk.summary(cuda.jit(function), np.zeros(4, "f"))


@pytest.mark.emulator
def test_the_emulator_says_what_to_use():
    x = np.zeros((1, 8), "f")
    with pytest.raises(dk.EmulatorError, match=r"kernel through; run it on a GPU, or use numba"):
        dk.launch(through, 1, 1, x, x, dk.relu)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_imports_does_not_matter(order):
    imports = ["import devkit as dk", "from numba_cuda_mlir import cuda"][::order]
    kernel = "cuda.jit(lambda x: dk.store(x, 0, -dk.load(x, 0, 4)))"
    report = f"import numpy; print(dk.summary({kernel}, numpy.ones(4, 'f')).ptx)"
    assert re.search(r"ld\.global\.v4", output_of("\n".join([*imports, report])))


def test_devkit_alone_imports_none_of_it():
    assert output_of("import devkit, sys; print('numba_cuda_mlir' in sys.modules)") == "False"


def test_other_tests_run_under_it():
    chosen = "tests/devkit/reduce/test_reduce.py", "-k", "lambdas and int8"
    finished = python("-m", "pytest", "-p", "tests.under_mlir", *chosen)
    assert finished.returncode == 0 and "passed" in finished.stdout, finished.stdout
