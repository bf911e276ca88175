"""The emulator reports the copies and barriers that Hopper refuses."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit import tile

pytestmark = pytest.mark.emulator
X = np.arange(16 * 128, dtype=np.float16).reshape(16, 128)


@cuda.jit
def move(x, out, source, target, offset, arrivals, size):
    t, arrived = tile.shared(np.float16, 8, 64, offset), tile.barrier(4096, arrivals)
    tile.barrier_expect(arrived, size)
    tile.tma_load(t, x, source, arrived)
    tile.barrier_wait(arrived, 0)
    tile.tma_store(out, target, t)
    tile.tma_wait()


def moved(source=(0, 0), target=(0, 0), offset=0, arrivals=1, size=1024):
    out = np.zeros_like(X)
    maps = tile.TensorMap(X, 8), tile.TensorMap(out, 8)
    dk.launch(move, 1, 1, *maps, source, target, offset, arrivals, size, shared=4104)
    return out


def test_a_load_may_start_before_the_array_and_a_store_may_end_after_it():
    expected = np.zeros_like(X)
    expected[13:, 104:] = X[:3, :24]
    assert_array_equal(moved(source=(-3, -8), target=(10, 96), offset=1024), expected)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"source": (0, 4)}, "column 4, and a box must start on a multiple of 16 bytes"),
        ({"target": (0, 9)}, "column 9"),
        ({"target": (-1, 0)}, "tma_store the coordinate -1"),
        ({"target": (0, -8)}, "tma_store the coordinate -8"),
        ({"source": (2**32, 0)}, "coordinate 4294967296, which does not fit"),
        ({"offset": 128}, "tile at the offset 128"),
        ({"offset": 4096}, "outside"),
        ({"arrivals": 0}, "barrier for 0 arrivals"),
        ({"size": 1030}, "expect 1030 bytes"),
        ({"size": 2**20}, "expect 1048576 bytes"),
    ],
)
def test_what_the_hardware_refuses(change, message):
    with pytest.raises(dk.EmulatorError, match=rf"move \(.*line \d+\): thread .*{message}"):
        moved(**change)


def test_a_stride_that_a_descriptor_cannot_hold():
    far = np.lib.stride_tricks.as_strided(X, (2, 64), (2**40, 2))
    with pytest.raises(ValueError, match=r"2\^40"):
        tile.TensorMap(far, 8)


def test_a_multicast_wider_than_its_mask():
    @cuda.jit
    def kernel(x):
        tile.tma_load(tile.shared(np.float16, 8, 64), x, (0, 0), 0, 17)

    with pytest.raises(dk.KernelTypeError, match="1 to 16 blocks, not 17"):
        dk.summary(kernel, tile.TensorMap(X, 8))
