"""Each kernel on small integers, whose sums are exact."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import devkit as dk

TILED = ["warps", "hopper", "small hopper", "plain"]
EVERY = [*TILED, "skinny", "odd swapped hopper"]


def small(rng, shape, dtype=bfloat16, order="C"):
    return rng.integers(-2, 3, shape).astype(dtype, order=order)


def exact(x):
    return (x.dequantize() if hasattr(x, "dequantize") else x).astype(float)


def factors(rng, kernel, n, dtype=bfloat16):
    """Ragged, and of several tiles, as far as the kernel allows."""
    m, k = (19, 192) if kernel == "skinny" else (136, 136)
    return small(rng, (m, k), dtype), small(rng, (k, n), dtype, "F")


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("kernel", ["warps", "hopper", "plain"])
def test_either_layout_of_each_operand(rng, force, kernel, orders):
    force(kernel)
    a, b = (
        small(rng, (136, 72), np.float16, orders[0]),
        small(rng, (72, 264), np.float16, orders[1]),
    )
    assert_array_equal(dk.matmul(a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("kernel", TILED)
def test_odd_extents_views_and_batches_that_broadcast(rng, force, kernel):
    force(kernel)
    a, b = small(rng, (2, 1, 21, 76))[..., 1:], small(rng, (2, 75, 62))[:, ::-1, ::2]
    out = np.full((2, 2, 21, 33), 7, np.float32)
    assert dk.matmul(a, b, out=out[..., 1:-1]).base is out
    assert_array_equal(out[..., 1:-1], exact(a) @ exact(b))
    assert (out[..., 0] == 7).all() and (out[..., -1] == 7).all()


@pytest.mark.parametrize("columns", [1, 100, 104])
def test_the_columns_beside_an_aligned_view_stay(rng, force, columns):
    force("small hopper")
    a, b = small(rng, (70, 64), np.float16), small(rng, (64, columns), np.float16, "F")
    whole = np.full((71, 128), 7, np.float16)
    dk.matmul(a, b, out=whole[:70, :columns])
    assert_array_equal(whole[:70, :columns], exact(a) @ exact(b))
    assert (whole[:, columns:] == 7).all() and (whole[70] == 7).all()


@dk.epilog
def marked(v, at, other):
    return v + dk.load(other, at) + (at.columns % 3 + at.row % 5).astype(np.float32)


def marks(shape):
    return np.arange(shape[-1]) % 3 + np.arange(shape[-2])[:, None] % 5


@pytest.mark.parametrize("n, dtype", [(320, np.float16), (70, np.float32)])
@pytest.mark.parametrize("kernel", EVERY)
def test_the_epilog_knows_where_it_is(rng, force, kernel, n, dtype):
    force(kernel)
    a, b = factors(rng, kernel, n)
    bias, other = small(rng, n), small(rng, (len(a), n), np.float16)
    result = dk.matmul(a, b, dk.bias(bias) | dk.relu | marked(other), dtype=dtype, alpha=2)
    expected = np.maximum(2 * exact(a) @ exact(b) + bias, 0) + other + marks(other.shape)
    assert_array_equal(result, expected)


def test_whole_tiles_on_hopper(rng, force):
    force("hopper")
    a, b, c = small(rng, (256, 128)), small(rng, (128, 512)), small(rng, (256, 512))
    expected = exact(a) @ exact(b) - c
    assert_array_equal(dk.matmul(a, b, c=c, beta=-1, out=c), expected)


@pytest.mark.parametrize("pairs", ["halves", "interleaved"])
@pytest.mark.parametrize("kernel", EVERY)
def test_a_gate(rng, force, kernel, pairs):
    force(kernel)
    n, dtype = (384, np.float16) if pairs == "halves" else (140, np.float32)
    a, b = factors(rng, kernel, n)
    c, scale, bias = small(rng, n), small(rng, n, np.float32), small(rng, n // 2)
    z = exact(a) @ exact(b) * scale + c
    first, second = np.split(z, 2, 1) if pairs == "halves" else (z[:, ::2], z[:, 1::2])
    result = dk.matmul(
        a, b, dk.bias(bias), None, dtype, c=c, b_scale=scale, gate=dk.relu6, pairs=pairs
    )
    assert_array_equal(result, np.clip(first, 0, 6) * second + bias)


@pytest.mark.parametrize("n, layout", [(96, "tiled"), (75, "rows")])
@pytest.mark.parametrize("kernel", ["warps", "hopper", "plain", "skinny"])
def test_an_mx_result(rng, force, kernel, n, layout):
    force(kernel)
    a, b = factors(rng, kernel, n)
    result = dk.matmul(a, b, dk.relu, dtype=dk.mx.DType(layout=layout))
    expected = dk.mx.quantize(np.maximum(exact(a) @ exact(b), 0).astype(np.float32), layout=layout)
    assert result.shape == expected.shape and result.data.tobytes() == expected.data.tobytes()
    assert_array_equal(result.scales, expected.scales)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["small hopper", "swapped hopper"])
def test_lines_that_tma_does_not_load_reach_no_result(rng, force, kernel):
    force(kernel)
    dk.matmul(poison := np.full((128, 512), np.nan, np.float16), poison.T)
    a, b = small(rng, (5, 200)), small(rng, (200, 12), order="F")
    product, (rows, columns) = exact(a) @ exact(b), (np.zeros(n, np.float32) for n in (5, 12))
    sums = dk.stages.row_sums(rows) | dk.stages.column_sums(columns)
    result = dk.matmul(a, b, sums, dtype=dk.mx.DType())
    expected = dk.mx.quantize(product.astype(np.float32))
    assert_array_equal(result.dequantize(), expected.dequantize())
    assert_array_equal(np.r_[rows, columns], np.r_[product.sum(1), product.sum(0)])


@pytest.mark.parametrize("kernel", ["warps", "hopper", "plain", "skinny"])
def test_mx_operands(rng, force, kernel):
    force(kernel)
    a, b = factors(rng, kernel, 72, np.float32)
    spread = np.repeat(2.0 ** rng.integers(-60, 60, 6), 32)[: len(b)].astype(np.float32)
    left = dk.mx.quantize(a * spread, layout="tiled")
    right = dk.mx.quantize(b / spread[:, None], "e5m2", axis=0)
    assert_array_equal(dk.matmul(left, right, dtype=np.float32), exact(a) @ exact(b))


@pytest.mark.parametrize("kernel", ["warps", "hopper"])
def test_mx_blocks_that_do_not_run_along_k(rng, force, kernel):
    force(kernel)
    a, b = small(rng, (40, 64)), small(rng, (64, 192))
    left, right = dk.mx.quantize(a, "e2m1", axis=0), dk.mx.quantize(b, layout="tiled")
    z = exact(a) @ exact(b)
    result = dk.matmul(left, right, dtype=np.float32, gate=dk.relu)
    assert_array_equal(result, np.maximum(z[:, :96], 0) * z[:, 96:])


@pytest.mark.parametrize(
    "kernel, is_fast, order",
    [("hopper", False, "F"), ("hopper", True, "C"), ("warps", False, "C"), ("skinny", False, "F")],
)
def test_fp8_with_scales(rng, force, kernel, is_fast, order):
    force(kernel)
    m = 19 if kernel == "skinny" else 136
    a, b = small(rng, (m, 320), float8_e4m3fn), small(rng, (320, 320), float8_e5m2, order)
    rows, columns = (2.0 ** rng.integers(-2, 2, n).astype(np.float32) for n in (m, 320))
    result = dk.matmul(a, b, a_scale=rows, b_scale=columns, fast_accumulation=is_fast)
    assert result.dtype == bfloat16
    assert_array_equal(result, (exact(a) @ exact(b) * rows[:, None] * columns).astype(bfloat16))


@pytest.mark.parametrize("kernel", ["warps", "plain", "skinny"])
def test_k_is_split_where_tiles_are_few(rng, force, monkeypatch, kernel):
    from devkit.gemm import passes

    force(kernel)
    parts, add_parts = [], passes.add_parts
    monkeypatch.setattr(passes, "add_parts", lambda *a: parts.append(a[1].shape) or add_parts(*a))
    a, b, other = small(rng, (5, 1088)), small(rng, (1088, 30), order="F"), small(rng, (5, 30))
    expected = exact(a) @ exact(b) + other + marks(other.shape)
    assert_array_equal(dk.matmul(a, b, marked(other), dtype=np.float32), expected)
    assert len(parts) == 1 and parts[0][0] > 1
    assert_array_equal(
        dk.matmul(a, b, marked(other), dtype=np.float32, memory_limit=1000), expected
    )
    assert len(parts) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_wide_and_complex_types(rng, dtype):
    a, b = (
        rng.integers(-99, 99, shape) * (1 + 2j if np.dtype(dtype).kind == "c" else 1)
        for shape in ((70, 21), (21, 130))
    )
    result = dk.matmul((a + 1).astype(dtype), b.astype(dtype))
    assert result.dtype == dtype
    assert_array_equal(result, (a + 1) @ b)
