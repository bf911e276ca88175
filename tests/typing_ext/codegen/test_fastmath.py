"""`fastmath=True` reaches the arithmetic that a user wrote, and none of devkit's own."""

import math
import operator
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda
from numba.cuda import types
from numpy.testing import assert_allclose

import devkit as dk
from tests.accuracy import evaluate, special_values
from tests.complex_accuracy import EVERYWHERE, MODERATE
from tests.lanewise import assert_same
from typing_ext.compat.assembly import lower_as_kernel

ROW = types.float32[::1]


def float_opcodes(ptx):
    found = re.findall(r"\b[a-z]\w*(?:\.\w+)*\.b?f(?:16|32|64)\w*", ptx)
    return {opcode for opcode in found if not opcode.startswith(("ld.", "st.", "mov.", "reg."))}


def compiled(function, dtype=np.float32, fastmath=True, own_fastmath=True):
    """Return the float instructions of `function(a, b)` for two vectors, and for two scalars."""
    body = cuda.jit(device=True, fastmath=own_fastmath)(function)

    def on_vectors(x):
        dk.store(x, 0, body(dk.load(x, 0, 2), dk.load(x, 2, 2)))

    def on_scalars(x):
        x[0] = body(x[0], x[2])

    kernels = (cuda.jit(fastmath=fastmath)(kernel) for kernel in (on_vectors, on_scalars))
    return (float_opcodes(dk.summary(k, np.ones(4, dtype), cc=(9, 0)).ptx) for k in kernels)


def everyday(a, b):
    waves = math.sin(a) * math.cos(b) + math.tanh(a) - math.tan(b)
    return waves / math.sqrt(abs(a)) + math.exp(a) * math.log(b) + math.log2(a) * math.log10(b)


@pytest.mark.parametrize("fastmath, own_fastmath", [(True, True), (True, False), (False, True)])
def test_vectors_get_the_instructions_that_scalars_get(fastmath, own_fastmath):
    vectors, scalars = compiled(everyday, np.float32, fastmath, own_fastmath)
    assert vectors == scalars


def test_without_it_vectors_round_each_operation():
    vectors, _ = compiled(lambda a, b: (a * b + a) / b, fastmath=False, own_fastmath=False)
    assert vectors == {"mul.rn.f32", "add.rn.f32", "div.rn.f32"}


@pytest.mark.parametrize(
    "dtype, expected",
    [
        (np.float16, {"mul.f16x2", "add.f16x2"}),  # With no .rn, the assembler may fuse these.
        (bfloat16, {"mul.bf16x2", "add.bf16x2"}),
        (np.float64, {"fma.rn.f64"}),
    ],
)
def test_other_lanes_may_fuse(dtype, expected):
    assert next(compiled(lambda a, b: a * b + a, dtype, own_fastmath=False)) >= expected


def test_a_stage_follows_its_kernel():
    @dk.epilog
    def inverse(v, at):
        return 1 / v

    def kernel(x):
        dk.store(x, 0, inverse(dk.load(x, 0, 4), 0))

    for fastmath in (True, False):
        ptx = dk.summary(cuda.jit(fastmath=fastmath)(kernel), np.ones(4, np.float32)).ptx
        assert ("div.rn.f32" in ptx) != fastmath


def test_a_fast_power_takes_a_negative_base():
    x, y = (
        a.ravel()
        for a in np.meshgrid(
            np.float32([-3, -1, -0.5, -0.0, 0, 1, 2]), np.float32([-3, -2, 0, 0.5, 1, 2, 3])
        )
    )
    texts = "x ** y", "x ** 2.0", "x ** 3", "x ** -2", "x ** y.astype(np.int32)"
    for text, result in evaluate(texts, x, y, fastmath=True).items():
        with np.errstate(all="ignore"):
            assert_allclose(result, eval(text), rtol=1e-5, err_msg=text)


@pytest.mark.slow
def test_complex_functions_stay_close(rng):
    x, y = rng.normal(size=(2, 512)).astype(np.float32).view(np.complex64)
    functions = EVERYWHERE | MODERATE
    for text, result in evaluate(functions, x, y, complex, fastmath=True).items():
        expected = functions[text](*[x.astype(complex), y.astype(complex)][: 1 + ("y" in text)])
        assert_allclose(result, expected, rtol=1e-4, atol=1e-5, err_msg=text)


