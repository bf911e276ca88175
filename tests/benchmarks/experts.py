"""Mixtures of experts, whose groups have the uneven sizes that a random router gives."""

import statistics

import devkit as dk
from samples.timing import median_seconds

from .graphs import graph_of
from .matmul import check
from .registry import Measurement, benchmark

# These are the experts, their mean number of rows, K and N.
LAYERS = (8, 2048, 4096, 14336), (64, 256, 2048, 1408), (128, 32, 2048, 1536), (32, 8, 2880, 5760)
CALLS = 4


def timed(layer, format=None):
    import torch

    count, rows, k, n = layer
    torch.manual_seed(0)
    x = torch.randn(count * rows, k, device="cuda", dtype=torch.bfloat16)
    w = (torch.randn(count, n, k, device="cuda", dtype=torch.bfloat16) / k**0.5).mT
    routes = torch.randint(count, (len(x),), device="cuda")
    ends = routes.bincount(minlength=count).cumsum(0).int()
    own = dk.mx.quantize(w, format, axis=1) if format else w
    values = own.dequantize().bfloat16() if format else w
    parts = x.float().tensor_split(ends[:-1].tolist())
    expected = torch.cat(
        [part @ matrix.float() for part, matrix in zip(parts, values, strict=True)]
    )
    check(dk.matmul(x, own, groups=ends), expected)
    calls = {
        "devkit": lambda: dk.matmul(x, own, groups=ends),
        "torch": lambda: torch._grouped_mm(x, w, ends),
    }
    replays = {name: graph_of([call] * CALLS).replay for name, call in calls.items()}
    times = median_seconds(replays, repeats=2)
    return {f"{name}, {' x '.join(map(str, layer))}": t / CALLS for name, t in times.items()}


def compared(meaning, cases):
    ratio = statistics.geometric_mean(peer / ours for ours, peer in map(dict.values, cases))
    return Measurement.of_seconds(ratio, meaning, {n: t for c in cases for n, t in c.items()})


@benchmark
def matmul_grouped():
    return compared("speed over torch._grouped_mm's", [timed(layer) for layer in LAYERS])


@benchmark
def matmul_grouped_mxfp4():
    return compared("speed over bfloat16 torch._grouped_mm's", [timed(LAYERS[-1], "e2m1")])
