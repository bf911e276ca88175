import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", "i4"])
def test_cross_has_numpys_bits(rng, dtype):
    @cuda.jit
    def normals(a, b, out):
        index = cuda.grid(1), 0
        dk.store(out, index, dk.cross(dk.load(a, index, 3), dk.load(b, index, 3)))

    a, b = (rng.standard_normal((2, 64, 3)) * 9).astype(dtype)
    dk.launch(normals, 1, 64, a, b, out := np.empty_like(a))
    assert_array_equal(out, np.cross(a, b))


@pytest.mark.parametrize("dtype, lanes", [("f4", 3), ("f8", 32), ("f2", 2), ("c8", 5), ("i1", 1)])
def test_norm_over_the_whole_range(rng, dtype, lanes):
    @cuda.jit
    def lengths(x, out):
        out[cuda.grid(1)] = dk.norm(dk.load(x, (cuda.grid(1), 0), lanes))

    if dtype == "i1":
        x = np.int8([[-128], [0], [5]])
    else:
        limits = np.finfo(dtype)
        sizes = np.geomspace(float(limits.tiny), float(limits.max) / 64, 200)[:, None]
        x = (rng.uniform(1, 2, (200, lanes)) * sizes * (1j + 1 if "c" in dtype else -1)).astype(
            dtype
        )
        x[:3, 0], x[0] = (0, np.inf, np.nan), 0
    dk.launch(lengths, 1, len(x), x, out := np.empty(len(x)))
    expected = np.hypot.reduce(abs(x.astype(np.complex128)), axis=1, initial=0)
    assert_allclose(out, expected, 1e-15 if dtype == "f8" else 3e-7)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda: dk.cross(dk.float32x3(1), dk.float32x4(1)), "three lanes, not float32x4"),
        (lambda: dk.norm(1.0), "takes a vector, not float64"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(cuda.jit(function), 1, 1)
