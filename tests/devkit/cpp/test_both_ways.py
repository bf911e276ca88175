import re

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.runtime.calls import plan_of
from devkit.runtime.user_launch import plan_launch

SPELLINGS = {
    "float4": dk.float32x4,
    "float2": dk.complex64,
    "double2": dk.complex128,
    "__half2": dk.half2,
    "__nv_bfloat162": dk.bfloat16x2,
    "uchar4": dk.uint8x4,
    "longlong2": dk.int64x2,
    "devkit::vector<__half, 8>": dk.float16x8,
    "devkit::vector<float, 8>": dk.float32x8,
    "devkit::vector<__nv_fp8_e4m3, 4>": dk.float8_e4m3fnx4,
    "short": np.int16,
    "float": np.float32,
    "__half": np.float16,
    "__nv_bfloat16": ml_dtypes.bfloat16,
}
every_type = pytest.mark.parametrize("spelling", SPELLINGS)
MAP = """
__global__ void map(const T* x, const T* y, T* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = combine(x[threadIdx.x], y[threadIdx.x], 3);
}
"""


def combine(x, y, times):
    return x * np.float32(times) - y


def second(x, y, times):
    return y if times == 3 else x


def mapper(spelling, function, output="ltoir"):
    kind = SPELLINGS[spelling]
    code = dk.cpp.compile(function, kind, kind, kind, np.int8, name="combine", output=output)
    assert f"{spelling} combine({spelling}, {spelling}, signed char);" in code.declaration
    return dk.cpp.kernel(f"using T = {spelling};{MAP}", "map", link=[code])


def operands(spelling, rng):
    kind = SPELLINGS[spelling]
    real = np.dtype(getattr(kind, "real_dtype", kind))
    lanes = kind.dtype.itemsize // real.itemsize if hasattr(kind, "real_dtype") else 1
    x, y = rng.integers(0, 4, (2, 16 * lanes))
    return (x + 1).astype(real), y.astype(real)


@every_type
def test_a_python_function_is_inlined_into_cpp(spelling):
    ptx = mapper(spelling, second).ptx
    assert "st.global" in ptx and "call" not in ptx and ".local" not in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["ltoir", "ptx"])
@every_type
def test_cpp_calls_python(spelling, output, rng):
    x, y = operands(spelling, rng)
    out, is_scalar_half = np.zeros_like(x), spelling in ("__half", "__nv_bfloat16")
    kernel = mapper(spelling, second if is_scalar_half or "fp8" in spelling else combine, output)
    dk.launch(kernel, 1, 32, x, y, out, 16)
    expected = y if is_scalar_half or "fp8" in spelling else 3 * x.astype(float) - y.astype(float)
    assert np.array_equal(out.astype(float), expected.astype(float))


def test_ptx_has_the_calling_convention_of_float4():
    code = dk.cpp.compile(lambda v: v + 1, dk.float32x4, dk.float32x4, name="f", output="ptx")
    header = " ".join(code.data.decode().split())
    assert re.search(
        r"\(\.param \.align 16 \.b8 func_retval0\[16\]\) f\( \.param \.align 16", header
    )
    assert mapper("float4", combine, "ptx").cubin.startswith(b"\x7fELF")


def caller(spelling, **options):
    kind = SPELLINGS[spelling]
    source = dk.cpp.compile(second, kind, kind, kind, np.int8, name="pick").declaration
    source += f'extern "C" __device__ {spelling} pick({spelling} x, {spelling} y, signed char n) '
    pick = dk.cpp.function(
        source + "{ return n == -3 ? y : x; }", "pick", kind, kind, kind, np.int8, **options
    )

    @cuda.jit
    def call(x, y, out):
        i = cuda.threadIdx.x
        out[i] = pick(x[i], y[i], -3)

    return call


def as_elements(spelling, *arrays):
    kind = SPELLINGS[spelling]
    return [dk.view(a, kind) if hasattr(kind, "real_dtype") else a for a in arrays]


