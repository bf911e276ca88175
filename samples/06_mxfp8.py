"""MXFP8 from your own kernel, and what each format and rounding costs in error."""

import numpy as np
from numba import cuda

import devkit as dk

from . import plain_numba
from .course import fetched, normal, picture, placed, report, size


@cuda.jit
def bias_gelu_mx(x, q, epilog):
    index = cuda.blockIdx.y, cuda.grid(1) * 32  # 32 lanes share a scale
    dk.store(q, index, epilog(dk.load(x, index, 32), index, x.shape))


rows, columns = size((8192, 4096), (8, 128))
x, bias = placed(normal((rows, columns), np.float16), normal(columns, np.float16))
q, tail = dk.mx.zeros_like(x), dk.bias(bias) | dk.gelu_tanh
codes, scales = placed(
    np.empty((rows, columns), np.uint8), np.empty((rows, columns // 32), np.uint8)
)
calls = {
    "devkit": lambda: dk.launch(bias_gelu_mx, (1, rows), columns // 32, x, q, tail),
    "plain Numba": plain_numba.launcher(x, bias, codes, scales),
}
calls["devkit"]()
exact = fetched(dk.apply(x, tail, dtype=np.float32))
np.testing.assert_allclose(fetched(q.dequantize()), exact, rtol=2**-4, atol=1e-4)

sample, formats = normal((64, 128)), ["e4m3", "e5m2", "e2m1"]
figure, file = picture("mx_errors")
axes = figure.subplots()
for rounding, seed in [("rceil", None), ("floor", None), ("stochastic", 1)]:
    back = (dk.mx.quantize(sample, format, rounding, seed=seed).dequantize() for format in formats)
    axes.plot(formats, [np.std(values - sample) for values in back], "o-", label=rounding)
axes.set(ylabel="RMS error on normal values", yscale="log")
axes.legend()
figure.savefig(file)
report(calls)
