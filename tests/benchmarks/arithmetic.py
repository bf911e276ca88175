"""Packed arithmetic, a block reduction and complex numbers, against CUDA C++."""

import operator

import numpy as np
from ml_dtypes import bfloat16
from numba import cuda

import devkit as dk
from samples.timing import median_seconds

from .registry import Measurement, benchmark

BLOCKS, THREADS, TURNS, CHAINS = 8448, 256, 32, 8  # Each turn is unrolled by hand, on both sides.

FMA_SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
extern "C" __global__ void run(const PAIR* x, PAIR* out, int turns) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  PAIR v[CHAINS], a = x[0], b = x[1];
  for (int k = 0; k < CHAINS; k++) v[k] = x[i * CHAINS + k];
  for (int turn = 0; turn < turns; turn++) {
#pragma unroll
    for (int k = 0; k < 64 * CHAINS; k++) v[k % CHAINS] = __hfma2(v[k % CHAINS], a, b);
  }
  for (int k = 0; k < CHAINS; k++) out[i * CHAINS + k] = v[k];
}"""

REDUCE_SOURCE = """
#include <cub/block/block_reduce.cuh>
extern "C" __global__ void run(const float* x, float* out, int turns) {
  using Reduce = cub::BlockReduce<float, THREADS>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float total;
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float v = x[i];
  for (int turn = 0; turn < turns; turn++) {
#pragma unroll
    for (int k = 0; k < 8; k++) {
      float sum = Reduce(storage).Sum(v);
      if (threadIdx.x == 0) total = sum;
      __syncthreads();
      v = fmaf(total, 1.0f / (2 * THREADS), v * 0.5f);
    }
  }
  out[i] = v;
}"""


def cpp_kernel(source, x, out, **macros):
    import cupy

    options = ("-std=c++17", *(f"-D{name}={value}" for name, value in macros.items()))
    kernel = cupy.RawKernel(source.replace("THREADS", str(THREADS)), "run", options)
    return lambda: kernel((BLOCKS,), (THREADS,), (x.data_ptr(), out.data_ptr(), np.int32(TURNS)))


@cuda.jit
def fma_chains(x, out, turns):
    i = cuda.grid(1) * 2 * CHAINS
    v, first, second = dk.load(x, i, 16), dk.load(x, 0, 2), dk.load(x, 2, 2)
    a = dk.concat(first, first, first, first, first, first, first, first)
    b = dk.concat(second, second, second, second, second, second, second, second)
    for _ in range(turns):
        for _ in dk.unroll(64):
            v = dk.fma(v, a, b)
    dk.store(out, i, v)


@benchmark
def packed_fma():
    import torch

    calls = {}
    for dtype, pair in ((np.float16, "__half2"), (bfloat16, "__nv_bfloat162")):
        name = dtype.__name__
        x = torch.rand(BLOCKS * THREADS * 2 * CHAINS, device="cuda").to(getattr(torch, name))
        x[:4] = torch.tensor([-1, 0.75, 0.25, 0.5])
        ours, theirs = torch.zeros_like(x), torch.ones_like(x)
        args = fma_chains, BLOCKS, THREADS, x, ours, np.int32(TURNS)
        calls[f"devkit, {name}"] = lambda args=args: dk.launch(*args)
        calls[f"C++, {name}"] = cpp_kernel(FMA_SOURCE, x, theirs, PAIR=pair, CHAINS=CHAINS)
        for call in calls.values():
            call()
        assert torch.equal(ours, theirs)
    seconds = median_seconds(calls, repeats=5)
    ratio = min(seconds[f"C++, {n}"] / seconds[f"devkit, {n}"] for n in ("float16", "bfloat16"))
    return Measurement.of_seconds(ratio, "speed over CUDA C++'s, the lower of two", seconds)


@cuda.jit
def toward_the_mean(x, out, turns):
    i = cuda.grid(1)
    v = x[i]
    for _ in range(turns):
        for _ in dk.unroll(8):
            total = dk.block_reduce(v, operator.add)
            v = dk.fma(total, np.float32(0.5 / THREADS), v * np.float32(0.5))
    out[i] = v


@benchmark
def block_reduce():
    """Nothing but reductions, each of whose results every thread needs."""
    import torch

    x = torch.rand(BLOCKS * THREADS, device="cuda")
    ours, theirs = torch.zeros_like(x), torch.zeros_like(x)
    calls = {
        "devkit": lambda: dk.launch(toward_the_mean, BLOCKS, THREADS, x, ours, np.int32(TURNS)),
        "CUB": cpp_kernel(REDUCE_SOURCE, x, theirs),
    }
    for call, out in zip(calls.values(), (ours, theirs), strict=True):
        call()
        means = x.view(BLOCKS, -1).mean(1).repeat_interleave(THREADS)
        torch.testing.assert_close(out, means, rtol=1e-4, atol=0)
    seconds = median_seconds(calls, repeats=5)
    return Measurement.of_seconds(seconds["CUB"] / seconds["devkit"], "speed over CUB's", seconds)


@cuda.jit
def multiply(x, y, out):
    i = cuda.grid(1) * 4
    dk.store(out, i, dk.load(x, i, 4) * dk.load(y, i, 4))


@benchmark
def complex32_multiply():
    import torch

    x, y, out = torch.view_as_complex(torch.randn(3, 2**26, 2, device="cuda", dtype=torch.half))
    target = torch.empty_like(x)
    calls = {
        "devkit": lambda: dk.launch(multiply, 2**26 // (4 * THREADS), THREADS, x, y, out),
        "torch": lambda: torch.mul(x, y, out=target),
        "device copy": lambda: target.copy_(x),
    }
    calls["devkit"]()
    expected = x.to(torch.complex64) * y.to(torch.complex64)
    torch.testing.assert_close(out.to(torch.complex64), expected, rtol=2**-10, atol=1e-6)
    seconds = median_seconds(calls, rounds=15)
    ratio = (3 / seconds["devkit"]) / (2 / seconds["device copy"])
    return Measurement.of_seconds(ratio, "bandwidth over a copy's", seconds)
