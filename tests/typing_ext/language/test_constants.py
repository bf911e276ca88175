import collections

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

RADIUS, WIDTH, SIZES = 3, np.int32(4), (2, 6)
CONFIG = collections.namedtuple("Config", "lanes")(5)
X = np.arange(1, 33, dtype=np.float32)


def result_of(function, *args):
    dk.launch(cuda.jit(function), 1, 1, X, out := np.zeros(32, np.float32), *args)
    return out


@cuda.jit(device=True)
def doubled(x, lanes):
    return dk.load(x, 0, 2 * lanes)


def test_lane_counts():
    closed = np.uint8(7)

    def counts(x, out):
        v, (low, high) = dk.load(x, 0, WIDTH), SIZES
        out[0] = len(v)
        out[1] = len(dk.load(x, 0, 2 * (RADIUS - 1) + 1))
        out[2] = len(dk.load(x, 0, lanes=closed << 2))
        out[3] = len(dk.vector(x.dtype, len(v) // 2 + v.size)(0))
        out[4] = len(dk.load(x, 0, max(SIZES[1], -RADIUS) + CONFIG.lanes))
        out[5] = len(dk.load(x, 0, high - low + x.ndim + len(x.shape)))
        out[6] = len(dk.load(x, 0, 8 if RADIUS > 2 else 16))
        out[7] = len(doubled(x, RADIUS + 1))

    assert_array_equal(result_of(counts)[:8], [4, 5, 28, 6, 11, 6, 8, 8])


def test_slices_and_bounds():
    def sums(x, out):
        v = dk.load(x, 0, 8)
        dk.store(out, 0, v[: len(v) // 2] + v[len(v) - WIDTH :])
        dk.store(out, 4, v[RADIUS + 1 : -RADIUS - 4 : -2])
        for offset in dk.unroll(-RADIUS, RADIUS + 1, RADIUS - 1):
            out[12 + offset] = offset

    assert_array_equal(result_of(sums)[:16], [6, 8, 10, 12, 5, 3, 0, 0, 0, -3, 0, -1, 0, 1, 0, 3])


def test_an_unrolled_loops_variable():
    def windows(x, out):
        v, total = dk.load(x, 0, 10), 0
        for k in dk.unroll(2 * RADIUS + 1):
            total += v[k : k + 4]
        dk.store(out, 0, total)
        for k in dk.unroll(1, 5):
            out[3 + k] = dk.load(x, 0, k).sum()
            for j in dk.unroll(k, 4):
                out[7 + k] += v[k : j + 1].sum()
        out[12] = k

    assert_array_equal(result_of(windows)[:13], [28, 35, 42, 49, 1, 3, 6, 10, 16, 10, 4, 0, 4])


def test_control_flow_in_a_copied_loop():
    def search(x, out, wanted):
        v, width = dk.load(x, 0, 8), 1
        for k in dk.unroll(12):
            if k + 2 > len(v):
                continue
            for _ in range(wanted):
                out[k] += 1
            if v[k : k + 2].sum() == wanted:
                dk.store(out, 16, v[k:])
                break
        else:
            out[15] = -1
        for k in dk.unroll(4):
            out[24 + k] = v[:width].sum()
            width *= 2

    found, missed = result_of(search, 9), result_of(search, 2)
    assert_array_equal(found[:21], [9] * 4 + [0] * 12 + [4, 5, 6, 7, 8])
    assert_array_equal(missed[:17], [2] * 7 + [0] * 8 + [-1, 0])
    assert_array_equal(found[24:28], [1, 3, 10, 36])


def test_the_extents_of_tiles_and_shared_arrays():
    def extents(x, out):
        shared = cuda.shared.array((WIDTH + 2 * RADIUS, RADIUS), np.float32)
        out[0], out[1] = shared.shape
        out[2] = len(cuda.local.array(2 * RADIUS, np.float32))
        tile = dk.tile.shared(np.float16, 2 * WIDTH, 16 * WIDTH)
        out[3] = len(tile.load(0, 0, tile.rows // 4))

    kernel, out = cuda.jit(extents), np.zeros(4, np.float32)
    dk.launch(kernel, 1, 1, X, out, shared=2048)
    assert_array_equal(out, [10, 3, 6, 2])


def in_a_plain_loop(x, out, n):
    for turn in range(1, 3):
        dk.load(x, 0, turn)


def through_a_name(x, out, n):
    rows = x.shape[0]
    dk.unroll(n - n, rows + 1)


def in_a_long_loop(x, out, n):
    for k in dk.unroll(200):
        dk.load(x, 0, k % 4 + 1)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x, out, n: dk.load(x, x.size, 2 * n), r"count must .* `n` is not \(.*test_const"),
        (lambda x, out, n: doubled(x, cuda.threadIdx.x + n), "`cuda.threadIdx.x` is not"),
        (lambda x, out, n: dk.load(x, n, 4 // (RADIUS - 3)), "lane count must be known"),
        (lambda x, out, n: dk.load(x, 0, RADIUS * 11), "1 to 32 lanes, not 33"),
        (lambda x, out, n: dk.load(x, 0, RADIUS / 3), "must be an integer, not float64"),
        (in_a_plain_loop, "`turn` is not"),
        (through_a_name, "each bound of unroll.*`rows` is not"),
        (in_a_long_loop, "at most 128 turns"),
    ],
)
def test_an_error_names_what_is_not_constant(function, message):
    with pytest.raises(dk.KernelTypeError, match=message):
        result_of(function, 1)
