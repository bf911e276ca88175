"""A block's sort and a grid's scan, each against the fastest of CUB's forms."""

import ctypes
import functools
import operator
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numba import cuda

import devkit as dk
from samples.timing import median_seconds

from .registry import Measurement, benchmark

SORTED_KEYS, ROW_LENGTHS, SORT_LANES = 2**24, (1024, 4096), (16, 32)
SCANNED, SCAN_THREADS = 2**28, 512

# A RADIX of 0 is the merge sort. An odd ITEMS, which spares it bank conflicts, pads each row.
SORT_SOURCE = """
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_store.cuh>
struct Less {
  __device__ bool operator()(float a, float b) const { return a < b; }
};
extern "C" __global__ void __launch_bounds__(THREADS) run(const float* x, float* out, int* order) {
  using Load = cub::BlockLoad<float, THREADS, ITEMS, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
#if PAIRS
  using Value = int;
#else
  using Value = cub::NullType;
#endif
#if RADIX
  using Sort = cub::BlockRadixSort<float, THREADS, ITEMS, Value, RADIX>;
#else
  using Sort = cub::BlockMergeSort<float, THREADS, ITEMS, Value>;
#endif
  using Keys = cub::BlockStore<float, THREADS, ITEMS, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  using Places = cub::BlockStore<int, THREADS, ITEMS, cub::BLOCK_STORE_WARP_TRANSPOSE>;
  __shared__ union {
    Load::TempStorage load;
    Sort::TempStorage sort;
    Keys::TempStorage keys;
    Places::TempStorage places;
  } storage;
  size_t row = size_t(blockIdx.x) * SIZE;
  float keys[ITEMS];
  Value places[ITEMS];
  if (THREADS * ITEMS == SIZE) Load(storage.load).Load(x + row, keys);
  else Load(storage.load).Load(x + row, keys, SIZE, __int_as_float(0x7f800000));
  __syncthreads();
#if PAIRS
#pragma unroll
  for (int k = 0; k < ITEMS; k++) places[k] = threadIdx.x * ITEMS + k;
#endif
#if RADIX && PAIRS
  Sort(storage.sort).SortBlockedToStriped(keys, places);
  cub::StoreDirectStriped<THREADS>(threadIdx.x, order + row, places);
#elif RADIX
  Sort(storage.sort).SortBlockedToStriped(keys);
#elif PAIRS
  Sort(storage.sort).StableSort(keys, places, Less());
  __syncthreads();
  Places(storage.places).Store(order + row, places, SIZE);
#else
  Sort(storage.sort).StableSort(keys, Less());
#endif
#if RADIX
  cub::StoreDirectStriped<THREADS>(threadIdx.x, out + row, keys);
#else
  __syncthreads();
  Keys(storage.keys).Store(out + row, keys, SIZE);
#endif
}"""

SCAN_SOURCE = """
#include <cub/device/device_scan.cuh>
extern "C" int run(void* storage, size_t bytes, const float* x, float* out, int count) {
  return cub::DeviceScan::InclusiveSum(storage, bytes, x, out, count);
}"""


