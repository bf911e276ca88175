import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk


@pytest.mark.parametrize(
    "shape, inner, halo, mode, dtype, block",
    [
        ((37, 70), (8, 32), 2, "reflect", "f4", (32, 4)),
        ((100,), (24,), 5, None, "f2", 7),
        ((9, 11, 3), (4, 4, 3), (1, 2, 0), "edge", "u1", (4, 4, 3)),
        ((3, 5, 6), (2, 5), 7, "wrap", "c16", 64),
    ],
)
def test_every_tile_matches_np_pad(rng, shape, inner, halo, mode, dtype, block):
    widths = np.broadcast_to(halo, len(inner))
    extents, rank = tuple((inner + 2 * widths).tolist()), len(shape)
    element = np.result_type(dtype, np.float32).type

    @cuda.jit
    def copies(x, corner, out):
        tile = cuda.shared.array(extents, element)
        for turn in range(2):
            dk.load_tile(tile, x, corner, halo, mode, fill=turn)
            for i in range(tile.size):
                out.flat[i] = tile.flat[i]

    x = rng.integers(2, 99, shape).astype(dtype)
    p = np.pad(x, 60, mode) if mode else np.pad(x, 60, constant_values=1)
    for corner in [(0,) * rank, *map(tuple, rng.integers(-3, shape, (5, rank)).tolist())]:
        dk.launch(copies, 1, block, x, corner, out := np.empty(extents, element))
        starts = np.add(corner[-len(inner) :], 60) - widths
        part = (
            *np.add(corner[: -len(inner)], 60).astype(int),
            *map(slice, starts, starts + extents),
        )
        assert_array_equal(out, p[part])


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda t, x: dk.load_tile(t, x, 0), "needs 2 indices for this array, not 1"),
        (lambda t, x: dk.load_tile(t, x, (0, 0), (1, 1, 1)), "halo needs 2 widths"),
        (lambda t, x: dk.load_tile(t, x, (0, 0), 1.5), "halo must be an integer"),
        (lambda t, x: dk.load_tile(t, x[0], 0), "an array of 1 to 1 axes"),
        (lambda t, x: dk.load_tile(t, x, (0, 0), 1, "clamp"), "not 'clamp'"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(dk.KernelTypeError, match=message):
        dk.launch(cuda.jit(function), 1, 1, *np.zeros((2, 4, 4), np.float32))
