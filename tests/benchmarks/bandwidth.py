"""Memory-bound jobs on 16384 x 8192 bfloat16, as a share of a device copy's bandwidth."""

import functools

from numba import cuda

import devkit as dk
from samples.timing import median_seconds

from .mx_in_torch import check_mx, compiled, torchao_mx
from .registry import Measurement, benchmark

ROWS, COLUMNS = 16384, 8192
MX_BYTES = 2 + 1 + 1 / 32  # read, written and scales, for an element


@functools.cache
def inputs():
    import torch

    torch.manual_seed(0)
    shapes = (ROWS, COLUMNS), (COLUMNS,)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def against_a_copy(bytes_an_element, calls):
    x, _ = inputs()
    target = x.clone()
    seconds = median_seconds({**calls, "device copy": lambda: target.copy_(x)}, rounds=15)
    ratio = (bytes_an_element / seconds["devkit"]) / (4 / seconds["device copy"])
    return Measurement.of_seconds(ratio, "bandwidth over a copy's", seconds)


def without_temporaries(call, result_bytes):
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(), dk.memory.stats().mapped_bytes
    result = call()
    assert torch.cuda.max_memory_allocated() - before[0] <= result_bytes
    assert dk.memory.stats().mapped_bytes == before[1]
    return result


def bias_gelu(x, b):
    import torch

    return torch.nn.functional.gelu(x + b, approximate="tanh")


def check_bias_gelu(result):
    import torch

    expected = bias_gelu(*(t.float() for t in inputs()))
    torch.testing.assert_close(result.float(), expected, rtol=2**-8 + 2e-5, atol=4e-6)


@functools.cache
def torch_bias_gelu():
    import torch

    functions = {"torch": bias_gelu, "torch.compile": torch.compile(bias_gelu)}
    return {name: functools.partial(f, *inputs()) for name, f in functions.items()}


@cuda.jit
def users_kernel(x, out, epilog):
    index = cuda.blockIdx.y, cuda.grid(1) * 8
    dk.store(out, index, epilog(dk.load(x, index, 8), index))


@benchmark
def kernel_bias_gelu():
    x, b = inputs()
    out = x.new_full(x.shape, float("nan"))

    def ours():
        dk.launch(users_kernel, (COLUMNS // 1024, ROWS), 128, x, out, dk.bias(b) | dk.gelu_tanh)

    without_temporaries(ours, 0)
    check_bias_gelu(out)
    return against_a_copy(4, {"devkit": ours, **torch_bias_gelu()})


@benchmark
def apply_bias_gelu():
    x, b = inputs()

    def ours():
        return dk.apply(x, dk.bias(b) | dk.gelu_tanh)

    check_bias_gelu(without_temporaries(ours, x.nbytes))
    return against_a_copy(4, {"devkit": ours, **torch_bias_gelu()})


def torchao_peers(before):
    return {"torchao, compiled": compiled(lambda x, b: torchao_mx(before(x, b)), *inputs())}


@benchmark
def mx_tiled():
    x, _ = inputs()

    def ours():
        return dk.mx.quantize(x, layout="tiled")

    check_mx(without_temporaries(ours, x.numel() * 33 // 32), x.float())
    return against_a_copy(MX_BYTES, {"devkit": ours, **torchao_peers(lambda x, b: x)})


@benchmark
def bias_gelu_mx():
    x, b = inputs()

    def ours():
        return dk.mx.quantize(x, layout="tiled", epilog=dk.bias(b) | dk.gelu_tanh)

    unrounded = dk.apply(x, dk.bias(b) | dk.gelu_tanh, dtype="float32")
    check_bias_gelu(unrounded)
    check_mx(without_temporaries(ours, x.numel() * 33 // 32), unrounded)
    return against_a_copy(MX_BYTES, {"devkit": ours, **torchao_peers(bias_gelu)})
