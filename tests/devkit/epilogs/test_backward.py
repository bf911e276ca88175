"""Derived slopes, against central differences of the forward pass in float64."""

import math
import random

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk

pytestmark = pytest.mark.slow


def assert_slopes(epilog, x, rng, atol=1e-6):
    """Each column is nudged alone, so this also checks stages that mix lanes."""
    g, expected = rng.standard_normal(x.shape), np.zeros_like(x)
    for column, nudge in enumerate(1e-6 * np.eye(x.shape[-1])):
        change = dk.apply(x + nudge, epilog) - dk.apply(x - nudge, epilog)
        expected[:, column] = (g * change).sum(-1) / 2e-6
    assert_allclose(dk.apply(g, dk.backward(epilog, x)), expected, rtol=1e-6, atol=atol)


def stage_of(*lines, **names):
    scope = {"dk": dk, "np": np, "math": math, **names}
    exec("def stage(v, at):\n" + "".join(f"    {line}\n" for line in lines), scope)
    return dk.epilog(scope["stage"])


@cuda.jit(device=True)
def bent(x, power):
    total = 0.0
    for _ in range(power):
        total += math.sin(np.float64(x)) if x > 0 else x * total + 1
    return total


def test_loops_branches_and_calls(rng):
    stage = stage_of("return dk.map_lanes(bent, v, 3) * (v if at.row else 2.0)", bent=bent)
    bias = dk.bias(rng.standard_normal(5), axis=0)
    assert_slopes(bias | stage | dk.gelu, rng.standard_normal((5, 6)), rng)


UNARY = "acos asin asinh atan atanh cos cosh erf erfc exp expm1 fabs gamma lgamma log log10 log1p"
TERMS = [f"math.{name}(v)" for name in f"{UNARY} log2 sin sinh sqrt tan tanh degrees".split()]
TERMS += [f"np.{name}(v)" for name in ("cbrt", "exp2", "square", "reciprocal", "negative")]
TERMS += [f"dk.{name}(w)" for name in ("relu", "relu6", "sigmoid", "tanh", "silu", "gelu")]
TERMS += [f"np.{name}(v, w)" for name in ("arctan2", "hypot", "copysign", "logaddexp", "fmod")]
TERMS += ["dk.gelu_tanh(w)", "dk.rsqrt(v)", "math.acosh(v + 1)", "math.log(v, v + 2)", "v**w"]
TERMS += ["w**2 + w**3", "dk.floor(w) * v", "w % v + w // v", "max(v, w, 0.5) + min(v, w)"]
TERMS += ["dk.clamp(w, -v, v)", "dk.fma(v, w, v) / v", "math.lgamma(w)", "math.ldexp(v, 2)"]
TERMS += ["dk.where(w > 0, dk.sqrt(w), v)", "math.modf(w)[0]", "v.dtype(w).astype(np.float64)"]


@pytest.mark.parametrize("part", range(3))
@pytest.mark.slow
def test_every_function_has_its_rule(rng, part):
    lines = ["w, y = v * v * 7 - 2.1, v * 0"]
    lines += [f"y += ({term}) * {n + 1}" for n, term in enumerate(TERMS[part::3])]
    assert_slopes(stage_of(*lines, "return y"), rng.uniform(0.2, 0.8, (6, 2)), rng, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_stages(rng, seed):
    pick = random.Random(seed).choice

    def expression(depth):
        if not depth:
            return pick(["v", "w", "v[::-1]", "v * 0.3"])
        a, b = expression(depth - 1), expression(depth - 1)
        forms = (
            "{} + {}",
            "{} * {}",
            "dk.sin({}) - {}",
            "{} / (2 + dk.tanh({}))",
            "max({}, 0.1 + {})",
        )
        return f"({pick(forms).format(a, b)})"

    loop = ["for _ in range(2):", f"    w = dk.sigmoid({expression(1)}) if at.row & 1 else w * v"]
    stage = stage_of("w = v.dtype(0.5)", *loop, f"return {expression(2)}")
    assert_slopes(stage, rng.standard_normal((4, 4)), rng)


@pytest.mark.slow
def test_lanes_that_mix(rng):
    lines = "w = dk.concat(v[1:], v.x * v.sum()).replace(0, v.max())", "return w * dk.dot(v, w)"
    assert_slopes(stage_of(*lines), rng.standard_normal((3, 5)), rng)


@pytest.mark.slow
def test_approximations_and_narrow_types(rng):
    stage = stage_of("return dk.approx.exp(v) + dk.approx.tanh(v).astype(np.float16)")
    x = rng.standard_normal((3, 20)).astype(np.float16)
    found, z = dk.apply(np.ones(x.shape, np.float32), dk.backward(stage, x)), x.astype(float)
    assert_allclose(found, np.exp(z) + np.cosh(z) ** -2, rtol=2e-3)


@pytest.mark.slow
def test_side_outputs_are_not_written_again_and_dropout_has_its_mask(rng):
    @dk.epilog
    def noted(v, at, copy, total):
        dk.store(copy, at, v)
        dk.reduce_into(total, at, v)
        return v * 2

    x, (saved, copy), total = rng.standard_normal((4, 9)), np.zeros((2, 4, 9)), np.zeros(1)
    drop = dk.dropout(0.5, 2**64 - 1, np.array([3]))
    found = dk.apply(
        np.ones_like(x), dk.backward(dk.stages.save(saved) | noted(copy, total) | drop, x)
    )
    assert_array_equal(found, 2 * dk.apply(np.ones_like(x), drop))
    assert not (saved.any() or copy.any() or total.any())


@pytest.mark.slow
def test_behind_a_product_and_in_a_kernel(rng):
    @cuda.jit
    def kernel(g, stages):
        dk.store(
            g,
            (cuda.threadIdx.x, 0),
            stages(dk.load(g, (cuda.threadIdx.x, 0), 8), (cuda.threadIdx.x, 0)),
        )

    g, x = rng.standard_normal((2, 4, 8)).astype(np.float32)
    stage, expected = dk.backward(dk.tanh, x), g / np.cosh(x) ** 2
    assert_allclose(dk.matmul(np.eye(4, dtype=np.float32), g, stage), expected, atol=1e-5)
    dk.launch(kernel, 1, 4, g, stage)
    assert_allclose(g, expected, atol=1e-5)


@pytest.mark.slow
def test_inline_ptx_needs_a_rule(rng):
    square = dk.ptx("mul.f64 $0, $1, $1;", np.float64, np.float64, portable=lambda x: x * x)
    x, ruled = rng.standard_normal((3, 2)), dk.with_derivative(square, lambda x: 2 * x)
    assert_slopes(stage_of("return dk.map_lanes(f, v)", f=ruled), x, rng)
    for term in "dk.map_lanes(f, v)", "v.view(np.int64).astype(np.float64)", "dk.shuffle_xor(v, 1)":
        with pytest.raises(dk.KernelTypeError, match=r"epilog\(stage\) cannot be differentiated"):
            dk.apply(x, dk.backward(stage_of(f"return {term}", f=square), x))
