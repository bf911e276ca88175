"""Quantised weights, decoded in registers. Every code and scale must match `dequantize`."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import devkit as dk
from tests.devkit.runtime.test_plans import A100, H100, names, on_card, product_plan

from .test_kernels import exact, marked, marks, small

DECODING = ["swapped hopper", "low swapped hopper", "tall swapped hopper", "warps", "small warps"]
LAYOUTS = ["rows", "tiled"]


def spread_weights(rng, shape, format, layout="rows"):
    """Each block has a scale of its own, and the sums of small integers stay exact."""
    *batch, k, n = shape
    scales = np.repeat(2.0 ** rng.integers(-2, 3, (*batch, -(-k // 32), n)), 32, -2)[..., :k, :]
    w = small(rng, shape, np.float32) * scales.astype(np.float32)
    return dk.mx.quantize(w, format, layout=layout, axis=-2)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["e2m1", "e4m3", "e5m2", "e2m3", "e3m2"])
@pytest.mark.parametrize("kernel", ["low swapped hopper", "small warps"])
def test_every_code_under_every_scale(rng, force, kernel, format):
    force(kernel)
    codes = np.arange(256 * 256).reshape(256, 256) * 7 // 3 + np.arange(256)[:, None]
    codes = (codes % (64 if format in ("e2m3", "e3m2") else 256)).astype(np.uint8)
    depth = 512 if format == "e2m1" else 256
    scales = (np.arange(256)[:, None] + 31 * np.arange(depth // 32)).astype(np.uint8)
    with np.errstate(all="ignore"):
        values = dk.mx.MXArray(codes, scales, format).dequantize().astype(bfloat16)
    # A product with an identity would spread what is not finite over its column.
    is_lost = ~np.isfinite(values.reshape(256, -1, 32)).all(-1)
    tame = codes.copy()
    tame[np.repeat(is_lost, codes.shape[1] // is_lost.shape[1], 1)] = 0
    q = dk.mx.MXArray(tame, np.where(is_lost, 127, scales).astype(np.uint8), format)
    rows = np.eye(depth, dtype=bfloat16)[rng.permutation(depth)[:32]]
    found = dk.matmul(rows, q.T, dtype=np.float32)
    assert_array_equal(found, exact(rows) @ exact(q.dequantize().astype(bfloat16)).T)
    wild = dk.matmul(np.ones((1, depth), bfloat16), dk.mx.MXArray(codes, scales, format).T)
    assert not np.isfinite(wild[0, is_lost.any(1)]).any()


@pytest.mark.slow
@pytest.mark.parametrize("format, layout", [("e2m1", "rows"), ("e4m3", "tiled"), ("e2m1", "tiled")])
@pytest.mark.parametrize("kernel", DECODING)
def test_ragged_tiles_and_an_epilog(rng, force, kernel, format, layout):
    force(kernel)
    m = 19 if "low" in kernel or "small" in kernel else 140
    a, b = small(rng, (m, 352)), spread_weights(rng, (352, 136), format, layout)
    other = small(rng, (m, 136))
    expected = exact(a) @ exact(b) + other + marks(other.shape)
    assert_array_equal(dk.matmul(a, b, marked(other), dtype=np.float32), expected)


@pytest.mark.slow
@pytest.mark.parametrize("pairs, layout", [("halves", "tiled"), ("interleaved", "rows")])
@pytest.mark.parametrize("kernel", ["swapped hopper", "warps"])
def test_a_gate_into_mx(rng, force, kernel, pairs, layout):
    force(kernel)
    a, b = small(rng, (70, 288), np.float16), spread_weights(rng, (288, 200), "e2m1", layout)
    z = (exact(a) @ exact(b)).astype(np.float32)
    first, second = np.split(z, 2, 1) if pairs == "halves" else (z[:, ::2], z[:, 1::2])
    result = dk.matmul(a, b, gate=dk.relu6, pairs=pairs, dtype=dk.mx.DType())
    assert_array_equal(exact(result), exact(dk.mx.quantize(np.clip(first, 0, 6) * second)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype, weights", [(np.float16, float8_e4m3fn), (bfloat16, float8_e5m2)])
@pytest.mark.parametrize("kernel", ["swapped hopper", "warps"])
def test_fp8_weights_with_no_scales_in_batches(rng, force, kernel, dtype, weights):
    force(kernel)
    a, b = small(rng, (2, 40, 144), dtype), small(rng, (2, 70, 144), weights).swapaxes(1, 2)
    assert_array_equal(dk.matmul(a, b, dtype=np.float32), exact(a) @ exact(b))


@pytest.mark.parametrize("target", [H100, A100], ids=lambda target: target.name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_up_to_2048_rows_take_no_workspace_of_the_weights_size(target, layout):
    n, k = 4096, 14336
    scales = on_card(*((n, k // 32) if layout == "rows" else (n * k // 32,)), dtype=np.uint8)
    data = on_card(n, k // 2, dtype=np.uint8).moveaxis(0, 1)
    b = dk.mx.MXArray._of_checked(data, scales.moveaxis(0, -1), "e2m1", layout, -2, k)
    for m in (1, 33, 100, 512, 2048):
        plan = product_plan(on_card(m, k), b, target=target)
        assert "dequantize" not in names(plan) and plan.workspace_bytes < 0.7 * data.size
