"""What a newcomer gets wrong on the host. The first line names the cause."""

import numpy as np
import pytest
from numba import cuda

import devkit as dk

X = np.ones((8, 64), np.float16)


@dk.epilog
def reads_by_index(v, at, gate):
    return v * gate[at]


@dk.epilog
def writes_by_index(v, at, saved):
    saved[at] = v
    return v


MISTAKES = {
    r"use devkit.load\(operand, at\)": lambda: dk.apply(X, reads_by_index(X)),
    r"use store\(": lambda: dk.apply(X, writes_by_index(X.copy())),
    r"needs its operands, as in bias\(": lambda: dk.bias | dk.gelu,
    r"needs its operands, as in amax\(": lambda: dk.apply(X, dk.stages.amax),
    r"grid must be an integer .* not an array$": lambda: dk.launch(cuda.jit(lambda: None), X, X),
    r"not MXArray; pass its dequantize": lambda: dk.apply(dk.mx.quantize(X), dk.gelu),
    r"for an MX result": lambda: dk.matmul(X, X.T, dtype="mxfp8"),
    r"an instance such as mx.DType": lambda: dk.softmax(X, dtype=dk.mx.DType),
    r"'MXArray' does not support ufuncs|for @: .* 'MXArray'": lambda: X @ dk.mx.quantize(X).T,
    r"'FP8Array' does not support ufuncs|for @: .* 'FP8Array'": lambda: (
        X @ dk.mx.quantize_per_tensor(X.T)
    ),
    r"needs a number of lanes": lambda: dk.summary(cuda.jit(lambda x: print(dk.load(x, 0))), X[0]),
    r"T is for matrices": lambda: dk.mx.quantize(X[0]).T,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_line(message):
    with pytest.raises((TypeError, ValueError), match=message) as raised:
        MISTAKES[message]()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("layout", ["rows", "tiled"])
def test_the_transpose_of_an_mx_matrix(layout):
    q = dk.mx.quantize(np.random.default_rng(0).normal(size=(8, 64)), layout=layout)
    assert (q.T.dequantize() == q.dequantize().T).all() and q.T.T.axis == -1
