"""Resize, blur and histogram, with three-lane pixels, a halo tile and vectors of indices."""

import numpy as np
from numba import cuda
from scipy import ndimage

import devkit as dk

from .course import fetched, placed, report, rng, size

RADIUS, TILE = 2, 16
WEIGHTS = tuple(np.float32([1, 4, 6, 4, 1]) / 16)
ZOOM = np.float32(0.75)  # source pixels for each pixel of the result


@cuda.jit
def pixel(image, y, x):
    return dk.float32x3(dk.load(image, (y, x, 0), 3, mode="edge"))


@cuda.jit
def resize(image, out):
    x, y = cuda.grid(2)
    place = dk.float32x2(y, x) * ZOOM
    (i, j), (down, across) = dk.int32x2(place), place - dk.floor(place)
    top = pixel(image, i, j) * (1 - across) + pixel(image, i, j + 1) * across
    bottom = pixel(image, i + 1, j) * (1 - across) + pixel(image, i + 1, j + 1) * across
    dk.store(out, (y, x, 0), top * (1 - down) + bottom * down)  # It rounds and saturates.


@cuda.jit
def blur_and_count(image, out, counts):
    tile = cuda.shared.array((TILE + 2 * RADIUS, TILE + 2 * RADIUS, 3), np.float32)
    corner = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE, 0
    dk.load_tile(tile, image, corner, (RADIUS, RADIUS, 0), "reflect")
    (x, y), total = cuda.grid(2), 0
    for i in dk.unroll(2 * RADIUS + 1):
        for j in dk.unroll(2 * RADIUS + 1):
            index = cuda.threadIdx.y + i, cuda.threadIdx.x + j, 0
            total += dk.load(tile, index, 3) * (WEIGHTS[i] * WEIGHTS[j])
    blurred = dk.convert(total, np.uint8)
    dk.store(out, (y, x, 0), blurred)
    dk.atomic_add(counts, (dk.int32x3(0, 1, 2), blurred), 1)  # one histogram for each channel


@cuda.jit
def plain_resize(image, out):
    x, y = cuda.grid(2)
    i, j = int(np.float32(y) * ZOOM), int(np.float32(x) * ZOOM)
    down, across = np.float32(y * ZOOM - i), np.float32(x * ZOOM - j)
    below, right = min(i + 1, image.shape[0] - 1), min(j + 1, image.shape[1] - 1)
    for c in range(3):
        a, b = np.float32(image[i, j, c]), np.float32(image[below, j, c])
        top = a + (np.float32(image[i, right, c]) - a) * across
        bottom = b + (np.float32(image[below, right, c]) - b) * across
        out[y, x, c] = round(top + (bottom - top) * down)


@cuda.jit
def plain_blur_and_count(image, out, counts):
    (x, y), last_row, last_column = cuda.grid(2), image.shape[0] - 1, image.shape[1] - 1
    for c in range(3):
        total = np.float32(0)
        for i in range(2 * RADIUS + 1):
            for j in range(2 * RADIUS + 1):
                row = last_row - abs(last_row - abs(y + i - RADIUS))
                column = last_column - abs(last_column - abs(x + j - RADIUS))
                total += np.float32(image[row, column, c]) * (WEIGHTS[i] * WEIGHTS[j])
        out[y, x, c] = round(total)
        cuda.atomic.add(counts, (c, out[y, x, c]), 1)


def pipeline(first, second):
    grid = side // TILE, side // TILE
    dk.launch(first, grid, (TILE, TILE), image, resized)
    dk.launch(second, grid, (TILE, TILE), resized, blurred, counts)


side = size(2048, 32)
source = rng.integers(0, 256, (side * 3 // 4, side * 3 // 4, 3), np.uint8)
scaled = ndimage.affine_transform(
    source * 1.0, [ZOOM, ZOOM, 1], 0, (side, side, 3), order=1, mode="nearest"
)
smooth = ndimage.correlate(scaled.round(), np.outer(WEIGHTS, WEIGHTS)[..., None], mode="mirror")
calls = {
    "devkit": lambda: pipeline(resize, blur_and_count),
    "plain Numba": lambda: pipeline(plain_resize, plain_blur_and_count),
}
for call in calls.values():
    empty = np.zeros((side, side, 3), np.uint8)
    image, resized, blurred, counts = placed(source, empty, empty, np.zeros((3, 256), np.int32))
    call()
    np.testing.assert_array_equal(fetched(blurred), smooth.round())
    histograms = [np.bincount(c.ravel(), minlength=256) for c in fetched(blurred).T]
    np.testing.assert_array_equal(fetched(counts), histograms)
report(calls)
