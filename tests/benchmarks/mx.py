"""MX and row operations on bfloat16, beside torch, compiled torchao and nvmath-python."""

import functools
import importlib.util
from dataclasses import dataclass, field

import devkit as dk
from samples.timing import median_seconds

from .bandwidth import COLUMNS, ROWS
from .mx_in_torch import check_mx, compiled, torchao_mx
from .registry import BENCHMARKS, Measurement, benchmark

TILED = dk.mx.DType(layout="tiled")
FP8 = 1 + 1 / 32  # bytes an element, with its scale


@dataclass
class Job:
    """`ours` may have several spellings, of which the slowest counts."""

    bytes_an_element: float
    ours: dict
    peers: dict = field(default_factory=dict)


def check_close(q, expected):
    import torch

    torch.testing.assert_close(q.dequantize(), expected, rtol=2**-4 + 1e-4, atol=1e-3)


def mx_columns(x, weight):
    ours = functools.partial(dk.mx.quantize, x, layout="tiled", axis=0)
    check_mx(ours(), x)
    return Job(
        2 + FP8, {"devkit": ours}, {"torchao, compiled": compiled(lambda x: torchao_mx(x.T), x)}
    )


def mx_both_axes(x, weight):
    ours = functools.partial(dk.mx.quantize_both_axes, x, layout="tiled")
    for q in ours():
        check_mx(q, x)
    peer = compiled(lambda x: (torchao_mx(x), torchao_mx(x.T)), x)
    return Job(2 + 2 * FP8, {"devkit": ours}, {"torchao, compiled": peer})


def mx_dequantize(x, weight):
    import torch
    from torchao.prototype.mx_formats.mx_tensor import to_dtype

    tiled = dk.mx.quantize(x, layout="tiled")
    rows = tiled.with_layout("rows")
    ours = {
        "devkit": rows.dequantize,
        "devkit, apply_mxfp8_scale": lambda: dk.mx.apply_mxfp8_scale(tiled.data, tiled.scales),
    }
    args = *rows.to_torch(), torch.float8_e4m3fn, 32, torch.float32
    assert all(torch.equal(call(), to_dtype(*args)) for call in ours.values())
    peers = {"torchao, compiled": compiled(to_dtype, *args)}
    if importlib.util.find_spec("nvmath") and not any(n % 128 for n in x.shape):
        from nvmath.linalg.advanced.helpers.matmul import apply_mxfp8_scale

        peers["nvmath"] = lambda: apply_mxfp8_scale(tiled.data, tiled.scales, torch.float32)
    return Job(FP8 + 4, ours, peers)


def mx_narrow(x, weight):
    import torch

    ours = functools.partial(dk.mx.quantize, x, "e2m1", layout="tiled")
    peer = compiled(lambda x: torchao_mx(x, torch.float4_e2m1fn_x2), x)
    assert torch.equal(ours().data, torchao_mx(x, torch.float4_e2m1fn_x2)[0])
    return Job(2 + 17 / 32, {"devkit": ours}, {"torchao, compiled": peer})


def fp8_per_tensor(x, weight):
    """Both reads count."""
    import torch

    def peer(x):
        return (x.float() / (x.abs().max().float() / 448)).to(torch.float8_e4m3fn)

    ours = functools.partial(dk.mx.quantize_per_tensor, x)
    assert torch.equal(
        ours().data.view(torch.uint8),
        (x.float() / ours().scale).to(torch.float8_e4m3fn).view(torch.uint8),
    )
    return Job(5, {"devkit": ours}, {"torch.compile": compiled(peer, x)})


def quantize_nvfp4(x, weight):
    """Both reads count."""
    ours = functools.partial(dk.mx.quantize, x, "nvfp4")
    assert (ours().dequantize() - x).norm() < 0.1 * x.float().norm()
    return Job(4 + 9 / 16, {"devkit": ours})


