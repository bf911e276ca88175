"""Products of activations with weights, which are stored as a linear layer's are: K last."""

import functools
import itertools
import statistics
from unittest import mock

import devkit as dk
from devkit.gemm import choice
from devkit.gemm.configs import WarpsConfig
from devkit.runtime.calls import forget_plans
from samples.timing import median_seconds

from .graphs import graph_of
from .mx_in_torch import compiled, torchao_mx
from .registry import Measurement, benchmark

SHAPES = (4096, 4096, 4096), (8192, 8192, 8192), (16384, 4096, 1024)


@functools.cache
def operands(m, n, k):
    import torch

    torch.manual_seed(0)
    x, w, bias = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in ((m, k), (n, k), n))
    return x, (w / k**0.5).T, bias


def check(result, expected, tolerance=2**-7):
    error = (result.float() - expected).abs()
    assert (error <= tolerance * (expected.abs() + 0.25)).all(), error.max()


def over_the_shapes(meaning, contenders, shapes=SHAPES):
    """`contenders(x, w, bias)` checks its results, and names calls: ours, then the peer's."""
    seconds, ratios = {}, []
    for shape in shapes:
        times = median_seconds(contenders(*operands(*shape)), repeats=10)
        ours, peer, *_ = times.values()
        ratios.append(peer / ours)
        seconds |= {f"{name}, {' x '.join(map(str, shape))}": t for name, t in times.items()}
    return Measurement.of_seconds(statistics.geometric_mean(ratios), meaning, seconds)


def plain(x, w, bias):
    check(dk.matmul(x, w), x.float() @ w.float())
    return {"devkit": lambda: dk.matmul(x, w), "cuBLAS": lambda: x @ w}


@benchmark
def matmul():
    return over_the_shapes("speed over cuBLAS's", plain)


@benchmark
def matmul_ragged():
    return over_the_shapes("speed over cuBLAS's", plain, [(4099, 2880, 5003)])


@benchmark
def matmul_mma_sync():
    """The kernel of other cards, within their 99 KB of shared memory."""

    def contenders(x, w, bias):
        q = dk.mx.quantize(w, axis=0)
        check(dk.matmul(x, q), x.float() @ q.dequantize())
        return plain(x, w, bias) | {"devkit, MXFP8 weights": lambda: dk.matmul(x, q)}

    try:
        with mock.patch.object(choice, "choose", lambda *_: WarpsConfig()):
            forget_plans()
            return over_the_shapes("speed over cuBLAS's, on Hopper", contenders)
    finally:
        forget_plans()


def int8(x, w, bias):
    import torch

    a, b = (x * 30).to(torch.int8), (w * 30 * len(w) ** 0.5).to(torch.int8)
    assert torch.equal(dk.matmul(a, b), torch._int_mm(a, b))
    return {"devkit": lambda: dk.matmul(a, b), "cuBLASLt": lambda: torch._int_mm(a, b)}


@benchmark
def matmul_int8():
    return over_the_shapes("speed over torch._int_mm's", int8)


def tf32(x, w, bias):
    import torch

    def by_cublas():
        torch.backends.cuda.matmul.allow_tf32 = True
        product = a @ b
        torch.backends.cuda.matmul.allow_tf32 = False
        return product

    a, b = x.float() / 3, w.float() / 3
    check(dk.matmul(a, b, precision="tf32"), a @ b, 2**-8)
    return {"devkit": lambda: dk.matmul(a, b, precision="tf32"), "cuBLAS": by_cublas}


@benchmark
def matmul_tf32():
    return over_the_shapes("speed over cuBLAS's", tf32)


def gelu_layer(x, w, bias):
    import torch

    return torch.nn.functional.gelu(torch.addmm(bias, x, w), approximate="tanh")


def bias_gelu(x, w, bias):
    import torch

    fast, exact = (dk.bias(bias) | gelu for gelu in (dk.gelu_tanh_fast, dk.gelu_tanh))
    for epilog in (fast, exact):
        check(dk.matmul(x, w, epilog), gelu_layer(x.float(), w.float(), bias.float()))
    return {
        "devkit": lambda: dk.matmul(x, w, fast),
        "cuBLASLt": lambda: torch._addmm_activation(bias, x, w, use_gelu=True),
        "devkit with gelu_tanh": lambda: dk.matmul(x, w, exact),
    }


@benchmark
def matmul_bias_gelu():
    return over_the_shapes("speed over cuBLASLt's", bias_gelu)


def into_mx(x, w, bias):
    epilog, dtype = dk.bias(bias) | dk.gelu_tanh_fast, dk.mx.DType(layout="tiled")
    check(
        dk.matmul(x, w, epilog, dtype=dtype).dequantize(),
        gelu_layer(x.float(), w.float(), bias.float()),
        2**-4,
    )
    return {
        "devkit": lambda: dk.matmul(x, w, epilog, dtype=dtype),
        "torch.compile": compiled(lambda *args: torchao_mx(gelu_layer(*args)), x, w, bias),
    }


