import itertools

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.reduce.bitonic import Network
from tests.benchmarks import sort_and_scan
from tests.typing_ext.codegen.test_instructions import ARCHITECTURES

INTEGERS = [np.dtype(f"{kind}int{bits}") for bits in (32, 8, 16, 64) for kind in ("", "u")]
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
FLOATS += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def bits_of(x):
    return x.view(f"u{x.itemsize}")


def stable_order(row, descending):
    """Python's sort is stable in both directions, and compares integers of any size exactly."""
    keys = row.tolist()
    numbers = [i for i, key in enumerate(keys) if key == key]
    numbers.sort(key=keys.__getitem__, reverse=descending)
    return numbers + [i for i, key in enumerate(keys) if key != key]


def hard_rows(rng, dtype, size):
    """Return rows of any bits, of keys one bit apart, of special values, and of small numbers."""
    if dtype is bool:
        return rng.integers(0, 2, (2, size)).astype(bool)
    word, width = np.dtype(f"u{np.dtype(dtype).itemsize}"), 8 * np.dtype(dtype).itemsize
    anything = rng.integers(0, 2**width, size, word)
    close = anything[0] ^ word.type(1) << rng.integers(0, width, size, word)
    sign = 2 ** (width - 1)
    edges = np.array([0, 1, sign - 2, sign - 1, sign, sign + 1, 2 * sign - 1], word).view(dtype)
    if dtype in FLOATS:
        edges = np.concatenate([edges, np.array([np.inf, -np.inf, np.nan]).astype(dtype)])
    ordinary = np.array([key for key in edges if key == key and bits_of(key) != sign], dtype)
    rows = (
        anything.view(dtype),
        close.view(dtype),
        rng.choice(edges, size),
        rng.choice(ordinary, size),
    )
    return np.stack([*rows, rng.integers(0, 100, size).astype(dtype)])


def check_sorts(x, lanes):
    """Sort each row in both directions, alone and with places, and compare every bit."""
    size = x.shape[1]

    @cuda.jit
    def kernel(x, places, descending, alone, keys, order):
        index = cuda.blockIdx.x, cuda.threadIdx.x * lanes
        v = dk.load(x, index, lanes)
        dk.store(alone, index, dk.block_sort(v, size, descending=descending))
        v, moved = dk.block_sort(v, size, dk.load(places, index[1], lanes), descending)
        dk.store(keys, index, v)
        dk.store(order, index, moved)

    for descending in False, True:
        alone, keys, order = np.zeros_like(x), np.zeros_like(x), np.zeros(x.shape, np.int32)
        places = np.arange(size, dtype=np.int32)
        dk.launch(kernel, len(x), size // lanes, x, places, descending, alone, keys, order)
        assert_array_equal(order, [stable_order(row, descending) for row in x])
        assert_array_equal(bits_of(keys), bits_of(np.take_along_axis(x, order, 1)))
        assert_array_equal(bits_of(alone), bits_of(keys))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, bool], ids=lambda t: np.dtype(t).name)
def test_every_real_type_sorts_stably_with_nan_last(rng, dtype):
    check_sorts(hard_rows(rng, dtype, 40), 4)


@pytest.mark.slow
@pytest.mark.parametrize("threads, lanes", [(1, 2), (33, 32), (128, 8)])
def test_blocks_of_any_size(rng, threads, lanes):
    check_sorts(hard_rows(rng, np.float32, threads * lanes)[[0, 4]], lanes)


@pytest.mark.slow
def test_the_largest_block(rng):
    x = rng.standard_normal((1, 8192), np.float32).round(2)
    out, order = np.zeros_like(x), np.zeros(x.shape, np.int32)
    dk.launch(sort_and_scan.row_sort(8192, 8, True), 1, 1024, x, out, order)
    assert_array_equal((out, order), (np.sort(x), np.argsort(x, kind="stable")))


@pytest.mark.slow
@pytest.mark.parametrize("size, dtype", [(100, np.float16), (1, np.int64)])
def test_a_scalar_is_one_lane(rng, size, dtype):
    @cuda.jit
    def kernel(x, order):
        t = cuda.threadIdx.x
        x[t], order[t] = dk.block_sort(x[t], size, values=t, descending=True)

    given = hard_rows(rng, dtype, size)[2]
    dk.launch(kernel, 1, size, x := given.copy(), order := np.zeros(size, int))
    assert order.tolist() == stable_order(given, True)
    assert_array_equal(bits_of(x), bits_of(given[order]))


