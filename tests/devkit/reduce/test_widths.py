"""`width=` on the reductions and scans of a warp."""

import itertools
import math
import operator

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

from .test_reduce import PRIME, then


@pytest.mark.parametrize("width", [8, 1, 2, 16])
def test_each_group_is_a_warp_of_its_own(rng, width):
    @cuda.jit
    def kernel(maps, out):
        t = cuda.threadIdx.x + cuda.blockDim.x * cuda.threadIdx.y
        own = maps[t, 0], maps[t, 1]
        out[0, t] = dk.warp_reduce(own, then, width)[1]
        out[1, t] = dk.warp_scan(own, then, width=width)[1]
        out[2, t] = dk.warp_scan(own, then, (1, 5), width)[1]

    for block in (64, 1), (5, 9), (3, 1), (40, 1):  # The last group may be short.
        count = math.prod(block)
        maps, out = rng.integers(1, PRIME, (count, 2)), np.zeros((3, count), int)
        dk.launch(kernel, 1, block, maps, out)
        for start in range(0, count, width):
            group, got = maps[start : start + width], out[:, start : start + width]
            inclusive = [b for _, b in itertools.accumulate(group, then)]
            exclusive = [b for _, b in itertools.accumulate(group[:-1], then, initial=(1, 5))]
            assert got.tolist() == [inclusive[-1:] * len(group), inclusive, exclusive]


@pytest.mark.slow
def test_groups_may_take_different_branches(rng):
    @cuda.jit
    def kernel(x, out):
        t = cuda.threadIdx.x
        if t // 4 % 3 == 0:
            dk.store(out, (t, 0), dk.warp_reduce(dk.load(x, (t, 0), 2), operator.add, width=4))
        elif t // 4 % 3 == 1:
            dk.store(out, (t, 0), dk.warp_scan(dk.load(x, (t, 0), 2), max, width=4))
        cuda.syncthreads()

    x, out = rng.integers(100, 256, (12, 4, 2), np.uint8), np.zeros((12, 4, 2), int)
    dk.launch(kernel, 1, 48, x.reshape(48, 2), out.reshape(48, 2))
    assert (out[::3] == x[::3].sum(1, keepdims=True)).all() and not out[2::3].any()
    assert_array_equal(out[1::3], np.maximum.accumulate(x[1::3], 1))


@pytest.mark.parametrize("width", [3, 0, 64, -8, True, "8"])
def test_a_width_is_a_power_of_two_up_to_32(width):
    @cuda.jit
    def kernel(x):
        x[0] = dk.warp_scan(x[0], max, width=width)

    with pytest.raises(dk.KernelTypeError, match="width must be 1, 2, 4, 8, 16 or 32"):
        dk.launch(kernel, 1, 1, np.zeros(1))


def test_a_width_is_a_constant():
    @cuda.jit
    def kernel(x):
        x[0] = dk.warp_reduce(x[0], max, width=x.size)

    with pytest.raises(dk.KernelTypeError, match="width must be"):
        dk.launch(kernel, 1, 1, np.zeros(1))
