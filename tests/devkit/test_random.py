import functools

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.lanewise import run_once

# From the known-answer tests of Random123 (D. E. Shaw Research).
KNOWN = [
    ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize("given, expected", KNOWN)
def test_philox_gives_the_published_answers(given, expected):
    def kernel(x):
        dk.store(x, 0, dk.random.philox(dk.load(x, 0, 4), dk.load(x, 4, 2)))

    x = np.array(given, np.uint32)
    run_once(kernel, x)
    assert x[:4].tolist() == expected


@functools.cache
def filler(function, lanes):
    step = lanes or 1

    @cuda.jit
    def fill(out, seed, start):
        index = cuda.blockIdx.y, start + cuda.grid(1) * step
        dk.store(out, index, function(seed, index, lanes))

    return fill


def drawn(function, lanes, shape=(3, 100), seed=7, start=0):
    out = np.zeros(shape)
    dk.launch(
        filler(function, lanes),
        (-(-shape[1] // (lanes or 1) // 128) + 1, shape[0]),
        128,
        out,
        seed,
        start,
    )
    return out


@pytest.mark.parametrize("function", [dk.random.bits, dk.random.uniform, dk.random.normal])
def test_a_value_depends_only_on_the_seed_and_the_index(function):
    expected = drawn(function, None)
    for lanes, start in [(2, 0), (2, -1), (4, -2), (16, 0), (16, -3)]:
        assert_array_equal(drawn(function, lanes, start=start), expected)
    assert len(np.unique([expected, drawn(function, None, seed=7 + 2**32)])) == 600


def test_the_counter_is_the_index():
    def kernel(out):
        dk.store(
            out,
            (0, 0),
            dk.random.bits(
                0x299F31D0A4093822, (0x03707344, 0x13198A2E, 0x85A308D3, 0x243F6A88 * 4), 4
            ),
        )
        out[1, 0], out[1, 1] = dk.random.bits(0, 1), dk.random.bits(0, (0, 0, 0, 0, 1))
        out[1, 2], out[1, 3] = dk.random.bits(0, 2**34 + 1), dk.random.bits(0, (1, 0, 0, 0, 1))

    out = np.zeros((2, 4), np.uint32)
    run_once(kernel, out)
    assert out[0].tolist() == KNOWN[2][1]
    assert out[1, 0] == out[1, 1] == KNOWN[0][1][1] and len(set(out[1])) == 3


def test_the_distributions():
    uniform, normal = (drawn(f, 16, (16, 8192)) for f in (dk.random.uniform, dk.random.normal))
    assert 0 <= uniform.min() < uniform.max() < 1
    assert np.abs(np.sort(uniform, None) - np.linspace(0, 1, uniform.size)).max() < 0.005
    moments = [np.mean(normal**k) for k in (1, 2, 3, 4)]
    assert np.allclose(moments, [0, 1, 0, 3], atol=[0.01, 0.015, 0.04, 0.1])


def test_dropout_is_the_same_for_every_caller():
    x = np.ones((3, 100))
    expected = np.where(drawn(dk.random.bits, None) >= 0.25 * 2**32, 4 / 3, 0)
    for dtype in (np.float16, np.float32, np.float64):
        assert_array_equal(dk.apply(x.astype(dtype), dk.dropout(0.25, 7)), expected.astype(dtype))
    assert_array_equal(dk.mx.quantize(x, epilog=dk.dropout(0.25, 7)).dequantize() > 0, expected > 0)
    assert dk.apply(x, dk.dropout(0, 1)).all() and not dk.apply(x, dk.dropout(1, -1)).any()


@pytest.mark.parametrize("p, seed", [(1.5, 0), (float("nan"), 0), ("0.5", 0), (0.5, 2**64)])
def test_a_bad_dropout(p, seed):
    with pytest.raises(ValueError, match=r"(p|seed) must"):
        dk.dropout(p, seed)
