"""What kernels compile to, and that each architecture's forms give the same bits."""

import ctypes
import re

import numpy as np
import pytest
from cuda.bindings import driver
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda

import devkit as dk
from devkit.memory.driver import checked
from tests.lanewise import FP8, HALVES, assert_same, every_value
from typing_ext.compat.kernels import address_of

ARCHITECTURES = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)]
ROWS = 14


@cuda.jit
def every_row(x, y, z, single, out):
    i = cuda.grid(1) * 4
    a, b, c = dk.load(x, i, 4), dk.load(y, i, 4), dk.load(z, i, 4)
    for row, v in enumerate((a + b, a - b, a * b, a / b, min(a, b), max(a, b), dk.fma(a, b, c))):
        dk.store(out, (row, i), v)
    for row, mask in enumerate((a < b, a <= b, a > b, a >= b, a == b, a != b)):
        dk.store(out, (7 + row, i), mask)
    dk.store(out, (13, i), dk.load(single, i, 4).astype(x.dtype))


def operands(dtype, rng):
    x = np.resize(every_value(dtype), 65536)
    y = x.reshape(256, 256).T.flatten() if dtype in FP8 else rng.permutation(x)
    with np.errstate(all="ignore"):
        single = x.astype(np.float32) * rng.choice(1 + np.arange(2048, dtype="f") / 4096, 65536)
    return x, y, rng.permutation(x), single, np.zeros((ROWS, 65536), np.float32)


def run_as(cc, kernel, args):
    """On this GPU, but with the instructions that an older one gets."""
    on_device = [cuda.to_device(arg) for arg in args]
    ptx = dk.summary(kernel, *on_device, cc=cc).ptx
    module = checked(driver.cuModuleLoadData, ptx.encode() + b"\0")
    function = checked(
        driver.cuModuleGetFunction, module, re.search(r"\.entry (\w+)", ptx)[1].encode()
    )
    fields = (
        (0, 0, a.size, a.dtype.itemsize, address_of(a), *a.shape, *a.strides) for a in on_device
    )
    values = sum(fields, ())
    parameters = values, (ctypes.c_longlong,) * len(values)
    checked(driver.cuLaunchKernel, function, 128, 1, 1, 128, 1, 1, 0, 0, parameters, 0)
    return on_device[-1].copy_to_host()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FP8 + HALVES)
def test_native_and_portable_forms_agree_on_every_input(rng, monkeypatch, dtype):
    args, own = operands(dtype, rng), tuple(cuda.get_current_device().compute_capability)
    results = [
        run_as(cc, every_row, args) for cc in {own, *(c for c in ARCHITECTURES[:3] if c < own)}
    ]
    monkeypatch.setenv("DEVKIT_DEVICE", "cpu")
    dk.launch(every_row, 128, 128, *args)
    for result in results:
        assert_same(result, args[-1])


@pytest.mark.parametrize("cc", ARCHITECTURES)
@pytest.mark.parametrize(
    "dtype, opcode, first",
    [
        (np.float16, "add.rn.f16x2", (7, 5)),
        (bfloat16, "fma.rn.bf16x2", (8, 0)),
        (float8_e4m3fn, "cvt.rn.satfinite.e4m3x2.f32", (8, 9)),
    ],
)
def test_each_architecture_gets_its_instructions(rng, cc, dtype, opcode, first):
    summary = dk.summary(every_row, *operands(dtype, rng), cc=cc)
    assert (opcode in summary.ptx) == (cc >= first)
    assert ".f64" not in summary.ptx


def test_vectors_stay_in_registers_through_loops_calls_and_tuples():
    @cuda.jit(device=True)
    def step(pair, i):
        return (pair[1], pair[0] * 0.1 + pair[1][i]) if i % 3 else pair

    @cuda.jit
    def kernel(x, count):
        pair = dk.load(x, 0, 16), dk.bfloat16x16(0.3)
        for i in range(count):
            pair = step(pair, i)
        dk.store(x, 0, dk.gelu(pair[0]))

    summary = dk.summary(kernel, np.zeros(16, bfloat16), 5, cc=(9, 0))
    assert summary.local_bytes == 0 and ".local" not in summary.ptx and ".f64" not in summary.ptx


@pytest.mark.parametrize(
    "options", [{"debug": True, "opt": False}, {"lineinfo": True}, {"lto": False}]
)
def test_other_compile_options(options):
    @cuda.jit(**options)
    def kernel(x, epilog):
        v = dk.load(x, 0, 4)
        dk.store(x, 0, epilog(dk.where(v > 1, v * 2, v), 0))

    x, epilog = np.arange(4, dtype=np.float16), dk.bias(np.full(4, -1.0, np.float32)) | dk.relu
    assert dk.summary(kernel, x, epilog).registers
    dk.launch(kernel, 1, 1, x, epilog)
    assert x.tolist() == [0, 0, 3, 5]
