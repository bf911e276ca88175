"""NVFP4 and block FP8 as operands and results. The values are such that every sum is exact."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.mx.formats import scheme_of
from devkit.mx.layout import scales_shape
from tests.devkit.mx.oracle import assert_is_float_scaled
from tests.devkit.mx.test_float_scales import ON_A_GPU, SCHEMES, each_scheme
from tests.devkit.mx.test_views import values_of
from tests.devkit.runtime.test_plans import names, on_card, product_plan

from .test_kernels import exact, small

pytestmark = pytest.mark.slow


def tame(rng, shape, format, block):
    scales = rng.choice([0.5, 1, 1.5, 3], scales_shape(shape, "rows", scheme_of(format, block)))
    if block:
        data = small(rng, shape, float8_e4m3fn)
        return dk.mx.MXArray(data, scales.astype(np.float32), block=block)
    data = rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
    outer = rng.choice(np.float32([0.25, 2]), (*shape[:-2], 1, 1))
    return dk.mx.MXArray(data, scales.astype(float8_e4m3fn), format, tensor_scale=outer)


def on_a_gpu(*cases):
    return [pytest.param(*case, marks=ON_A_GPU) for case in cases]


@pytest.mark.parametrize(
    "kernel, scheme",
    [
        ("low swapped hopper", 0),
        ("small warps", 2),
        ("skinny", 0),
        *on_a_gpu(
            *(("tall swapped hopper", n) for n in (0, 2)),
            *(("skinny", 2), ("warps", 0), ("swapped hopper", 1), ("hopper", 0), ("plain", 2)),
        ),
    ],
)
def test_weights(rng, force, kernel, scheme):
    force(kernel)
    dtype, depth = np.float16 if "tall" in kernel else bfloat16, 384 if kernel == "skinny" else 352
    a, b = small(rng, (19, depth), dtype), tame(rng, (136, depth), *SCHEMES[scheme])
    assert_array_equal(dk.matmul(a, b.mT, dtype=np.float32), exact(a) @ values_of(b).T)


@pytest.mark.parametrize(
    "kernel, is_gated",
    [
        ("hopper", False),
        *on_a_gpu(("hopper", True), ("small hopper", True), ("narrow hopper", False)),
    ],
)
def test_two_operands_of_block_fp8(rng, force, kernel, is_gated):
    force(kernel)
    a, b = (
        tame(rng, (70, 304), *SCHEMES[1]),
        tame(rng, (512 if is_gated else 264, 304), *SCHEMES[2]),
    )
    z = values_of(a) @ values_of(b).T
    found = dk.matmul(a, b.mT, gate=dk.relu6 if is_gated else None, dtype=np.float32)
    assert_array_equal(found, z[:, :256].clip(0, 6) * z[:, 256:] if is_gated else z)


@pytest.mark.parametrize("first, second", [(0, 0), *on_a_gpu((1, 2), (None, 2), (None, 0), (2, 1))])
def test_groups(rng, first, second):
    a = small(rng, (40, 256)) if first is None else tame(rng, (40, 256), *SCHEMES[first])
    b, ends = tame(rng, (3, 136, 256), *SCHEMES[second]), np.int32([7, 7, 40])
    rows = exact(a) if first is None else values_of(a)
    expected = np.vstack([rows[:7] @ values_of(b)[0].T, rows[7:] @ values_of(b)[2].T])
    assert_array_equal(dk.matmul(a, b.mT, groups=ends, dtype=np.float32), expected)


@each_scheme
def test_as_the_result(rng, format, block):
    a, b, dtype = small(rng, (19, 64)), small(rng, (64, 136)), dk.mx.DType(format, block=block)
    assert_is_float_scaled(dk.matmul(a, b, dtype=dtype), exact(a) @ exact(b), format, block)
    with pytest.raises(ValueError, match="memory_limit"):
        dk.matmul(a, b, dtype=dtype, memory_limit=100)


def test_hopper_multiplies_block_fp8_as_it_is():
    def blocks(rows, block):
        scales = on_card(rows // block[0], 32, dtype=np.float32)
        data = on_card(rows, 4096, dtype=float8_e4m3fn)
        return dk.mx.MXArray._of_checked(data, scales, "e4m3", "rows", -1, 4096, block)

    a, b = blocks(4096, (1, 128)), blocks(4096, (128, 128))
    turned = (x.moveaxis(0, 1) for x in (b.data, b.scales))
    b = dk.mx.MXArray._of_checked(*turned, *b._fields._replace(axis=-2))
    plan = product_plan(a, b)
    assert names(plan) == "hopper" and plan.workspace_bytes < 4096**2
