"""`block_fft` against SciPy's transform in extended precision."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.cache.identity import Identity
from devkit.runtime.launch.signatures import signature_of
from tests.processes import python

from .errors import BOUNDS, errors_of, normal, transforming


@pytest.mark.parametrize(
    "dtype, size, lanes, transforms",
    [
        (np.complex64, 32, 4, 5),  # The block is a warp and a part of one.
        (np.complex64, 16, 16, 3),  # A thread has a whole transform.
        (np.complex64, 64, 32, 2),  # A thread takes several butterflies.
        (np.complex64, 1024, 8, 3),  # Pairs share butterflies, and warps take turns.
        (np.complex64, 8192, 8, 1),  # It goes through shared memory in two slices.
        (np.complex128, 16, 2, 1),
        (np.complex128, 8192, 16, 1),  # four slices
        (dk.complex32, 256, 8, 2),
    ],
    ids=str,
)
def test_both_directions_are_as_accurate_as_the_manual_says(dtype, size, lanes, transforms):
    typical, worst = errors_of(dtype, size, lanes, transforms)
    assert typical < BOUNDS[dtype][0] and worst < BOUNDS[dtype][1]


@pytest.mark.parametrize(
    "dtype, size, lanes, transforms",
    [
        (np.complex64, 64, 4, 3),  # One pass lies between the first and the last.
        (np.complex64, 1024, 32, 2),  # None does.
        (np.complex64, 32, 16, 5),  # A thread takes several of the last butterflies.
        (np.complex64, 16, 16, 3),
        (np.complex64, 4096, 4, 1),
        (np.complex128, 2048, 8, 1),
        (dk.complex32, 128, 2, 2),
    ],
    ids=str,
)
def test_the_striped_layout_is_as_accurate(dtype, size, lanes, transforms):
    typical, worst = errors_of(dtype, size, lanes, transforms, layout="striped")
    assert typical < BOUNDS[dtype][0] and worst < BOUNDS[dtype][1]


@pytest.mark.parametrize(
    "size, layout, message", [(8192, "striped", "or the blocked layout"), (64, "rows", "layout")]
)
def test_a_layout_that_does_not_fit_or_exist_is_refused(size, layout, message):
    @cuda.jit
    def kernel():
        dk.block_fft(dk.complex64x8(0), size, layout=layout)

    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(kernel, 1, 1)


@pytest.mark.slow
def test_a_scalar_counts_as_one_lane(rng):
    @cuda.jit
    def transform(x, out):
        out[cuda.threadIdx.x] = dk.block_fft(x[cuda.threadIdx.x], 64)

    dk.launch(transform, 1, 64, x := normal(rng, 64), out := np.empty_like(x))
    assert_allclose(out, np.fft.fft(x), atol=2e-5)


@pytest.mark.slow
def test_constants_impulses_and_nan(rng):
    x = np.zeros((4, 32), np.complex64)
    x[0], x[1, 0], x[2, 7] = 3, 2j, np.nan
    dk.launch(transforming(32, 4, 4), 1, (8, 4), x, out := np.empty_like(x), False)
    assert_array_equal(out[[0, 1, 3]], [[96] + [0] * 31, [2j] * 32, [0] * 32])
    assert np.isnan(out[2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("size, transforms", [(32, 12), (256, 1)])
def test_calls_in_a_loop_and_in_device_functions_do_not_race(rng, size, transforms):
    @cuda.jit(device=True)
    def back(v):
        return dk.block_fft(v, size, inverse=True, transforms=transforms)

    @cuda.jit(fastmath=True)
    def filter_again_and_again(x, response, times):
        index = cuda.threadIdx.y, cuda.threadIdx.x * 4
        v = dk.load(x, index, 4)
        for _ in range(times):
            v = back(dk.block_fft(v, size, transforms=transforms) * dk.load(response, index[1], 4))
        dk.store(x, index, v)

    x, response = normal(rng, transforms, size), np.exp(1j * normal(rng, size).real)
    expected = np.fft.ifft(np.fft.fft(x) * response**3)
    dk.launch(filter_again_and_again, 1, (size // 4, transforms), x, response, 3)
    assert_allclose(x, expected, atol=1e-5)


@pytest.mark.slow
def test_sizes_share_a_buffer_where_two_would_not_fit(rng):
    @cuda.jit
    def two_sizes(x, y):
        row, thread = cuda.threadIdx.y, cuda.threadIdx.x
        small = dk.block_fft(dk.load(x, (row, thread * 4), 4), 128, transforms=16)
        large = dk.block_fft(dk.load(y, (row, thread * 8), 8), 256, transforms=16)
        dk.store(x, (row, thread * 4), dk.block_fft(small, 128, transforms=16))
        dk.store(y, (row, thread * 8), large)

    x, y = normal(rng, 16, 128), normal(rng, 16, 256)
    expected = np.fft.fft(np.fft.fft(x)), np.fft.fft(y)
    dk.launch(two_sizes, 1, (32, 16), x, y)
    assert_allclose(x, expected[0], atol=4e-4)
    assert_allclose(y, expected[1], atol=4e-5)
    assert dk.summary(two_sizes, x, y).shared_bytes < 1.1 * y.nbytes


@pytest.mark.parametrize(
    "kind, size, transforms, message",
    [
        (dk.complex64x4, 48, 1, "must be a power of two, not 48"),
        (dk.complex64x4, 0, 1, "size of block_fft.. must be a positive integer, not 0"),
        (dk.complex64x4, 64.0, 1, "size of block_fft"),
        (dk.complex64x4, 64, -1, "transforms of block_fft.. must be a positive integer, not -1"),
        (dk.complex64x32, 16, 1, "lane count that divides the size 16, not 32"),
        (dk.complex64x4, 8192, 1, "needs 2048 threads, and a block has at most 1024"),
        (dk.complex64x2, 64, 33, "transforms=33 needs 1056 threads"),
        (dk.complex128x16, 16384, 1, "size 16384 in complex128 .* too much shared memory"),
        (dk.float32x2, 64, 1, "takes a complex vector, not float32x2"),
    ],
    ids=str,
)
def test_what_cannot_be_transformed_is_refused(kind, size, transforms, message):
    @cuda.jit
    def kernel():
        dk.block_fft(kind(0), size, transforms=transforms)

    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(kernel, 1, 1)


def test_a_size_that_is_not_constant_is_refused():
    @cuda.jit
    def kernel(x):
        dk.block_fft(dk.load(x, 0, 4), x.size)

    with pytest.raises(dk.KernelTypeError, match=r"size of block_fft.* when the kernel compiles"):
        dk.launch(kernel, 1, 16, np.zeros(64, np.complex64))


@pytest.mark.emulator
@pytest.mark.parametrize(
    "block, found", [((16, 5), "x = 16"), ((4, 5), "x = 4"), (8, "y = 1"), ((8, 5, 2), "z = 2")]
)
def test_a_block_of_another_shape_stops_the_kernel(block, found):
    x = np.zeros((5, 32), np.complex64)
    with pytest.raises(dk.EmulatorError, match=rf"blockDim.{found}, .* a block of \(8, 5, 1\)"):
        dk.launch(transforming(32, 4, 5), 1, block, x, x.copy(), False)


@pytest.mark.gpu
def test_a_gpu_names_the_block_too():
    """A failed assertion ends the context, so this runs in a process of its own."""
    program = (
        "from tests.devkit.fft.errors import *; x = np.zeros((5, 32), np.complex64);"
        "dk.launch(transforming(32, 4, 5), 1, 8, x, x.copy(), False)"
    )
    finished = python("-c", program)
    assert finished.returncode and "needs a block of (8, 5, 1)" in finished.stderr + finished.stdout


def test_a_kernel_that_transforms_has_a_key_in_the_cache():
    x = np.zeros((5, 32), np.complex64)
    kernels = transforming(32, 4, 5), transforming(32, 8, 5)
    assert len({Identity(k, signature_of(k, (x, x, False))).digest for k in kernels}) == 2
