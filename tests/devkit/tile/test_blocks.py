import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit import tile

as_is, turned = (cuda.jit(device=True, forceinline=True)(f) for f in (lambda t: t, lambda t: t.T))
ORIENTATIONS = pytest.mark.parametrize("a_turned, b_turned", [(0, 0), (0, 1), (1, 0), (1, 1)])


@pytest.fixture
def hopper():
    if dk.uses_gpu() and cuda.get_current_device().compute_capability != (9, 0):
        pytest.skip("needs Hopper, or the emulator")


def operands(rng, shapes, dtypes, turns):
    """As they are stored, and their exact product."""
    a, b = (rng.integers(-4, 5, shape) for shape in shapes)
    stored = [
        (x.T if t else x).astype(d, order="C")
        for x, d, t in zip((a, b), dtypes, turns, strict=True)
    ]
    return *stored, a @ b


@functools.cache
def by_warps(dtype, a_turned, b_turned):
    left, right = (turned if flag else as_is for flag in (a_turned, b_turned))

    @cuda.jit
    def product(a, b, out, epilog):
        a_tile, b_tile = tile.shared(dtype, 64, 64), tile.shared(dtype, 64, 64, 8192)
        tile.copy_async(a_tile, a, (0, 0))
        tile.copy_async(b_tile, b, (0, 0))
        tile.commit_copies()
        tile.wait_copies()
        cuda.syncthreads()
        sums, row = tile.accumulator(32, 64), cuda.threadIdx.x & 32
        tile.multiply(sums, left(a_tile), right(b_tile), row)
        tile.store(out, (row, 0), sums, epilog)

    return product


@ORIENTATIONS
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_product_by_warps(rng, dtype, a_turned, b_turned):
    for m, k, n in [(64, 64, 64), (50, 33, 61)]:
        a, b, expected = operands(rng, [(m, k), (k, n)], [dtype] * 2, (a_turned, b_turned))
        out = np.zeros((m, n), np.float32)
        dk.launch(by_warps(dtype, a_turned, b_turned), 1, 64, a, b, out, dk.relu, shared=16384)
        assert_array_equal(out, np.maximum(expected, 0))


@pytest.mark.parametrize("cc, count", [((7, 5), 128), ((8, 0), 64), ((9, 0), 64), ((12, 0), 64)])
def test_it_compiles_to_tensor_core_instructions(cc, count):
    x = np.zeros((64, 64), np.float16)
    summary = dk.summary(by_warps(np.float16, 0, 1), x, x, x, dk.relu, cc=cc)
    assert (summary.tensor_core, summary.local_bytes) == (count, 0)
    assert ("cp.async.cg" in summary.ptx) == (cc >= (8, 0)) and "ldmatrix" in summary.ptx


def by_warpgroup(a_dtype, b_dtype, a_shape, b_shape, a_turned, b_turned):
    left, right = (turned if flag else as_is for flag in (a_turned, b_turned))
    (a_rows, a_columns), (b_rows, b_columns) = a_shape, b_shape

    @cuda.jit
    def product(a, b, out):
        a_tile = tile.shared(a_dtype, a_rows, a_columns)
        b_tile = tile.shared(b_dtype, b_rows, b_columns, 16384)
        result, arrived = tile.shared(np.float16, 64, 128, 49152), tile.barrier(65536, 1)
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            tile.barrier_expect(arrived, a_tile.nbytes + b_tile.nbytes)
            tile.tma_load(a_tile, a, (0, 0), arrived)
            tile.tma_load(b_tile, b, (0, 0), arrived)
        tile.barrier_wait(arrived, 0)
        sums = tile.accumulator(16, 128)
        tile.wgmma(sums, left(a_tile), right(b_tile))
        tile.wgmma_wait(sums)
        for j in dk.unroll(8):
            row = cuda.threadIdx.x // 32 * 16
            tile.store_fragments(result, row, 16 * j, sums[0, 2 * j], sums[0, 2 * j + 1])
        tile.tma_fence()
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            tile.tma_store(out, (0, 0), result)
            tile.tma_wait()

    return product


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "a_dtype, b_dtype, a_turned, b_turned",
    [
        (np.float16, np.float16, 0, 0),
        (bfloat16, bfloat16, 0, 1),
        (bfloat16, bfloat16, 1, 0),
        (np.float16, np.float16, 1, 1),
        (float8_e4m3fn, float8_e5m2, 0, 1),
    ],
)
def test_a_product_by_a_warpgroup(rng, a_dtype, b_dtype, a_turned, b_turned):
    a, b, expected = operands(
        rng, [(56, 112), (112, 120)], (a_dtype, b_dtype), (a_turned, b_turned)
    )
    a_shape, out = (128, 64) if a_turned else (64, 128), np.zeros((56, 120), np.float16)
    kernel = by_warpgroup(a_dtype, b_dtype, a_shape, (128, 128), a_turned, b_turned)
    maps = tile.TensorMap(a, a_shape[0]), tile.TensorMap(b, 128), tile.TensorMap(out, 64)
    dk.launch(kernel, 1, 128, *maps, shared=65544)
    assert_array_equal(out, expected)
    summary = dk.summary(kernel, *maps, cc=(9, 0))
    assert summary.tensor_core == 4 * a.itemsize and summary.local_bytes == 0


