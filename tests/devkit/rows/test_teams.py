"""Rows that several blocks share: as a cluster on Hopper, and through memory elsewhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.rows import operations, sharing
from devkit.rows.operations import plan_rows
from devkit.rows.recipes import SOFTMAX
from devkit.runtime.calls import forget_plans, plan_of
from tests.devkit.mx.oracle import assert_is_mx_of
from tests.devkit.runtime.test_plans import A100, H100, on_card
from tests.lanewise import wide

from .test_rows import PAIRS, exact_rows, layer_norm


@pytest.fixture(params=["memory", pytest.param("cluster", marks=pytest.mark.gpu)])
def team(request, monkeypatch):
    if request.param == "memory":
        monkeypatch.setattr(sharing, "has_clusters", lambda target: False)
    forget_plans()
    yield
    forget_plans()


def softmax_plan(target, *shape):
    arguments = on_card(*shape), None, None, None, dk.identity, None, None, None
    return plan_of(plan_rows, arguments, (SOFTMAX, 0.0, None), target)


@pytest.mark.parametrize("target, team", [(H100, "cluster"), (A100, "memory")])
def test_long_or_few_rows_are_spread_with_little_workspace(target, team):
    for shape in (512, 262144), (1024, 50257), (8, 128256), (1, 16384):
        plan = softmax_plan(target, *shape)
        (launch,) = plan.launches
        assert launch.geometry.team == team and launch.geometry.grid[0] > 1
        assert plan.workspace_bytes < np.prod(shape) / 8
    assert softmax_plan(target, 4096, 4096).launches[0].geometry.team is None
    assert softmax_plan(target, 1, 10**7).launches[0].geometry.grid[0] > 32


@pytest.mark.slow
@pytest.mark.parametrize("ours, reference", PAIRS)
def test_shared_rows_in_place(team, rng, ours, reference):
    for shape in (1, 8200), (3, 40001), (2, 2, 70000), (1, 600_000 if dk.uses_gpu() else 90_000):
        x = rng.normal(-3, 2, shape).astype(np.float32)
        expected = reference(wide(x))
        assert_allclose(ours(x, out=x), expected, rtol=2e-5, atol=4e-6 * expected.std())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_blocks_of_a_row_take_the_careful_way_together(team, rng, dtype):
    x = rng.normal(size=(3, 40001)).astype(dtype)
    expected = layer_norm(wide(x), 0)
    x[1] *= np.finfo(dtype).max / 16
    x[2], expected[2] = 0.1, 0
    assert_allclose(dk.layer_norm(x, eps=1e-30, out=x), expected, atol=1e-5)


@pytest.mark.slow
def test_an_odd_shared_row_ends_in_mx_behind_an_epilog(team, rng):
    x, saved = exact_rows(rng, (2, 40003)), np.zeros((2, 40003), np.float32)
    epilog = dk.relu | dk.stages.save(saved)
    q = dk.rms_norm(x, epilog=epilog, dtype=dk.mx.DType(layout="tiled"))
    assert_array_equal(saved, np.maximum(dk.rms_norm(x, dtype=np.float32), 0))
    assert_is_mx_of(q, saved)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1001, 9003])
def test_many_odd_rows_read_a_padded_copy_of_their_weight(monkeypatch, rng, columns):
    x, (weight, bias) = exact_rows(rng, (16, columns)), exact_rows(rng, (2, columns))
    options = {"bias": bias[::-1], "dtype": dk.mx.DType()}
    expected = dk.layer_norm(x, weight, **options).dequantize()
    monkeypatch.setattr(operations, "_FEWEST_FOR_PADDING", 0)
    forget_plans()
    assert_array_equal(dk.layer_norm(x, weight, **options).dequantize(), expected)
    forget_plans()
