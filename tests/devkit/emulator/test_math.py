"""These run on a GPU too, where there is one."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numba import cuda
from numba.cuda import bf16, libdevice, libdevicefuncs
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from tests.lanewise import HALVES, assert_same, run_once, wide


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_math_module(dtype):
    def results(x):
        a = math.exp(x) + math.log(x) + math.sin(x) + math.erf(x) + math.atan2(x, 2) + x**2.5
        return a, math.frexp(x)[0] + math.modf(x)[0] + math.ldexp(x, 3) + math.floor(x) + x % 0.7

    on_device, out = cuda.jit(device=True)(results), np.zeros(2)

    def kernel(x, out):
        out[0], out[1] = on_device(x)

    run_once(kernel, dtype(2.25), out)
    assert_allclose(out, results(2.25), rtol=1e-6)


def test_libdevice_beyond_c():
    def kernel(x, out):
        out[0], out[1] = libdevice.normcdf(x), libdevice.erfinv(x)
        out[2], out[3] = libdevice.rsqrtf(np.float32(x)), libdevice.sincos(x)[1]
        tiny = np.float32(1e-20 * x)
        out[4] = (libdevice.fadd_ru(np.float32(1), tiny) - 1) * 2**23
        out[5], out[6] = libdevice.double2int_rd(-x), libdevice.byte_perm(0x4321, 0, 0x4401)
        out[7], out[8] = libdevice.mulhi(1 << 30, -16), np.int32(x * 1e30)

    out = np.zeros(9)
    run_once(kernel, 0.25, out)
    expected = [
        0.5987063256829237,
        0.2253120550121781,
        2,
        math.cos(0.25),
        1,
        -1,
        0x2143,
        -4,
        2**31 - 1,
    ]
    assert_allclose(out, expected, rtol=1e-7)


def libdevice_kernel(names):
    """Calls each function on (0.75, 2, ...), and keeps its first result."""
    lines = ["def kernel(x, out):"]
    for row, name in enumerate(names):
        _, parameters = libdevicefuncs.functions[f"__nv_{name}"]
        given = [p.ty for p in parameters if not p.is_ptr]
        args = [f"np.{t}(x[{i}]{' * 4' * ('int' in str(t))})" for i, t in enumerate(given)]
        first = "[0]" * (len(given) < len(parameters))
        lines.append(f"    out[{row}] = libdevice.{name}({', '.join(args)}){first}")
    namespace = {"np": np, "libdevice": libdevice}
    exec("\n".join(lines), namespace)
    return cuda.jit(namespace["kernel"])


@pytest.mark.slow
def test_all_of_libdevice_runs_and_agrees_with_a_gpu(monkeypatch):
    names = [name.removeprefix("__nv_") for name in libdevicefuncs.functions]
    kernel, x = libdevice_kernel(names), np.array([0.75, 2.1, 0.3, 1.5])
    chosen, emulated = np.full((2, len(names)), -77.0)
    dk.launch(kernel, 1, 1, x, chosen)
    monkeypatch.setenv("DEVKIT_DEVICE", "cpu")
    dk.launch(kernel, 1, 1, x, emulated)
    differing = ~np.isclose(chosen, emulated, rtol=1e-5, equal_nan=True) | (emulated == -77)
    assert not list(np.array(names)[differing])


@pytest.mark.parametrize("dtype", HALVES)
def test_numbas_own_half_scalars(rng, dtype):
    @cuda.jit
    def kernel(x, y, out, others):
        i = cuda.grid(1)
        a, b = x[i], y[i]
        out[0, i], out[1, i], out[2, i], out[3, i] = a + b, a - b, a * b, -a
        out[4, i], out[5, i] = np.float32(a) / 3, i
        others[0, i], others[1, i], others[2, i] = a < b, a / b, math.exp(a)
        others[3, i] = np.int32(a)

    x, y = (rng.normal(size=(2, 64)) * 2).astype(dtype)
    out, others = np.zeros((6, 64), dtype), np.zeros((4, 64), np.float32)
    dk.launch(kernel, 1, 64, x, y, out, others)
    assert_same(out, np.array([x + y, x - y, x * y, -x, wide(x) / 3, range(64)]).astype(dtype))
    assert_allclose(others[:3], [x < y, wide(x) / wide(y), np.exp(wide(x))], rtol=1e-2)
    assert_allclose(others[3], wide(x), atol=1)


def test_half_intrinsics_with_directed_rounding():
    def kernel(x, out):
        out[0], out[1] = bf16.float32_to_bfloat16_rd(x), bf16.float32_to_bfloat16_ru(x)
        out[2], out[3] = bf16.float32_to_bfloat16_rz(-x), bf16.float32_to_bfloat16_rd(-x)
        out[4] = bf16.hfma(out[1], out[1], out[2])

    out, step = np.zeros(5, bfloat16), 2**-7
    run_once(kernel, np.float32(1.001), out)
    assert_array_equal(wide(out), [1, 1 + step, -1, -1 - step, 2 * step])