@pytest.mark.slow
def test_values_of_any_type_follow_their_keys_in_a_loop(rng):
    @cuda.jit
    def by_columns(keys, z, small):
        i = cuda.threadIdx.x * 4
        a, b, c = dk.load(z, i, 4), dk.load(small, i, 4), dk.load(keys, (1, i), 4)
        v, mask = dk.load(keys, (0, i), 4), b > 0
        for _ in range(2):
            v, (c, a, (b, mask)) = dk.block_sort(v, 40, (c, a, (b, mask)))
            v, c = c, v
        dk.store(z, i, a)
        dk.store(small, i, dk.where(mask, b, 0))

    keys, small = rng.integers(0, 5, (2, 40), np.int8), rng.integers(-99, 99, 40, np.int8)
    z, order = rng.standard_normal(80).view(np.complex128), np.lexsort(keys)
    expected = z[order], np.maximum(small, 0)[order]
    dk.launch(by_columns, 1, 10, keys, z, small)
    assert_array_equal((z, small), expected)


def test_every_network_has_workers_for_its_jobs_and_fits_in_shared_memory():
    for lanes, threads in itertools.product(range(1, 33), (1, 3, 31, 32, 33, 255, 256, 257, 1024)):
        network = Network(threads, lanes)
        if network.size <= 8192:
            assert 2 <= network.window <= min(5, network.phases) and network.workers <= threads
            assert 4 * network.slot(2**network.phases) <= 40 * 1024
            stages = sum(step.stages for step in network.passes())
            assert stages == sum(range(network.window + 1, network.phases + 1))


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize("block, cause", [(32, r"blockDim\.x = 32"), ((10, 2), r"blockDim\.y = 2")])
def test_a_block_of_another_shape_stops_the_kernel(block, cause):
    @cuda.jit
    def kernel(x):
        dk.store(x, 0, dk.block_sort(dk.load(x, 0, 4), 40))

    with pytest.raises(dk.EmulatorError, match=rf"{cause}.*needs a block of \(10, 1, 1\)"):
        dk.launch(kernel, 1, block, np.zeros(4, np.float32))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: dk.block_sort(dk.float32x4(0), 30), "divides the size 30, not 4"),
        (lambda x: dk.block_sort(dk.float32x4(0), 0), "positive integer, not 0"),
        (lambda x: dk.block_sort(dk.float32x4(0), x.size), "size of block_sort"),
        (lambda x: dk.block_sort(dk.float32x4(0), 8192), "needs 2048 threads"),
        (lambda x: dk.block_sort(dk.float32x32(0), 16384), "at most 8192 keys"),
        (lambda x: dk.block_sort(dk.complex64x2(0), 64), "real numbers, not complex64x2"),
        (lambda x: dk.block_sort(x, 64), "real numbers, not array"),
        (lambda x: dk.block_sort(dk.float32x4(0), 64, dk.int32x2(0)), "int32x2 has 2"),
        (lambda x: dk.block_sort(x[0], 64, x), "`values` of block_sort"),
        (lambda x: dk.block_sort(x[0], 64, descending="yes"), "True or False"),
    ],
)
def test_mistakes_are_refused_by_name(call, message):
    function = cuda.jit(call, device=True)

    @cuda.jit
    def kernel(x):
        function(x)

    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(kernel, 1, 1, np.zeros(1))


@pytest.mark.slow
@pytest.mark.parametrize("cc", ARCHITECTURES)
def test_it_compiles_to_straight_code_in_registers(cc):
    x = np.zeros((1, 4), np.float32)
    summary = dk.summary(sort_and_scan.row_sort(128, 4, True), x, x, x.view(np.int32), cc=cc)
    assert (summary.local_bytes, summary.float64) == (0, 0)
    assert summary.ptx.count("min.u32") == 2 * sum(range(1, 8))  # Each stage has two pairs.


@pytest.mark.slow
def test_a_full_block_gets_few_enough_registers_to_launch():
    @cuda.jit
    def kernel(x, carried):
        i = cuda.threadIdx.x * 8
        keys, values = dk.block_sort(dk.load(x, i, 8), 8192, values=dk.load(carried, i, 8))
        dk.store(x, i, keys)
        dk.store(carried, i, values)

    report = dk.summary(kernel, np.zeros(8192), np.zeros(8192, np.complex128), block=1024)
    assert report.registers <= 64 and report.resident_blocks == 1
