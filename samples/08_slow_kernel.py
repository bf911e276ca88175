"""Why is this kernel slow? `dk.summary` reads its code, and the profiler watches it run."""

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, normal, placed, report, size


@cuda.jit
def slow(x, out, profiler):
    i, window = cuda.grid(1) * 8, cuda.local.array(8, np.float32)
    span = profiler.begin("compute")
    for lane in range(min(8, len(x) - i)):
        window[lane] = x[i + lane] / (1.0 + abs(x[i + lane]))
    profiler.end(span)
    span = profiler.begin("store")
    for lane in range(min(8, len(x) - i)):
        out[i + lane] = window[lane]
    profiler.end(span)


@cuda.jit
def mended(x, out):
    v = dk.load(x, cuda.grid(1) * 8, 8)
    dk.store(out, cuda.grid(1) * 8, v / (1.0 + abs(v)))


x = normal(size(1 << 25, 2048))
arrays, geometry = placed(x, np.empty_like(x)), (len(x) // 2048, 256)
on, off = (dk.Profiler("compute", "store", enabled=enabled) for enabled in (True, False))

before, after = dk.summary(slow, *arrays, off), dk.summary(mended, *arrays)
print(before, end="\n\n")
assert {"float64", "narrow access"} <= {finding.kind for finding in before.findings}
assert not after.findings

dk.launch(slow, *geometry, *arrays, on)
print(on, end="\n\n")
on.save_trace("slow_kernel.json")  # for https://ui.perfetto.dev

calls = {
    "devkit": lambda: dk.launch(mended, *geometry, *arrays),
    "plain Numba": lambda: dk.launch(slow, *geometry, *arrays, off),
}
calls["devkit"]()
assert np.array_equal(fetched(arrays[1]), x / (1 + abs(x)))
report(calls)
