import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.cache import store
from devkit.gemm import job
from devkit.gemm.configs import PlainConfig, SkinnyConfig
from devkit.runtime import calls
from devkit.runtime.operations import executor

from .test_kernels import exact, small


@pytest.mark.parametrize(
    "left, right",
    [
        ((9,), (9, 5)),
        ((4, 9), (9,)),
        ((9,), (9,)),
        ((3, 4, 9), (9,)),
        ((0, 9), (9, 5)),
        ((4, 0), (0, 5)),
        ((0, 4, 9), (9, 5)),
    ],
)
def test_vectors_and_empty_axes_follow_numpy(rng, left, right):
    a, b = small(rng, left, np.float32), small(rng, right, np.float32)
    c = small(rng, (a @ b).shape, np.float32)
    result = dk.matmul(a, b, c=c)
    assert result.shape == c.shape
    assert_array_equal(result, a @ b + c)


def test_beta_zero_does_not_read_c(rng):
    a = small(rng, (4, 4), np.float32)
    assert_array_equal(dk.matmul(a, a, c=np.full((4, 4), np.nan), beta=0), a @ a)


def test_per_tensor_fp8_beside_half_precision(rng):
    x, w = (
        small(rng, (40, 50), np.float16),
        dk.mx.quantize_per_tensor(small(rng, (50, 30)), scale=0.25),
    )
    result = dk.matmul(x, w, a_scale=3)
    assert result.dtype == np.float16
    assert_array_equal(result, 3 * exact(x) @ exact(w))


def test_an_mx_result_feeds_the_next_product(rng):
    a, b, c = (rng.normal(size=shape).astype(bfloat16) for shape in ((40, 50), (50, 64), (64, 9)))
    hidden = dk.matmul(a, b, dk.gelu, dtype=dk.mx.DType(layout="tiled"))
    assert_allclose(dk.matmul(hidden, c, dtype=np.float32), exact(hidden) @ exact(c), atol=1e-3)
    again = dk.mx.zeros_like(np.empty((40, 64)), layout="tiled")
    assert dk.matmul(a, b, dk.gelu, out=again) is again
    assert_array_equal(again.dequantize(), hidden.dequantize())


def test_float32_can_be_forced(rng, monkeypatch, kernels):
    a = small(rng, (40, 40))
    monkeypatch.setenv("DEVKIT_FORCE_FP32", "1")
    assert_array_equal(dk.matmul(a, a), exact(a) @ exact(a))
    assert kernels == ["plain"]


def test_tuning_is_stored_and_writes_its_outputs_once(rng, cache_folder, monkeypatch, kernels):
    from devkit.gemm.matmul import _trial

    monkeypatch.setattr(
        _trial, "_configs", [{"config": c} for c in (SkinnyConfig(8), PlainConfig(128))]
    )
    monkeypatch.setattr(_trial, "_chosen", {})
    a, sums = small(rng, (40, 40)), np.zeros(40, np.float32)
    c = np.ones((40, 40), np.float32)
    dk.matmul(a, a, dk.stages.row_sums(sums), c=c, out=c, tune=True)
    assert_array_equal(c, exact(a) @ exact(a) + 1)
    assert_array_equal(sums, c.sum(1))
    assert kernels[1:] == ["plain", "plain"] != kernels[:2]  # The first plan only checks.
    assert [store.read(key).facts["kind"] for key, _ in store.listing()].count("tuning") == 1


@pytest.mark.parametrize("limit", [None, 0, 40000, "1 MiB"])
def test_workspace_stays_under_the_limit(rng, monkeypatch, limit):
    sizes, execute = [], calls.execute
    monkeypatch.setattr(
        calls, "execute", lambda p, x: sizes.append(p.workspace_bytes) or execute(p, x)
    )
    monkeypatch.setattr(job, "_FEWEST_PRODUCTS_WORTH_A_COPY", 0)
    a, b = small(rng, (70, 2049)), small(rng, (2049, 60))
    assert_array_equal(dk.matmul(a, b, dtype=np.float32, memory_limit=limit), exact(a) @ exact(b))
    assert any(sizes) == (limit != 0) and sum(sizes) <= (
        limit if isinstance(limit, int) else 1 << 20
    )


