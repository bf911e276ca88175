"""Plans for real cards, made and checked with no GPU."""

import itertools
import struct
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import devkit as dk
from devkit.epilogs.apply import plan_apply
from devkit.gemm.job import Settings
from devkit.gemm.matmul import plan_matmul
from devkit.gemm.planning import Product
from devkit.runtime.arrays import Array, Buffer, row_major_strides
from devkit.runtime.calls import plan_of
from devkit.runtime.device.architecture import architecture_for, most_shared_bytes
from devkit.runtime.device.target import Target
from devkit.runtime.operations.plan import WORKSPACE
from typing_ext.compat import assembly

H100, A100 = Target("H100", 0, (9, 0), 132), Target("A100", 0, (8, 0), 108)
T4 = Target("T4", 0, (7, 5), 40)
_addresses = itertools.count(2**40, 2**40)


def on_card(*shape, dtype=bfloat16, offset=0):
    """An array that is only described, so it may have any size."""
    strides = row_major_strides(shape, np.dtype(dtype).itemsize)
    return Array(
        None, "numba", next(_addresses) + offset, shape, strides, np.dtype(dtype), device=0
    )


def weights(k, n, **options):
    return on_card(n, k, **options).moveaxis(0, 1)


def product_plan(a, b, out=None, target=H100, **settings):
    options = (None, "halves", Settings(**settings)), False, False
    return plan_of(plan_matmul, (Product(a, b, dk.identity, out),), options, target)


def names(plan):
    return " ".join(launch.name.removeprefix("matmul_") for launch in plan.launches)


def test_a_transposed_a_is_not_copied_for_the_sake_of_a_tile():
    b = on_card(4096, 14336).moveaxis(0, 1)
    assert names(product_plan(on_card(160, 14336), b)) == "swapped"
    assert names(product_plan(on_card(14336, 160).moveaxis(0, 1), b)) == "hopper"


def test_a_plan_names_every_address_and_scalar():
    x, b = on_card(4, 72, offset=2), on_card(64)
    x = replace(x, shape=(4, 64))
    plan = plan_of(plan_apply, (x, dk.bias(b) | dk.stages.scale(0.5), None), (None,), H100)
    (launch,) = plan.launches
    assert [(binding.source, binding.offset) for binding in launch.parameters.bindings] == [
        (Buffer("argument", 0), 2),
        (Buffer("argument", 1), 0),
        (Buffer("argument", 2), None),
        (Buffer("argument", 2), None),
        (Buffer("result", 0), 0),
    ]
    sources = [Buffer("argument", i) for i in range(3)] + [Buffer("result")]
    packed = launch.parameters.bound(dict(zip(sources, (4096, 8192, 0.25, 12288), strict=True)))
    assert struct.unpack_from("9q", packed) == (0, 0, 256, 2, 4098, 4, 64, 144, 2)
    assert struct.unpack_from("fd", packed, 16 * 8) == (0.25, 0.25)
    assert [tuple(allocation.shape) for allocation in plan.results] == [(4, 64)]


def test_a_plan_depends_on_specs_and_not_on_addresses_or_values():
    def plan(x, factor=0.5):
        return plan_of(plan_apply, (x, dk.stages.scale(factor), None), (None,), H100)

    usual = plan(on_card(4, 64))
    assert plan(on_card(4, 64, offset=32), 3.0) is usual
    others = (
        on_card(4, 64, offset=2),
        on_card(4, 32),
        on_card(4, 64, dtype=np.float16),
        weights(4, 64),
    )
    assert all(plan(x) is not usual for x in others)


@pytest.mark.parametrize(
    "target, m, n, k, dtype, expected",
    [
        (H100, 4096, 4096, 4096, bfloat16, "hopper"),
        (H100, 4096, 4096, 4096, float8_e4m3fn, "hopper"),
        (H100, 16, 8192, 8192, float8_e4m3fn, "skinny"),
        (A100, 16, 8192, 8192, bfloat16, "skinny"),
        (H100, 256, 4096, 14336, bfloat16, "hopper"),
        (H100, 64, 128, 8192, bfloat16, "hopper add_parts"),
        (H100, 4099, 2880, 5003, bfloat16, "apply_epilog apply_epilog hopper"),
        (H100, 40, 40, 33, bfloat16, "warps"),
        (H100, 4096, 4096, 4096, np.float32, "warps"),
        (T4, 4096, 4096, 4096, np.float32, "plain"),
        (H100, 1, 8192, 8192, np.float32, "thin add_parts"),
        (H100, 64, 64, 2**31, np.float16, "warps add_parts"),
        (H100, 2**31, 64, 64, np.float16, "warps"),
        (A100, 4096, 4096, 4096, bfloat16, "warps"),
        (T4, 4096, 4096, 4096, bfloat16, "plain"),
    ],
)
def test_the_kernels_of_a_product(target, m, n, k, dtype, expected):
    plan = product_plan(on_card(m, k, dtype=dtype), weights(k, n, dtype=dtype), target=target)
    assert names(plan) == expected