@pytest.mark.usefixtures("hopper")
def test_a_pipeline_hands_over_more_tiles_than_it_has_stages(rng):
    @cuda.jit
    def column_sums(x, out):
        tiles, ring = tile.shared(np.float32, 8, 32), tile.pipeline(3072, 3, 1)
        steps, total = (len(x.array) + 7) // 8, np.float32(0)
        if cuda.threadIdx.x == 32:
            for step in range(steps):
                stage, arrived = tile.acquire(ring, step, tiles.nbytes)
                tile.tma_load(tiles[stage], x, (8 * step, 0), arrived)
            tile.drain(ring, steps)
        elif cuda.threadIdx.x < 32:
            for step in range(steps):
                stage = tile.receive(ring, step)
                for row in range(8):
                    total += tiles[stage].load(row, cuda.laneid & ~1, 2)[cuda.laneid & 1]
                tile.release(ring, step)
            out[cuda.laneid] = total

    place = cuda.to_device if dk.uses_gpu() else np.asarray
    for x in rng.integers(0, 9, (2, 83, 32)).astype(np.float32):  # the second is a repeated launch
        out = place(np.zeros(32, np.float32))
        dk.launch(column_sums, 1, 64, tile.TensorMap(place(x), 8), out, shared=3120)
        assert_array_equal(out.copy_to_host() if dk.uses_gpu() else out, x.sum(0))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("dtype, columns, written", [("f2", 20, 24), ("f2", 24, 24), ("f4", 5, 8)])
def test_a_tma_store_writes_whole_units_of_16_bytes(dtype, columns, written):
    dtype = np.dtype(dtype)
    width = 128 // dtype.itemsize

    @cuda.jit
    def fill(out, whole):
        ones = tile.shared(dtype, 8, width)
        for row in range(8):
            for column in range(0, width, 2):
                ones.store(row, column, dk.vector(dtype, 2)(1))
        tile.tma_fence()
        tile.tma_store(out, (0, 0), ones)
        tile.tma_wait()

    whole, expected = np.zeros((2, 8, width), dtype)
    dk.launch(fill, 1, 1, tile.TensorMap(whole[:5, :columns], 8), whole, shared=1024)
    expected[:5, :written] = 1
    assert_array_equal(whole, expected)


X = np.zeros((16, 64), np.float16)


@pytest.mark.parametrize(
    "array, rows, message",
    [
        (X, 12, "rows must"),
        (X[0], 8, "2 to 5 axes"),
        (X.T, 8, "contiguous"),
        (X[:, 1:], 8, "16 bytes"),
    ],
)
def test_arrays_that_tma_cannot_take(array, rows, message):
    with pytest.raises(ValueError, match=message):
        tile.TensorMap(array, rows)


@pytest.mark.parametrize(
    "body, message",
    [
        (lambda m, t: tile.shared(np.float16, 16, 40), "of 64 columns, not 16 x 40"),
        (lambda m, t: tile.accumulator(8, 16), "multiples of 16"),
        (lambda m, t: tile.multiply(tile.accumulator(16, 16), t, t), "cannot multiply"),
        (lambda m, t: tile.wgmma(tile.accumulator(16, 16), t, t.T), "64 x K"),
        (lambda m, t: tile.tma_load(t, m, (0, 0), 0), "a map for 8 rows"),
        (lambda m, t: tile.copy_async(t.T, m.array, (0, 0)), "not transposed"),
        (lambda m, t: tile.mma(dk.half4(0), dk.half4(0), dk.float32x4(0)), "8 and 4 lanes"),
        (lambda m, t: t.part(0, 3), "does not split into 3"),
    ],
)
def test_misuse_is_named(body, message):
    function = cuda.jit(device=True)(body)

    @cuda.jit
    def kernel(map):
        function(map, tile.shared(np.float16, 16, 64))

    with pytest.raises(dk.KernelTypeError, match=message):
        dk.summary(kernel, tile.TensorMap(X, 8))
