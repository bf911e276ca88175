import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda, types

import devkit as dk
from tests.lanewise import run_once, wide
from tests.processes import output_of, python

VALUES = [
    dk.uint8x2(1, 2),
    dk.float8_e4m3fnx8(*range(8)),
    dk.half2(1.5, 2),
    dk.bfloat16x16(*range(16)),
    dk.float32x4(1, 2, 3, 4),
    dk.int64x4(-1, 2, -3, 4),
    dk.complex32x2(1j, 2),
    dk.complex64x4(1, 2j, 3, 4j),
    dk.complex128x2(1 + 2j, 3),
]


def by_devkit(kernel, *args):
    dk.launch(kernel, 1, 1, *args)


def by_numba(kernel, *args):
    kernel[1, 1](*args)


LAUNCHES = [by_devkit, pytest.param(by_numba, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_a_value_as_an_argument_a_global_and_an_element(launch, value):
    @cuda.jit
    def kernel(flag, given, out):
        shared, local = cuda.shared.array(2, given.dtype), cuda.local.array(2, value.dtype)
        shared[flag], local[flag] = given, value
        dk.store(out, (0, 0), shared[1])
        dk.store(out, (1, 0), local[1])

    out = np.zeros((2, len(value)), np.complex128)
    launch(kernel, np.int8(1), value, out)
    assert out.tolist() == [list(value)] * 2


@pytest.mark.parametrize("launch", LAUNCHES)
def test_scalars_as_arguments(launch):
    @cuda.jit
    def kernel(out, pair, fp8, brain):
        out[0], out[1], out[2] = pair[0] * pair[1], fp8 * 2.0, dk.exp2(brain)

    out = np.zeros(3, np.complex128)
    launch(
        kernel, out, (dk.complex32(0, 1), dk.complex128(2 + 3j)), float8_e4m3fn(1.5), bfloat16(3)
    )
    assert out.tolist() == [-3 + 2j, 3, 8]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_explicit_signatures(launch):
    @cuda.jit(dk.half2_type(dk.half2_type, dk.complex64_type), device=True)
    def scaled(v, z):
        return v * z.imag

    @cuda.jit(types.void(dk.half2[::1], dk.complex64_type))
    def kernel(x, z):
        x[0] = scaled(x[1], z)

    x = np.arange(4, dtype=np.float16)
    launch(kernel, dk.view(x, dk.half2), 1 + 2j)
    assert x.tolist() == [4, 6, 2, 3]


@pytest.mark.parametrize("dtype", [float8_e4m3fn, bfloat16, np.float16])
def test_shared_arrays_of_narrow_scalars(dtype):
    def kernel(out):
        shared = cuda.shared.array(4, dtype)
        dk.store(shared, 0, dk.float32x4(1, 2, 3, 4))
        out[0] = shared[2]

    out = np.zeros(1, dtype)
    run_once(kernel, out)
    assert wide(out) == 3


def test_values_on_the_host():
    assert repr(dk.half2(0.1, 1e9)) == "devkit.float16x2(0.0999755859375, inf)"
    assert dk.float8_e4m3fnx2(1e9).y == 448 and dk.bfloat16x2(1 + 2**-8 + 2**-40).x == 1 + 2**-7
    assert (dk.complex32(1 + 2j).imag, dk.float32x2(dk.complex64(3)).x) == (2, 3)
    with pytest.raises(TypeError, match="takes 4 numbers or one, and got 3"):
        dk.float32x4(1, 2, 3)
    with pytest.raises(TypeError, match="real numbers"):
        dk.float32x4(1j)
    with pytest.raises(OverflowError):
        dk.uint8x2(300)


def test_code_written_for_nvmath():
    from devkit import Complex, Vector, complex64, float32x2, float32x2_type, half4, np_float16x4

    assert Complex(np.float32) is complex64 and isinstance(complex64, Complex)
    assert Vector(np.float16, 4) is half4 and isinstance(half4, Vector)
    assert (half4.dtype, half4.real_dtype, half4.size) == (np_float16x4, np.float16, 4)

    def kernel(data):
        own = cuda.local.array(shape=(2,), dtype=complex64)
        own[0], own[1] = data[0], float32x2(data[1])
        data[0] = complex64(own[1].y, own[0].x)
        data.view(float32x2_type)[1] = float32x2(7.0, 8.0)

    data = np.array([1 + 2j, 3 + 4j], np.complex64)
    run_once(kernel, data)
    assert data.tolist() == [4 + 1j, 7 + 8j]


BESIDE_NVMATH = """
import {}, {}
import numpy as np, devkit as dk, nvmath.device as theirs
from numba import cuda

@cuda.jit
def kernel(z):
    z[0] = theirs.float32x2(1.0, 2.0)
    z[1] = dk.float32x2(z[0]) * 2

z = np.zeros(2, np.complex64)
dk.launch(kernel, 1, 1, z)
print(z.tolist())
"""


@pytest.mark.parametrize("order", [("devkit", "nvmath.device"), ("nvmath.device", "devkit")])
def test_beside_nvmath(order):
    setup = "import numpy; vars(numpy).setdefault('row_stack', numpy.vstack)"  # for nvmath first
    if python("-c", f"{setup}; import nvmath.device").returncode:
        pytest.skip("needs nvmath-python, with libmathdx")
    assert output_of(setup + BESIDE_NVMATH.format(*order)) == "[(1+2j), (2+4j)]"


EXISTING_KERNEL = """
import re, numpy as np
from numba import cuda, types
{}
from numba import from_dtype
vars(np).setdefault("row_stack", np.vstack)

def kernel(z, h, r, n):
    v, i = cuda.float32x2(1, 2), cuda.grid(1)
    z[i] = z[i] ** 2 / abs(z[0]) + v.x + max(n, 2.5) + cuda.shfl_sync(-1, r[i].x * 1.0, 0)
    cuda.atomic.add(h, i, round(h[0]) + len(z))

record = from_dtype(np.dtype([("x", "f4"), ("y", "f4")], align=True))
signature = types.complex64[:], types.float32[:], record[:], types.int64
ptx, _ = cuda.compile_ptx(kernel, signature, cc=(9, 0))
print(re.sub(r"_ZN\\w+", "", ptx), sorted(map(str, types.number_domain)))
"""


def test_importing_changes_no_existing_kernel():
    without, with_devkit = (
        output_of(EXISTING_KERNEL.format(line)) for line in ("", "import devkit")
    )
    assert "atom." in without and with_devkit == without