def conversions(x, out):
    v, doubles = dk.load(x, 0, 4), dk.float64x4(0)
    dk.store(out, 0, dk.convert(v, bfloat16, "zero"))
    dk.store(out, 4, dk.convert(v, float8_e4m3fn, "stochastic", seed=1, index=0))
    dk.store(out, 8, dk.convert(v, np.int8, "stochastic", seed=1, index=0))
    dk.store(out, 12, v.astype(np.bool_))
    dk.store(out, 16, v.astype(np.int64))
    if out.size > 1:
        doubles = dk.load(x, 4, 4)  # An assignment converts too.
    dk.store(out, 20, doubles.view(np.int64)[::-1].view(np.float64))
    dk.store(out, 24, doubles.astype(bfloat16))


def blocks(x, out):
    v = dk.load(x, 0, 32)
    elements, byte = dk.mx.quantize_block(v, "e4m3", "rceil")
    dk.store(out, 0, dk.mx.dequantize_block(elements, byte))
    codes, byte = dk.mx.quantize_block(v, "e2m1", "floor")
    dk.store(out, 32, dk.mx.dequantize_block(codes, byte, "e2m1"))


def activations(x, out):
    v = dk.load(x, 0, 4)
    dk.store(out, 0, dk.concat(dk.relu(v), dk.gelu(v), dk.silu(v), dk.tanh(v)))
    dk.store(out, 16, dk.concat(dk.sigmoid(v), dk.gelu_tanh(v)))
    dk.store(out, 24, dk.random.normal(1, cuda.grid(1), 4))
    out[28] = dk.gelu(x[0])


def reductions(x, out):
    v = dk.load(x, 0, 4)
    out[0], out[1], out[2] = v.sum(), v.max(), dk.warp_reduce(x[0], operator.add)
    out[3], out[4] = dk.block_reduce(x[1], max), dk.block_scan(x[2], operator.add)
    out[5] = dk.mean_and_variance(dk.warp_reduce(dk.welford(v), dk.welford_merge))[1]


OWN = [activations, conversions, blocks, reductions]


def inexact(function, fastmath, cc, is_linked):
    """Return the instructions that flush or approximate, where that can change a result."""
    library = lower_as_kernel(cuda.jit(fastmath=fastmath)(function), (ROW, ROW), cc).library
    opcodes = float_opcodes(library.get_lto_ptx(cc) if is_linked else library.get_asm_str(cc))
    if "cvt.rn.f32.f64" in opcodes:  # That form takes over for tiny values.
        opcodes.discard("cvt.rn.ftz.f32.f64")
    opcodes -= {"setp.nan.ftz.f32", "cvt.rzi.ftz.s64.f32"}
    return {opcode for opcode in opcodes if re.search("ftz|approx|full", opcode)}


@pytest.mark.parametrize("cc, is_linked", [((7, 5), False), ((9, 0), True), ((12, 0), False)])
@pytest.mark.parametrize("function", OWN)
def test_devkits_functions_gain_no_inexact_instruction(function, cc, is_linked):
    assert inexact(function, True, cc, is_linked) <= inexact(function, False, cc, is_linked)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"lto": False}, {"lineinfo": True}, {"debug": True, "opt": False}]
)
def test_the_protected_code_assembles(options):
    x = np.ones(64, np.float32)
    assert dk.summary(cuda.jit(fastmath=True, **options)(activations), x, x).registers


def test_a_literal_still_folds_to_float32():
    @cuda.jit(fastmath=True)
    def kernel(x):
        dk.store(x, 0, dk.float32x4(0.0, 0.1, -1e30, 2) * dk.gelu(dk.load(x, 0, 4)) + 0.3)

    assert ".f64" not in dk.summary(kernel, np.ones(4, np.float32)).ptx


@pytest.mark.gpu
@pytest.mark.parametrize("lto", [True, False])
@pytest.mark.parametrize("function", OWN)
def test_devkits_functions_keep_their_bits(rng, function, lto):
    tiny = (rng.normal(size=64) * 2.0**-130).astype(np.float32)
    for x in (tiny, -tiny, np.resize(special_values(np.float32), 64)):
        plain, fast = np.zeros((2, 64), np.float32)
        dk.launch(cuda.jit(lto=lto)(function), 1, 1, x, plain)
        dk.launch(cuda.jit(lto=lto, fastmath=True)(function), 1, 1, x, fast)
        assert_same(fast, plain)
