"""MX from inside a user's kernel."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.lanewise import run_once

from . import oracle
from .oracle import assert_is_mx_of


@pytest.mark.parametrize("lanes", [2, 8, 32])
def test_writing_elements_and_scales_by_hand(rng, lanes):
    @cuda.jit
    def kernel(x, data, scales):
        row, column = cuda.blockIdx.y, cuda.grid(1) * lanes
        v = dk.load(x, (row, column), lanes)
        elements, byte = dk.mx.quantize_block(v, "e5m2", rounding="floor")
        dk.store(data, (row, column), elements)
        if column % 32 == 0 and column < x.shape[1]:
            scales[dk.mx.tiled_offset(row, column, x.shape[1])] = byte

    x = rng.normal(size=(3, 150)).astype(bfloat16)
    data = np.zeros(x.shape, oracle.ELEMENTS["e5m2"])
    scales = np.zeros(dk.mx.tiled_size(x.shape), "B")
    dk.launch(kernel, (3, 3), 32, x, data, scales)
    assert_is_mx_of(dk.mx.MXArray(data, scales, "e5m2", "tiled"), x, "floor")


def test_scale_bytes_decode_and_invert():
    @cuda.jit
    def kernel(values, inverses):
        byte = np.uint8(cuda.grid(1))
        values[byte], inverses[byte] = dk.mx.decode_scale(byte), dk.mx.invert_scale(byte)

    values, inverses = np.zeros(256, np.float32), np.zeros(256, np.int64)
    dk.launch(kernel, 1, 256, values, inverses)
    assert_array_equal(values, [*(2.0 ** np.arange(-127, 128)), np.nan])
    assert inverses.tolist() == [*range(254, -1, -1), 255]


@pytest.mark.parametrize("format", oracle.ELEMENTS)
def test_a_block_spread_over_threads_that_are_not_neighbours(rng, format):
    @cuda.jit
    def round_trip(x):
        index = cuda.threadIdx.x % 8, cuda.threadIdx.x // 8 * 8
        elements, byte = dk.mx.quantize_block(dk.load(x, index, 8), format, spacing=8)
        dk.store(x, index, dk.mx.dequantize_block(elements, byte, format))

    x = (rng.normal(size=(8, 32)) * 10.0 ** np.arange(8)[:, None]).astype(np.float32)
    expected = dk.mx.quantize(x, format).dequantize()
    dk.launch(round_trip, 1, 32, x)
    assert_array_equal(x, expected)


@cuda.jit
def requantize(source, target):
    index = cuda.blockIdx.y, cuda.grid(1) * 8
    dk.store(target, index, dk.load(source, index, 8) + source.shape[0])


@pytest.mark.parametrize("format, layout", [("e4m3", "tiled"), ("e2m1", "rows"), ("e2m3", "rows")])
def test_an_mx_array_is_one_argument(rng, format, layout):
    """The grid overshoots on both axes, and lanes past the edge hold the largest value."""
    q = dk.mx.quantize(rng.uniform(-3.5, -2.5, (3, 77)), "e5m2", layout=layout)
    target = dk.mx.zeros_like(q.data, format, layout)
    dk.launch(requantize, (2, 5), 32, q, target)
    assert_is_mx_of(target, q.dequantize() + 3)


@pytest.mark.parametrize("format", ["e4m3", "e2m1"])
def test_a_load_may_start_anywhere(rng, format):
    @cuda.jit
    def windows(q, out):
        dk.store(out, (cuda.grid(1), 0), dk.mx.load(q, cuda.grid(1) - 10, 8))

    x = rng.normal(size=75) * np.repeat([1, 100, np.nan], 32)[:75]
    q, out = dk.mx.quantize(x, format), np.ones((96, 8), np.float32)
    dk.launch(windows, 1, 96, q, out)
    padded = np.pad(q.dequantize(), (10, 18))
    assert_array_equal(out, np.lib.stride_tricks.sliding_window_view(padded, 8))


def test_a_store_takes_a_rounding(rng):
    @cuda.jit
    def kernel(x, floored, diced):
        column = cuda.grid(1) * 4
        dk.mx.store(floored, column, dk.load(x, column, 4), "floor")
        dk.mx.store(diced, column, dk.load(x, column, 4), "stochastic", seed=7)

    x = rng.normal(size=100).astype(np.float32)
    floored, diced = dk.mx.zeros_like(x), dk.mx.zeros_like(x)
    dk.launch(kernel, 1, 32, x, floored, diced)
    assert_is_mx_of(floored, x, "floor")
    expected = dk.mx.quantize(x, rounding="stochastic", seed=7)
    assert_array_equal(diced.dequantize(), expected.dequantize())


def test_it_stays_in_registers_and_wide():
    q = dk.mx.zeros_like(np.zeros((1, 32), np.float32))
    summary = dk.summary(requantize, q, dk.mx.zeros_like(q.data, "e2m1", "tiled"))
    assert not summary.local_bytes and ".f64" not in summary.ptx
    assert "ld.global.v2" in summary.ptx


@pytest.mark.parametrize(
    "body, message",
    [
        (lambda q, x: dk.mx.load(x, 0, 4), "takes an MXArray first"),
        (lambda q, x: dk.load(q, (0, 0), 4), "needs 1 indices"),
        (lambda q, x: dk.load(q, 0, 2), "e2m1 needs at least 4 lanes"),
        (lambda q, x: dk.load(q, 0, 4, fill=1), "takes no fill"),
        (lambda q, x: dk.store(q, 0, 1.0), "takes a vector of floats"),
        (lambda q, x: dk.mx.block_amax(dk.load(x, 0, 8), 16), "power of two up to 8"),
        (lambda q, x: dk.mx.store(q, 0, dk.load(x, 0, 8), "stochastic"), "needs a seed"),
        (lambda q, x: dk.mx.dequantize_block(dk.load(q.data, 0, 8), 1), "needs the format"),
    ],
)
def test_mistakes(body, message):
    x, device_function = np.zeros(32, np.float32), cuda.jit(device=True)(body)

    def kernel(q, x):
        device_function(q, x)

    with pytest.raises(dk.KernelTypeError, match=message):
        run_once(kernel, dk.mx.zeros_like(x, "e2m1"), x)


def test_a_kernel_takes_blocks_along_the_last_axis():
    q = dk.mx.zeros_like(np.zeros((4, 4), np.float32), axis=0)
    with pytest.raises(ValueError, match=r"with_axis\(-1\)"):
        dk.launch(requantize, 1, 32, q, q)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [np.asarray, cuda.to_device])
def test_plain_and_repeated_launches(rng, place):
    for plain in (True, False, False):
        q = dk.mx.quantize(place(rng.normal(size=(3, 77))))
        target = dk.mx.zeros_like(q.data, "e2m1", "tiled")
        if plain:
            requantize[(1, 3), 32](q, target)
        else:
            dk.launch(requantize, (1, 3), 32, q, target)
        on_host = dk.mx.MXArray(*target.to_numpy(), "e2m1", "tiled", length=77)
        assert_is_mx_of(on_host, dk.mx.MXArray(*q.to_numpy()).dequantize() + 3)