A, B = np.ones((4, 6), np.float16), np.ones((6, 8), np.float16)
SQUARE = np.ones((6, 6), np.float16)


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((A, A), {}, r"a has shape \(4, 6\) and b has shape \(4, 6\)"),
        ((np.ones((2, 4, 6)), np.ones((3, 6, 8))), {}, "batches do not broadcast"),
        ((A, B.astype(bfloat16)), {}, "a has dtype float16 and b has dtype bfloat16"),
        ((A.astype(np.int32), B), {}, "a must hold floats"),
        ((A, 2.0), {}, "b must be a NumPy"),
        ((A, B), {"a_scale": np.ones(6)}, "a_scale has shape .* each row of a"),
        ((A, B), {"b_scale": np.ones((4, 8))}, "b_scale has shape"),
        ((A, B), {"c": np.ones((4, 7))}, "c has shape"),
        ((A, B), {"beta": 2}, "there is no c"),
        ((A, B), {"alpha": "2"}, "alpha must be a number"),
        ((A, B), {"out": np.ones((8, 4))}, "out has shape"),
        ((SQUARE, SQUARE.copy()), {"out": SQUARE}, "out overlaps a"),
        ((A, B), {"epilog": dk.bias(np.ones(4))}, "the bias has 4 elements"),
        ((A, B), {"epilog": dk.stages.save}, "epilog needs its operands"),
        ((A, B), {"epilog": dk.stages.gelu_backward}, "missing a required argument: 'z'"),
        ((A, B[:, :7]), {"gate": dk.silu}, "even number of columns"),
        ((A, B), {"gate": dk.silu, "pairs": "odd"}, "pairs must be"),
        ((A[0], B), {"dtype": dk.mx.DType()}, "not a vector"),
        ((A, B), {"memory_limit": "5%"}, "memory_limit must be a size"),
        ((A, B), {"sm_count": 0}, "sm_count must be"),
    ],
)
def test_refusals_come_before_any_launch(monkeypatch, args, options, message):
    monkeypatch.setattr(executor, "_session", lambda *_: pytest.fail("the plan started"))
    with pytest.raises((ValueError, TypeError), match=message):
        dk.matmul(*args, **options)


def on_gpu(torch, rng, shape, dtype, is_transposed):
    x = torch.tensor(rng.normal(size=shape), device="cuda").to(dtype)
    return x.mT.contiguous().mT if is_transposed else x


EXTENTS = st.one_of(
    st.integers(1, 40), st.integers(1, 1500), st.integers(1, 12).map(lambda n: 128 * n)
)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("turns", [(False, False), (False, True), (True, False), (True, True)])
@settings(max_examples=12)
@given(m=EXTENTS, n=EXTENTS, k=EXTENTS)
def test_random_shapes_against_float64(dtype, turns, m, n, k):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(m)
    for _ in range(3):  # The third call is native, on other arrays.
        a, b = (
            on_gpu(torch, rng, s, getattr(torch, dtype), t)
            for s, t in zip([(m, k), (k, n)], turns, strict=True)
        )
        expected = a.double() @ b.double()
        tolerance = (2e-3 if a.itemsize == 1 else 1e-5) * k**0.5
        torch.testing.assert_close(dk.matmul(a, b).double(), expected, rtol=2**-8, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2100, 2304, 512), (8, 1024, 4096)])
def test_repeated_calls_follow_every_array_and_number(torch, rng, shape):
    m, n, k = shape
    kept = []
    for alpha in (0.5, 2.0, 3.0):
        a, bias = (
            on_gpu(torch, rng, (m, k), torch.bfloat16, False),
            torch.randn(n // 2, device="cuda"),
        )
        b = dk.mx.quantize(on_gpu(torch, rng, (k, n), torch.bfloat16, True), axis=0)
        result = dk.matmul(a, b, dk.bias(bias), dtype=torch.float32, alpha=alpha, gate=dk.sigmoid)
        first, second = (alpha * a.double() @ b.dequantize().double()).chunk(2, 1)
        torch.testing.assert_close(
            result.double(), first.sigmoid() * second + bias, rtol=1e-3, atol=0.05
        )
        kept += a, b, bias


@pytest.mark.gpu
def test_a_split_product_repeats_bit_for_bit_and_in_a_graph(torch, rng):
    a, b = (on_gpu(torch, rng, s, torch.float16, False) for s in [(48, 16384), (16384, 256)])
    first, graph = dk.matmul(a, b, dtype=torch.float32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        again = dk.matmul(a, b, dtype=torch.float32)
    for _ in range(5):
        graph.replay()
        assert torch.equal(first, again)


@pytest.mark.gpu
def test_a_chain_of_products_waits_for_each(torch):
    x = torch.eye(1024, device="cuda", dtype=torch.float16).roll(1, 0)
    power = x
    for _ in range(1023):
        power = dk.matmul(power, x)
    assert torch.equal(power, torch.eye(1024, device="cuda", dtype=torch.float16))


@pytest.mark.gpu
def test_fp8_accumulates_in_float32_unless_told_otherwise(rng):
    a = np.abs(rng.normal(size=(256, 16384))).astype(float8_e4m3fn)
    expected = exact(a) @ exact(a).T
    precise = dk.matmul(a, a.T, dtype=np.float32, memory_limit=0)
    assert_allclose(precise, expected, rtol=1e-3)


@pytest.mark.gpu
def test_numba_and_cupy_arrays_and_a_mix(rng, cupy):
    from numba import cuda

    a = small(rng, (256, 256), np.float16)
    assert_array_equal(dk.matmul(cupy.asarray(a), cupy.asarray(a).T).get(), a @ a.T)
    assert_array_equal(dk.matmul(cuda.to_device(a), cuda.to_device(a)).copy_to_host(), a @ a)
    with pytest.raises(ValueError, match="a is on GPU 0 and b is on the host"):
        dk.matmul(cupy.asarray(a), a)