@pytest.mark.parametrize("format", ["e2m1", "e4m3"])
@pytest.mark.parametrize("rows", [64, 16, 128, 2048])
def test_weights_are_decoded_in_the_main_loop_and_its_products_overlap(rows, format):
    codes = weights(4096 // (1 + (format == "e2m1")), 14336, dtype=np.uint8)
    if format == "e4m3":
        codes = replace(codes, dtype=np.dtype(float8_e4m3fn))
    scales = weights(128, 14336, dtype=np.uint8)
    b = dk.mx.MXArray._of_checked(codes, scales, format, "rows", -2, 4096)
    plan = product_plan(on_card(rows, 4096), b)
    assert names(plan) == "swapped" and plan.workspace_bytes < codes.size
    (launch,) = plan.launches
    built = assembly.assemble(launch.kernel, launch.signature, architecture_for((9, 0)))
    assert "Performance Loss" not in built.report


@pytest.mark.parametrize("columns, by_tma", [(104, True), (100, False), (1, False)])
def test_tma_stores_only_rows_that_end_on_a_unit(columns, by_tma):
    out = replace(on_card(256, 1024), shape=(256, columns))
    (launch,) = product_plan(on_card(256, 256), weights(256, columns), out).launches
    assert launch.name == "matmul_hopper" and ("TensorMap" in str(launch.signature[5])) == by_tma


@pytest.mark.parametrize("target", [H100, A100, T4])
def test_random_products_stay_inside_their_buffers_and_the_card(rng, target):
    for _ in range(150):
        m, n, k = (int(2 ** rng.uniform(0, 14)) * int(rng.choice([1, 1, 8])) for _ in range(3))
        options = {
            "dtype": rng.choice([bfloat16, np.float16, np.float32]),
            "offset": 4 * rng.integers(0, 2).item(),
        }
        a, b = (rng.choice([on_card, weights])(*shape, **options) for shape in ((m, k), (k, n)))
        limit = rng.choice([None, 0, 1 << 20])
        plan = product_plan(a, b, target=target, memory_limit=limit)
        assert limit is None or plan.workspace_bytes <= limit
        sizes = {
            Buffer("argument", i): x.size * x.dtype.itemsize + x.address % 16
            for i, x in enumerate((a, b))
        }
        sizes |= {WORKSPACE: plan.workspace_bytes, Buffer("result"): m * n * a.dtype.itemsize}
        for launch in plan.launches:
            assert launch.geometry.shared <= most_shared_bytes(target.capability)
            for spec, _, _ in launch.parameters.accesses:
                assert 0 <= spec.span()[0] < spec.span()[1] <= sizes[spec.owner]
                assert not (spec.writable and spec.owner.role == "argument")
        last = plan.launches[-1].parameters.accesses
        assert any(spec.owner == Buffer("result") and spec.size == m * n for spec, _, _ in last)


@pytest.mark.parametrize("change", [{"strides": (129, 2)}, {"strides": (128, 1)}, {"address": 1}])
def test_elements_that_a_gpu_cannot_read_are_refused(change):
    good, bad = on_card(4, 64), replace(on_card(4, 64), **change)
    with pytest.raises(ValueError, match="x has elements that do not lie on multiples of 2"):
        plan_of(plan_apply, (bad, dk.relu, None), (None,), H100)
    with pytest.raises(ValueError, match=r"operand .* has elements that do not lie"):
        plan_of(plan_apply, (good, dk.stages.add(bad), None), (None,), H100)
    with pytest.raises(ValueError, match="a has elements that do not lie"):
        product_plan(bad, weights(64, 8))
