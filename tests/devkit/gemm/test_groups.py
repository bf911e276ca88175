"""Grouped products, on every kernel that takes them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import devkit as dk
from devkit import nvmath_api
from devkit.gemm import matmul

from .test_decoding import spread_weights
from .test_kernels import exact, marked, marks, small

COUNTS, SPARE, UNTOUCHED = [0, 3, 0, 140, 1, 16, 0], 5, 77
EXPERT = np.repeat(range(len(COUNTS)), COUNTS)
ENDS, ROWS = np.cumsum(COUNTS), sum(COUNTS)


def by_experts(a, b):
    return np.einsum("mk,mkn->mn", exact(a)[:ROWS], exact(b)[EXPERT])


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel, weights, result",
    [
        ("warps", np.float16, np.float32),
        ("warps", "e2m1", np.float32),
        ("small warps", "e4m3", np.float32),
        ("hopper", np.float16, np.float16),
        ("small hopper", np.float16, np.float32),
        ("low swapped hopper", "e2m1", np.float32),
        ("swapped hopper", "e4m3", np.float16),
        ("odd swapped hopper", np.float16, np.float16),
        ("plain", np.float32, np.float32),
        ("doubles", np.float64, np.float64),
    ],
    ids=str,
)
def test_each_group_has_its_weights_bias_and_scales(rng, force, kernel, weights, result):
    force(kernel)
    is_mx, shape = isinstance(weights, str), (len(COUNTS), 96, 192)
    a = small(rng, (ROWS + SPARE, 96), np.float16 if is_mx else weights)
    b = spread_weights(rng, shape, weights) if is_mx else small(rng, shape, weights)
    if "odd" in kernel:  # It takes only weights that lie along K.
        b = b.swapaxes(1, 2).copy().swapaxes(1, 2)
    c, scale = (small(rng, (len(COUNTS), 1, 192), np.float32) for _ in "cs")
    other, out = small(rng, (len(a), 192), np.float16), np.full((len(a), 192), UNTOUCHED, result)
    dk.matmul(a, b, marked(other), out, groups=ENDS, c=c, b_scale=scale)
    z = by_experts(a, b) * scale[EXPERT, 0] + c[EXPERT, 0]
    assert_array_equal(out[:ROWS], (z + other[:ROWS] + marks(z.shape)).astype(result))
    assert (out[ROWS:] == UNTOUCHED).all()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["warps", "hopper", "swapped hopper", "plain"])
def test_a_gate_of_two_into_mx_with_totals(rng, force, kernel):
    force(kernel)
    a, b = small(rng, (ROWS, 64)), spread_weights(rng, (len(COUNTS), 64, 128), "e2m1")
    c, sums = small(rng, (len(COUNTS), 1, 128)), np.zeros(64, np.float32)
    options = {"gate": lambda g, u: min(g, 3) * u, "pairs": "interleaved", "dtype": dk.mx.DType()}
    q = dk.matmul(a, b, dk.stages.column_sums(sums), groups=ENDS.astype(np.uint8), c=c, **options)
    z = by_experts(a, b) + exact(c)[EXPERT, 0]
    y = np.minimum(z[:, ::2], 3) * z[:, 1::2]
    assert_array_equal(exact(q), exact(dk.mx.quantize(y.astype(np.float32))))
    assert_array_equal(sums, y.sum(0))


@pytest.mark.parametrize("kernel", ["warps", "hopper", "low swapped hopper"])
def test_wrong_ends_that_the_host_cannot_see_stay_inside(rng, force, monkeypatch, kernel):
    force(kernel)
    monkeypatch.setattr(matmul, "check_ends_on_the_host", lambda *_: None)
    a, b = small(rng, (40, 64)), spread_weights(rng, (5, 64, 64), "e4m3")
    whole = np.full((60, 64), UNTOUCHED, np.float16)
    dk.matmul(a, b, out=whole[10:50], groups=np.array([-7, 20, 4, 2**40, 30]))
    expected = np.r_[exact(a[:20]) @ exact(b)[1], exact(a[20:]) @ exact(b)[3]]
    assert_array_equal(whole[10:50], expected.astype(np.float16))
    assert (whole[:10] == UNTOUCHED).all() and (whole[50:] == UNTOUCHED).all()


@pytest.mark.slow
def test_a_function_with_no_module_is_a_gate_and_no_epilog():
    names, a, b = {}, np.ones((3, 8), np.float16), np.ones((8, 4), np.float16)
    exec("def plus(first, second): return first + second", names)
    assert_array_equal(dk.matmul(a, b, gate=names["plus"]), np.full((3, 2), 16))
    with pytest.raises(TypeError, match="must be an epilog"):
        dk.matmul(a, b, names["plus"])


def test_a_bias_for_each_group_leaves_c_an_ordinary_input():
    a, c = np.ones((8, 8), np.float32), np.ones((8, 8), np.float32)
    dk.matmul(a, np.stack([a, a]), c=np.ones((2, 1, 8), np.float32), groups=np.array([3, 8]))
    options = {"inplace": True}
    assert (nvmath_api.matmul(a, a, c, beta=1, options=options) == 9).all()


def test_no_groups_no_rows_and_no_depth():
    out = np.full((4, 8), UNTOUCHED, np.float32)
    dk.matmul(np.ones((4, 6)), np.ones((0, 6, 8)), out=out, groups=np.zeros(0, int))
    dk.matmul(np.ones((4, 6)), np.ones((2, 6, 8)), out=out, groups=np.zeros(2, int))
    assert (out == UNTOUCHED).all()
    assert dk.matmul(np.ones((0, 6)), np.ones((2, 6, 8)), groups=np.zeros(2, int)).shape == (0, 8)
    dk.matmul(np.ones((4, 0)), np.ones((2, 0, 8)), out=out, groups=np.array([1, 3]))
    assert_array_equal(out[:, 0], [0, 0, 0, UNTOUCHED])


@pytest.mark.parametrize(
    "ends, b, options, message",
    [
        ([3, 2], (2, 6, 8), {}, r"cannot decrease or be negative, and groups\[1\] is 2"),
        ([-1, 2], (2, 6, 8), {}, r"groups\[0\] is -1"),
        ([3, 5], (2, 6, 8), {}, "groups ends at row 5, and a has only 4 rows"),
        ([1, 2, 3], (2, 6, 8), {}, r"groups has shape \(3,\), and b has 2 matrices"),
        ([1.0, 2.0], (2, 6, 8), {}, "groups must hold integers"),
        ([4], (6, 8), {}, r"b is \(E, K, N\)"),
        ([1, 2], (2, 6, 8), {"c": np.ones((3, 1, 8))}, "c has shape"),
    ],
)
def test_mistakes_are_named(ends, b, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dk.matmul(np.ones((4, 6)), np.ones(b), groups=np.array(ends), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "e2m1"])
def test_a_graph_replays_with_other_group_sizes(torch, format):
    a, w = (torch.randint(-2, 3, s, device="cuda").bfloat16() for s in ((700, 256), (6, 256, 320)))
    b, ends = (
        dk.mx.quantize(w, format, axis=-2) if format else w,
        torch.zeros(6, device="cuda").int(),
    )
    dk.matmul(a, b, groups=ends, dtype=torch.float32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dk.matmul(a, b, groups=ends, dtype=torch.float32)
    for counts in torch.tensor([[700, 0, 0, 0, 0, 0], [1, 300, 0, 129, 14, 256]], device="cuda"):
        ends.copy_(counts.cumsum(0))
        graph.replay()
        assert torch.equal(
            y,
            torch.cat(
                [x @ e for x, e in zip(a.float().split(counts.tolist()), w.float(), strict=True)]
            ),
        )


@pytest.mark.parametrize("name", ["small hopper", "hopper", "warps"])
def test_the_weights_gradient_of_a_group_with_one_step_or_no_rows(force, torch, name):
    from devkit.gemm.job import Settings
    from devkit.gradients.experts import Groups

    force(name)
    device = "cuda" if dk.uses_gpu() else "cpu"
    a, b = torch.randint(-2, 3, (2, 80, 64), device=device).half()
    out = a.new_empty(3, 64, 64)
    Groups([70, 70, 80], 80, a.device).products(a, b, out, Settings())
    parts = slice(0, 70), slice(70, 70), slice(70, 80)
    assert torch.equal(out.float(), torch.stack([a[p].float().T @ b[p].float() for p in parts]))
