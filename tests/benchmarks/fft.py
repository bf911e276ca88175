"""Kernels around `dk.block_fft`, against cuFFT and against a copy, on complex64."""

import functools
import statistics
from dataclasses import dataclass

import numpy as np
from numba import cuda

import devkit as dk
from samples.timing import median_seconds

from .registry import Measurement, benchmark

ELEMENTS, SIZES, LEAST_THREADS = 1 << 26, [64, 128, 256, 512, 1024, 2048, 4096], 128
PLAIN = "with plain blocked loads and stores"


@dataclass(frozen=True)
class Variant:
    """With "traded" accesses, threads load neighbouring pairs, and shuffle them into blocks."""

    lanes: int
    accesses: str

    def __str__(self):
        return f"{self.lanes} lanes, {self.accesses}"


LANES = {"blocked": (4, 8), "traded": (8, 16), "striped": (16, 32)}
VARIANTS = [Variant(lanes, accesses) for accesses, counts in LANES.items() for lanes in counts]
device = cuda.jit(device=True, forceinline=True)


@device
def read(offset, array, first):
    """Return a pair as one lane of 16 bytes."""
    return dk.bitcast(array[first + offset], np.complex128)


@device
def write(pair, offset, array, first):
    array[first + offset] = dk.bitcast(pair, np.complex64)
    return pair


def steps_of(step, count):
    return dk.vector(np.int32, count)(*range(0, step * count, step))


def plain_accesses(lanes):
    """Return the functions that load and store the lanes of the thread of a given rank."""
    load = device(lambda x, rank: dk.load(x, rank * lanes, lanes))
    return load, device(lambda x, rank, v: dk.store(x, rank * lanes, v))


def striped_accesses(lanes, threads):
    steps = steps_of(threads, lanes)

    @device
    def first_of(rank):
        return (rank & -threads) * lanes + (rank & threads - 1)

    @device
    def put(z, offset, array, first):
        array[first + offset] = z
        return z

    get = device(lambda offset, array, first: array[first + offset])
    load = device(lambda x, rank: dk.map_lanes(get, steps, x, first_of(rank)))
    return load, device(lambda x, rank, v: dk.map_lanes(put, v, steps, x, first_of(rank)))


def traded_accesses(lanes):
    """Return the same for arrays that are viewed as pairs."""
    pairs = lanes // 2
    offsets, bits = steps_of(pairs, pairs), pairs.bit_length() - 1

    @device
    def transposed(v):
        """Give lane j of thread i to thread j as its lane i, in each group of `pairs` threads."""
        for bit in dk.unroll(bits):
            is_upper = cuda.laneid >> bit & 1 == 1
            evens, odds = v[::2], v[1::2]
            got = dk.shuffle_xor(dk.where(is_upper, evens, odds), 1 << bit)
            v = dk.concat(dk.where(is_upper, got, evens), dk.where(is_upper, odds, got))
        return v

    @device
    def first_of(rank):
        return (rank & -pairs) * pairs + (rank & pairs - 1)

    @device
    def load(x, rank):
        return transposed(dk.map_lanes(read, offsets, x, first_of(rank))).view(np.complex64)

    @device
    def store(x, rank, v):
        dk.map_lanes(write, transposed(v.view(np.complex128)), offsets, x, first_of(rank))

    return load, store


