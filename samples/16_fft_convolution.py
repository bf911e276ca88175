"""A matched filter in one kernel: pad, transform, multiply, transform back and take the power."""

import numpy as np
from numba import cuda

import devkit as dk

from .course import fetched, normal, placed, report, size

SIZE, BITS, LANES, TAPS = 1024, 10, 16, 129
THREADS, SAMPLES = SIZE // LANES, SIZE - TAPS + 1
STRIPES = dk.int32x16(*range(0, SIZE, THREADS))  # Neighbouring threads hold neighbouring samples.


@cuda.jit
def matched_filter(x, response, out):
    row, column = cuda.blockIdx.x, STRIPES + cuda.threadIdx.x
    spectrum = dk.block_fft(dk.load(x, (row, column)), SIZE, layout="striped")  # padded with zeros
    z = dk.block_fft(spectrum * dk.load(response, column), SIZE, inverse=True, layout="striped")
    dk.store(out, (row, column), z.real * z.real + z.imag * z.imag)


@cuda.jit
def plain_matched_filter(x, response, roots, out):
    row, thread, z = cuda.blockIdx.x, cuda.threadIdx.x, cuda.shared.array(SIZE, np.complex64)
    for i in range(thread, SIZE, THREADS):
        z[i] = x[row, i] if i < x.shape[1] else np.complex64(0)
    for bit in range(BITS - 1, -1, -1):  # The spectrum ends in bit-reversed order.
        cuda.syncthreads()
        for pair in range(thread, SIZE // 2, THREADS):
            k = pair & (1 << bit) - 1
            i, j = 2 * pair - k, 2 * pair - k + (1 << bit)
            z[i], z[j] = z[i] + z[j], (z[i] - z[j]) * roots[k << BITS - 1 - bit]
    cuda.syncthreads()
    for i in range(thread, SIZE, THREADS):
        z[i] *= response[cuda.brev(np.uint32(i)) >> 32 - BITS]
    for bit in range(BITS):
        cuda.syncthreads()
        for pair in range(thread, SIZE // 2, THREADS):
            k = pair & (1 << bit) - 1
            i, j = 2 * pair - k, 2 * pair - k + (1 << bit)
            turned = z[j] * roots[k << BITS - 1 - bit].conjugate()
            z[i], z[j] = z[i] + turned, z[i] - turned
    cuda.syncthreads()
    for i in range(thread, SIZE, THREADS):
        out[row, i] = (z[i].real * z[i].real + z[i].imag * z[i].imag) * np.float32(SIZE**-2.0)


# Each row is noise with an echo of a chirp in it, which is no stronger than the noise.
rows = size(32768, 4)
chirp = np.exp(1j * np.pi * np.arange(TAPS) ** 2 / TAPS)
taps, delays = chirp[::-1].conj(), np.arange(rows) * 191 % (SAMPLES - TAPS)
signals = (normal((rows, 2 * SAMPLES)) * np.float32(0.5**0.5)).view(np.complex64)
signals[np.arange(rows)[:, None], delays[:, None] + np.arange(TAPS)] += chirp

x, response, roots, out, plain_out = placed(
    signals,
    np.fft.fft(taps, SIZE).astype(np.complex64),
    np.exp(-2j * np.pi * np.arange(SIZE // 2) / SIZE).astype(np.complex64),
    *np.zeros((2, rows, SIZE), np.float32),
)
calls = {
    "devkit": lambda: dk.launch(matched_filter, rows, THREADS, x, response, out),
    "plain Numba": lambda: dk.launch(
        plain_matched_filter, rows, THREADS, x, response, roots, plain_out
    ),
}
for call in calls.values():
    call()
expected = [abs(np.convolve(signal, taps)) ** 2 for signal in signals[:64]]
for power in fetched(out), fetched(plain_out):
    np.testing.assert_allclose(power[:64], expected, atol=1e-5 * TAPS**2)
    np.testing.assert_array_equal(power.argmax(1), delays + TAPS - 1)
report(calls)