def quantize_block_fp8(x, weight):
    blocks = (1, 128), (128, 128)
    ours = {f"devkit, {b[0]} x 128": functools.partial(dk.mx.quantize, x, block=b) for b in blocks}
    for call in ours.values():
        check_close(call(), x.float())
    return Job(3, ours)


def rmsnorm_mx(x, weight):
    import torch

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    ours = functools.partial(dk.rms_norm, x, weight, dtype=TILED)
    check_close(ours(), norm(x.float(), weight.float()))
    peer = compiled(lambda *args: torchao_mx(norm(*args)), x, weight)
    return Job(2 + FP8, {"devkit": ours}, {"torchao, compiled": peer})


def layernorm_mx(x, weight):
    import torch

    def norm(x, residual, weight, bias):
        return torch.nn.functional.layer_norm(x + residual, weight.shape, weight, bias)

    args = _, residual, _, bias = x, torch.randn_like(x), weight, torch.randn_like(weight)
    ours = functools.partial(dk.layer_norm, x, weight, bias, residual=residual, dtype=TILED)
    check_close(ours(), norm(*(t.float() for t in args)))
    peer = compiled(lambda *args: torchao_mx(norm(*args)), *args)
    return Job(4 + FP8, {"devkit": ours}, {"torchao, compiled": peer})


def swiglu_mx(x, weight):
    import torch

    silu, up = torch.nn.functional.silu, torch.randn_like(x)
    ours = functools.partial(dk.swiglu, x, up, dtype=TILED)
    check_close(ours(), silu(x.float()) * up)
    peer = compiled(lambda gate, up: torchao_mx(silu(gate) * up), x, up)
    return Job(4 + FP8, {"devkit": ours}, {"torchao, compiled": peer})


def softmax(x, weight):
    import torch

    expected = x.float().softmax(-1)
    torch.testing.assert_close(dk.softmax(x).float(), expected, rtol=2**-8 + 2e-5, atol=0)
    peers = {"torch": lambda: x.softmax(-1), "torch.compile": compiled(lambda x: x.softmax(-1), x)}
    return Job(4, {"devkit": lambda: dk.softmax(x)}, peers)


TARGETED = mx_columns, mx_both_axes, mx_dequantize, rmsnorm_mx, softmax


def timed(make_job, rows, columns):
    """The job, and everyone's seconds."""
    import torch

    torch.manual_seed(0)
    x = torch.randn(rows + 1, columns, device="cuda", dtype=torch.bfloat16)
    x, weight, target = x[:rows], x[rows], torch.empty_like(x[:rows])
    job = make_job(x, weight)
    calls = job.ours | job.peers | {"device copy": lambda: target.copy_(x)}
    slow = {"nvmath": calls.pop("nvmath")} if "nvmath" in calls else {}
    return job, median_seconds(calls, rounds=15) | median_seconds(slow, rounds=3, repeats=1)


def against_a_copy(make_job):
    job, seconds = timed(make_job, ROWS, COLUMNS)
    ours = job.bytes_an_element / max(seconds[name] for name in job.ours)
    ratio = ours / (4 / seconds["device copy"])
    return Measurement.of_seconds(ratio, "bandwidth over a copy's", seconds)


for _job in (
    *TARGETED,
    mx_narrow,
    fp8_per_tensor,
    quantize_nvfp4,
    quantize_block_fp8,
    layernorm_mx,
    swiglu_mx,
):
    BENCHMARKS[_job.__name__] = functools.partial(against_a_copy, _job)


def against_the_peers(rows, columns):
    times, ratios = {}, []
    for make_job in TARGETED:
        job, seconds = timed(make_job, rows, columns)
        ratios.append(min(seconds[n] for n in job.peers) / max(seconds[n] for n in job.ours))
        times |= {f"{make_job.__name__}: {n}": seconds[n] for n in job.ours | job.peers}
    times["device copy"] = seconds["device copy"]
    return Measurement.of_seconds(min(ratios), "speed over the fastest peer's, the lowest", times)


@benchmark
def mx_ragged():
    return against_the_peers(4099, 2880)


@benchmark
def mx_small():
    return against_the_peers(64, 4096)