@functools.cache
def kernels(size, variant):
    """Return the block, the kernel that transforms rows, and the one that convolves them."""
    threads, layout = size // variant.lanes, "blocked"
    if variant.accesses == "striped":
        (load, store), layout = striped_accesses(variant.lanes, threads), "striped"
    else:
        make = traded_accesses if variant.accesses == "traded" else plain_accesses
        load, store = make(variant.lanes)
    transforms, offsets = max(1, LEAST_THREADS // threads), steps_of(threads, variant.lanes // 2)

    @device
    def own_rank():
        row = cuda.blockIdx.x * transforms + cuda.threadIdx.y
        return np.uint32(row * threads + cuda.threadIdx.x)

    @cuda.jit
    def transform(x, out):
        store(out, own_rank(), dk.block_fft(load(x, own_rank()), size, False, transforms, layout))

    @cuda.jit
    def convolve(x, out, response):
        spectrum = dk.block_fft(load(x, own_rank()), size, False, transforms, layout)
        spectrum *= dk.map_lanes(read, offsets, response, own_rank() % threads).view(np.complex64)
        store(out, own_rank(), dk.block_fft(spectrum, size, True, transforms, layout))

    return (threads, transforms), transform, convolve


def call_of(variant, x, out, response=None):
    """Return a call that transforms the rows of `x`, or convolves them if there is a response."""
    block, transform, convolve = kernels(x.shape[1], variant)
    kernel, grid, arrays = transform, len(x) // block[1], [x.reshape(-1), out.reshape(-1)]
    if variant.accesses == "traded":
        arrays = [dk.view(array, dk.complex64x2) for array in arrays]
    if response is not None:  # It is reordered once, so that a warp reads consecutive pairs.
        held = response.reshape(-1, block[0]).T if variant.accesses == "striped" else response
        by_thread = held.reshape(block[0], -1, 2).swapaxes(0, 1).reshape(-1)
        kernel, arrays = convolve, [*arrays, dk.view(by_thread, dk.complex64x2)]
    return lambda: dk.launch(kernel, grid, block, *arrays)


def fastest_calls(x, expected, response=None):
    """Check each variant. Return the fastest, its call, and the call of the fastest plain one."""
    out = x.clone()
    calls = {variant: call_of(variant, x, out, response) for variant in VARIANTS}
    for variant, call in calls.items():
        out.fill_(float("nan"))
        call()
        assert (out - expected).abs().max() < 1e-5 * expected.std(), variant
    seconds = median_seconds(calls, rounds=3, repeats=5)
    ranked = sorted(VARIANTS, key=seconds.get)
    return ranked[0], calls[ranked[0]], next(calls[v] for v in ranked if v.accesses == "blocked")


def normal(*shape):
    import torch

    torch.manual_seed(0)
    return torch.randn(shape, device="cuda", dtype=torch.complex64)


@benchmark
def block_fft():
    import torch

    microseconds, outcomes, ratios = {}, {}, {"devkit": [], PLAIN: []}
    for size in SIZES:
        x = normal(ELEMENTS // size, size)
        cufft = functools.partial(torch.fft.fft, x)
        variant, ours, plain = fastest_calls(x, cufft())
        seconds = median_seconds({"devkit": ours, PLAIN: plain, "cuFFT": cufft})
        microseconds |= {f"{who}, {size}": seconds[who] * 1e6 for who in ("devkit", "cuFFT")}
        outcomes[f"kernel for {size}"] = str(variant)
        for who, found in ratios.items():
            found.append(seconds["cuFFT"] / seconds[who])
    ratio, plain_ratio = map(statistics.geometric_mean, ratios.values())
    outcomes[f"ratio {PLAIN}"] = round(plain_ratio, 3)
    return Measurement(ratio, "speed over cuFFT's", microseconds, outcomes)


@benchmark
def fft_convolution():
    import torch

    x, response = normal(ELEMENTS // 1024, 1024), normal(1024)
    target = x.clone()

    def peer():
        return torch.fft.ifft(torch.fft.fft(x) * response)

    variant, ours, plain = fastest_calls(x, peer(), response)
    calls = {"devkit": ours, PLAIN: plain, "torch": peer, "device copy": lambda: target.copy_(x)}
    seconds = median_seconds(calls, rounds=15)
    microseconds = {who: time * 1e6 for who, time in seconds.items()}
    ratio, plain_ratio = (seconds["device copy"] / seconds[who] for who in ("devkit", PLAIN))
    outcomes = {"kernel": str(variant), f"ratio {PLAIN}": round(plain_ratio, 3)}
    return Measurement(ratio, "bandwidth over a copy's", microseconds, outcomes)