def row_sort(size, lanes, has_values):
    """Return a kernel that sorts each row, and with values also writes where each key was."""

    @cuda.jit(launch_bounds=(size // lanes, 16384 // size))
    def sort_rows(x, out, order):
        first = cuda.threadIdx.x * lanes
        index = cuda.blockIdx.x, first
        keys = dk.load(x, index, lanes)
        if has_values:
            places = dk.vector(np.int32, lanes)(0)
            for k in dk.unroll(lanes):
                places = places.replace(k, first + k)
            keys, places = dk.block_sort(keys, size, places)
            dk.store(order, index, places)
        else:
            keys = dk.block_sort(keys, size)
        dk.store(out, index, keys)

    return sort_rows


def cub_sorts(size, has_values):
    """Yield the name, source and block size of each form of CUB's that might be the fastest."""
    shapes = [(size // items, items) for items in (8, 16, 32)]
    forms = [(*shape, bits) for shape in shapes for bits in (4, 5, 6) if shape[0] << bits <= 2**14]
    forms += [(threads, items + odd, 0) for threads, items in shapes for odd in (0, 1)]
    for threads, items, bits in forms:
        macros = {"THREADS": threads, "ITEMS": items, "RADIX": bits, "SIZE": size}
        source = SORT_SOURCE.replace("PAIRS", str(int(has_values)))
        for name, value in macros.items():  # As macros, these names could meet CUB's own.
            source = source.replace(name, str(value))
        yield f"{f'radix {2**bits}' if bits else 'merge'}, {threads} x {items}", source, threads


def fastest_of_each(seconds, prefix=""):
    """Return devkit's best time and CUB's, under names that say which forms gave them."""
    best = (
        min((name for name in seconds if name.startswith(who)), key=seconds.get)
        for who in ("devkit", "CUB")
    )
    return {prefix + name: seconds[name] for name in best}


def time_sorts(size, has_values):
    import cupy
    import torch

    x = torch.randn(SORTED_KEYS // size, size, device="cuda")
    out, order = torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)
    calls, pointers = {}, (x.data_ptr(), out.data_ptr(), order.data_ptr())
    for lanes in SORT_LANES:
        launch = row_sort(size, lanes, has_values), len(x), size // lanes, x, out, order
        calls[f"devkit, {size // lanes} x {lanes}"] = functools.partial(dk.launch, *launch)
    for name, source, threads in cub_sorts(size, has_values):
        kernel = cupy.RawKernel(source, "run", ("-std=c++17",))
        calls[f"CUB, {name}"] = functools.partial(kernel, (len(x),), (threads,), pointers)
    keys, places = torch.sort(x, stable=True)
    for name, call in calls.items():
        out.zero_(), order.zero_()
        call()
        assert torch.equal(out, keys) and (not has_values or torch.equal(order.long(), places)), (
            name
        )
    return median_seconds(calls, repeats=5)


@benchmark
def block_sort():
    """Sort rows of float32 from global memory, as keys alone and with their int32 places."""
    seconds, ratios = {}, []
    for size in ROW_LENGTHS:
        for has_values in (False, True):
            case = f"{size} {'pairs' if has_values else 'keys'}: "
            best = fastest_of_each(time_sorts(size, has_values), case)
            ours, theirs = best.values()
            ratios.append(theirs / ours)
            seconds |= best
    microseconds = {name: time * 1e6 for name, time in seconds.items()}
    mean, outcomes = statistics.geometric_mean(ratios), {"lowest ratio": round(min(ratios), 3)}
    return Measurement(mean, "speed over CUB's, the mean of four", microseconds, outcomes)


def running_totals(runs, lanes):
    """Return a kernel in which each warp takes `runs` consecutive runs of 32 vectors."""
    step = 32 * lanes

    @cuda.jit(launch_bounds=(SCAN_THREADS, 16 // runs))
    def scan(x, workspace, out):
        lane = cuda.threadIdx.x & 31
        first = ((cuda.grid(1) - lane) * runs + lane) * lanes
        held = cuda.local.array(runs, dk.vector(np.float32, lanes))
        for run in dk.unroll(runs):
            held[run] = dk.load(x, first + run * step, lanes)
        totals = dk.vector(np.float32, runs)(0)
        for run in dk.unroll(runs):
            v = held[run]
            for k in dk.unroll(1, lanes):
                v = v.replace(k, v[k - 1] + v[k])
            held[run], totals = v, totals.replace(run, v[-1])
        before = dk.warp_scan(totals, operator.add, 0)
        totals = dk.shuffle(before + totals, 31)
        own = totals.sum() if lane == 31 else np.float32(0)  # The last lane speaks for its warp.
        start = dk.grid_scan(own, operator.add, workspace, 0)
        for run in dk.unroll(runs):
            dk.store(out, first + run * step, held[run] + (start + before[run]))
            start += totals[run]

    return scan


def build_cub_scan(architecture="native"):
    """Return DeviceScan with its own tuning. It is a host function, so NVRTC cannot compile it."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "scan.cu"), Path(folder, "scan.so")
        source.write_text(SCAN_SOURCE)
        options = f"-O3 -std=c++17 -arch={architecture} -shared -Xcompiler -fPIC".split()
        subprocess.run(["nvcc", *options, source, "-o", library], check=True)
        run = ctypes.CDLL(str(library)).run
    run.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    return run


@benchmark
def grid_scan():
    """Take running totals of float32. They stay small whole numbers, so every order is exact."""
    import torch

    x = torch.randint(-1, 2, (SCANNED,), device="cuda", dtype=torch.float32)
    out, expected = torch.empty_like(x), torch.cumsum(x, 0, dtype=torch.float64).float()
    calls = {"CUB, through torch": lambda: torch.cumsum(x, 0, out=out)}
    if shutil.which("nvcc"):
        storage = torch.empty(2**24, device="cuda", dtype=torch.uint8)
        args = storage.data_ptr(), len(storage), x.data_ptr(), out.data_ptr(), SCANNED
        calls["CUB"] = functools.partial(build_cub_scan(), *args)
    for runs, lanes in ((8, 4), (16, 4)):
        blocks = SCANNED // (SCAN_THREADS * runs * lanes)
        workspace = cuda.to_device(np.zeros(3 + 2 * blocks, np.uint32))
        launch = running_totals(runs, lanes), blocks, SCAN_THREADS, x, workspace, out
        calls[f"devkit, {runs} x {lanes} a thread"] = functools.partial(dk.launch, *launch)
    for name, call in calls.items():
        out.zero_()
        call()
        assert torch.equal(out, expected), name
    seconds = median_seconds(calls | {"device copy": lambda: out.copy_(x)})
    ours, theirs = fastest_of_each(seconds).values()
    return Measurement.of_seconds(theirs / ours, "speed over CUB's", seconds)