@every_type
def test_python_calls_cpp(spelling, rng):
    x, y = operands(spelling, rng)
    out, call = np.zeros_like(x), caller(spelling, portable=lambda x, y, n: y)
    arguments = as_elements(spelling, x, y, out)
    assert dk.summary(call, *arguments).local_bytes == 0
    dk.launch(call, 1, 16, *arguments)
    assert out.tobytes() == y.tobytes()


@pytest.mark.emulator
def test_the_emulator_names_cpp_that_it_cannot_run():
    x = np.zeros(16, np.float32)
    with pytest.raises(dk.EmulatorError, match="external function pick"):
        dk.launch(caller("float"), 1, 16, x, x, x)
    with pytest.raises(dk.EmulatorError, match=r"C\+\+ kernel map"):
        dk.launch(mapper("float", second), 1, 16, x, x, x, 16)


TWO = """
extern "C" __device__ void put(float* to, long at, float value) { to[at] = value; }
extern "C" __device__ float seven() { return 7; }
"""


def test_two_functions_of_one_source_with_a_pointer():
    def assign(to, at, value):
        to[at] = value

    floats = dk.cpp.pointer(np.float32)
    put = dk.cpp.function(TWO, "put", None, floats, np.int64, np.float32, portable=assign)
    seven = dk.cpp.function(TWO, "seven", np.float32, portable=lambda: 7)

    @cuda.jit
    def fill(out):
        put(out, cuda.threadIdx.x, seven())

    out = np.zeros(4, np.float32)
    assert dk.summary(fill, out).stores == {"global": {32: 1}}
    dk.launch(fill, 1, 3, out)
    assert out.tolist() == [7, 7, 7, 0]
    with pytest.raises(dk.KernelTypeError, match=r"put takes \(float32\*, int64, float32\)"):
        dk.summary(fill, np.zeros(4))


@pytest.mark.parametrize("output", ["ltoir", "ptx"])
def test_compiled_code_comes_back_into_a_kernel(output):
    code = dk.cpp.compile(dk.relu, dk.float32x4, dk.float32x4, name="rectify", output=output)
    rectify = dk.cpp.function(
        code.data, "rectify", dk.float32x4, dk.float32x4, portable=lambda v: dk.relu(v)
    )

    @cuda.jit
    def run(x):
        dk.store(x, 0, rectify(dk.load(x, 0, 4)))

    x = np.array([-1, 2, -3, 4], np.float32)
    assert dk.summary(run, x).registers
    dk.launch(run, 1, 1, x)
    assert x.tolist() == [0, 2, 0, 4]


@pytest.mark.parametrize(
    "source, log",
    [
        ('extern "C" __device__ float f(float x) {\n return y; }', r'\(2\): error: identifier "y"'),
        (
            'extern "C" __device__ float f(double x) { return x; }',
            r"Python declares f as float \(float\)",
        ),
        ("__device__ float f(float x) { return x; }", "linkage"),
        ("", 'identifier "f" is undefined'),
    ],
)
def test_a_wrong_function_shows_the_compilers_log(source, log):
    f = dk.cpp.function(source, "f", np.float32, np.float32)

    @cuda.jit
    def run(x):
        x[0] = f(x[0])

    with pytest.raises(dk.cpp.CompileError, match=log):
        dk.summary(run, np.zeros(1, np.float32))


def test_a_wrong_kernel_shows_the_log():
    with pytest.raises(
        dk.cpp.CompileError, match=r'kernel.cu\(2\): error: identifier "y"'
    ) as error:
        dk.cpp.kernel("\n__global__ void k() { y; }", "k")
    assert "identifier" in error.value.log
    with pytest.raises(dk.cpp.CompileError, match=r"(?s)does not link.*missing"):
        dk.cpp.kernel(
            'extern "C" __device__ void missing(); __global__ void k() { missing(); }', "k"
        )


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: dk.cpp.compile(second, None, name="f(){}"), ValueError, "C identifier"),
        (lambda: dk.cpp.compile(lambda: 0, np.int32), ValueError, "C identifier"),
        (lambda: dk.cpp.compile(second, str), ValueError, "a type of the function"),
        (lambda: dk.cpp.compile(second, None, output="cubin"), ValueError, "output"),
        (lambda: dk.cpp.compile(lambda v: v, np.float32, dk.half2, name="f"), TypeError, "returns"),
        (lambda: dk.cpp.function(b"int f();", "f", None), ValueError, "neither LTO-IR nor PTX"),
        (lambda: dk.cpp.kernel("", "k);int x=("), ValueError, "name must"),
        (lambda: dk.cpp.kernel(" " * (17 << 20), "k"), ValueError, "at most"),
    ],
)
def test_bad_requests(call, error, message):
    with pytest.raises(error, match=message):
        call()