@benchmark
def matmul_into_mx():
    return over_the_shapes("speed over torch.compile's", into_mx)


def swiglu_layer(x, w):
    import torch

    gate, up = (x @ w).chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def swiglu(x, w, bias):
    check(dk.matmul(x, w, gate=dk.silu), swiglu_layer(x.float(), w.float()))
    return {
        "devkit": lambda: dk.matmul(x, w, gate=dk.silu),
        "torch.compile": compiled(swiglu_layer, x, w),
    }


@benchmark
def matmul_swiglu():
    return over_the_shapes("speed over torch.compile's", swiglu)


def fp8(is_fast, x, w, bias):
    import torch

    a, b = dk.mx.quantize_per_tensor(x), dk.mx.quantize_per_tensor(w.T)
    left, right, scales = a.data, b.data.T, {"a_scale": a.scale, "b_scale": b.scale}
    ours = functools.partial(dk.matmul, left, right, **scales, fast_accumulation=is_fast)
    check(ours(), a.dequantize() @ b.dequantize().T, 2**-4 if is_fast else 2**-7)
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": is_fast}
    return {
        "devkit": ours,
        "cuBLASLt": lambda: torch._scaled_mm(left, right, a.scale, b.scale, **options),
    }


@benchmark
def matmul_fp8():
    return over_the_shapes("speed over cuBLASLt's", functools.partial(fp8, False))


@benchmark
def matmul_fp8_fast():
    return over_the_shapes("speed over cuBLASLt's", functools.partial(fp8, True))


def from_mx(x, w, bias):
    a, b = dk.mx.quantize(x, layout="tiled"), dk.mx.quantize(w, layout="tiled", axis=0)
    check(dk.matmul(a, b), a.dequantize() @ b.dequantize())
    return {"devkit": lambda: dk.matmul(a, b), "cuBLAS, bfloat16": lambda: x @ w}


@benchmark
def matmul_mx():
    return over_the_shapes("speed over bfloat16 cuBLAS's", from_mx)


def block_fp8(x, w, bias):
    """torch gets the scales in the order that it asks for, with those of a column together."""
    import torch

    a, b = dk.mx.quantize(x, block=(1, 128)), dk.mx.quantize(w, block=(128, 128))
    arguments = a.data, b.data, a.scales.T.contiguous().T, b.scales
    peer = functools.partial(torch._scaled_mm, *arguments, out_dtype=torch.bfloat16)
    for result in dk.matmul(a, b), peer():
        check(result, a.dequantize() @ b.dequantize())
    return {"devkit": lambda: dk.matmul(a, b), "torch._scaled_mm": peer}


@benchmark
def matmul_block_fp8():
    return over_the_shapes("speed over torch._scaled_mm's", block_fp8)


@benchmark
def matmul_nvfp4():
    """These are the shapes, and the method, of the sweep's mxfp4 group."""
    from .sweep import cases
    from .sweep.measuring import measure

    microseconds, ratios = {}, []
    for (n, k), m in itertools.product(cases.SHAPES["layers"][:2], cases.SHAPES["tokens"]):
        make = functools.partial(cases.mx_weights, m, n, k, "nvfp4")
        times = measure(cases.Case("nvfp4", "", make), False)
        ratios.append(times["cuBLAS, bfloat16"] / times["devkit"])
        microseconds |= {f"{name}, {m} x {n} x {k}": t for name, t in times.items()}
    meaning = "speed over bfloat16 cuBLAS's"
    return Measurement(statistics.geometric_mean(ratios), meaning, microseconds)


def few_rows():
    """Calls take turns among copies of the weights, which together are ten times the L2 cache."""
    x, w, _ = operands(16, 8192, 8192)
    wide = itertools.cycle([w.clone() for _ in range(4)])
    narrow = itertools.cycle([dk.mx.quantize(w, axis=0) for _ in range(8)])
    check(dk.matmul(x, q := next(narrow)), x.float() @ q.dequantize())
    return {
        "devkit": lambda: dk.matmul(x, next(narrow)),
        "cuBLAS, bfloat16": lambda: x @ next(wide),
    }


@benchmark
def matmul_mx_small_m():
    calls = few_rows()
    seconds = median_seconds(calls, repeats=64)
    graphs = median_seconds(
        {f"{name}, in a graph": graph_of([call] * 16).replay for name, call in calls.items()}
    )
    seconds |= {name: time / 16 for name, time in graphs.items()}
    ratio = seconds["cuBLAS, bfloat16"] / seconds["devkit"]
    return Measurement.of_seconds(ratio, "speed over bfloat16 cuBLAS's", seconds)