SCALE = """
template <class T> __global__
void scale(const T* __restrict__ x, T* out, short n, float4 by, double add, void* unused) {
  if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x] * by.w + add;
}
"""
X, BY = np.arange(8, dtype=np.float32), dk.float32x4(0, 0, 0, 2)


@pytest.mark.parametrize(
    "place, value, error, message",
    [
        (0, X.astype(np.int32), TypeError, "argument 1 of .* int32, .* 32-bit floats"),
        (0, X[::2], ValueError, "not contiguous"),
        (1, np.broadcast_to(X, 8), ValueError, "read-only"),
        (2, 1.0, TypeError, "integer"),
        (3, 2.0, TypeError, "16 bytes"),
        (4, X, TypeError, "real number"),
    ],
)
def test_arguments_are_checked_against_the_cpp_signature(place, value, error, message):
    arguments = [X, X.copy(), 8, BY, 1, None]
    arguments[place] = value
    with pytest.raises(error, match=message):
        dk.launch(dk.cpp.kernel(SCALE, "scale<float>"), 1, 8, *arguments)


def test_each_run_checks_that_an_integer_fits():
    kernel = dk.cpp.kernel("__global__ void k(short n) {}", "k")
    (launch,) = plan_of(plan_launch, ((1,),), (kernel, 1, 1, 0, None)).launches
    (binding,) = launch.parameters.bindings
    assert launch.parameters.bound({binding.source: -(1 << 15)}) == b"\x00\x80"
    with pytest.raises(OverflowError, match=r"argument 1 of k is 32768, .* int16"):
        launch.parameters.bound({binding.source: 1 << 15})


@pytest.mark.gpu
def test_arguments_reach_a_cpp_kernel():
    out = np.zeros_like(X)
    dk.launch(dk.cpp.kernel(SCALE, "scale<float>"), 1, 8, X, out, 7, BY, 1, None)
    assert out.tolist() == [1, 3, 5, 7, 9, 11, 13, 0]
    scale, x, y = dk.cpp.kernel(SCALE, "scale<float>"), cuda.to_device(X), cuda.to_device(X)
    for by in (3, 4):
        dk.launch(scale, 1, 8, x, y, 8, dk.float32x4(0, 0, 0, by), 0.0, None)
        assert y.copy_to_host().tolist() == (by * X).tolist()
    put = dk.cpp.kernel("__global__ void put(int* to, short at, float v) { to[at] = v; }", "put")
    target = cuda.to_device(np.zeros(3, np.int32))
    for at in range(3):  # the later ones take the short path
        dk.launch(put, 1, 1, target, at, at + 5)
    assert target.copy_to_host().tolist() == [5, 6, 7]
    with pytest.raises(OverflowError, match="argument 2"):
        dk.launch(put, 1, 1, target, 1 << 20, 1)


def test_object_codes_link_with_cuda_core_alone():
    from cuda.core import Linker, LinkerOptions, Program, ProgramOptions

    code = dk.cpp.compile(lambda z: z * z, dk.complex64, dk.complex64, name="square", cc=(8, 0))
    source = code.declaration + 'extern "C" __global__ void k(float2* z) { *z = square(*z); }'
    options = {"arch": "sm_80", "link_time_optimization": True}
    own = Program(source, "c++", ProgramOptions(relocatable_device_code=True, **options)).compile(
        "ltoir"
    )
    linker = Linker(own, *code.object_codes(), options=LinkerOptions(ptx=True, **options))
    assert b"mul" in bytes(linker.link("ptx").code)
