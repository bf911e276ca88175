"""A torch autograd function: a linear layer with GELU, fused forward and backward. Needs torch."""

import math

import torch
from numba import cuda

import devkit as dk

from .course import ON_GPU, report, size


class LinearGelu(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        z = x.new_empty(len(x), len(weight))
        context.save_for_backward(x, weight, z)
        return dk.matmul(x, weight.T, dk.bias(bias) | dk.stages.save(z) | dk.gelu_tanh)

    @staticmethod
    def backward(context, gradient):
        x, weight, z = context.saved_tensors
        sums = z.new_zeros(len(weight), dtype=torch.float32)
        dz = dk.apply(gradient, dk.stages.gelu_tanh_backward(z) | dk.stages.column_sums(sums))
        return dk.matmul(dz, weight), dk.matmul(dz.T, x), sums.to(z.dtype)


@cuda.jit
def plain_forward(x, weight, bias, out):
    column, row = cuda.grid(2)
    z = float(bias[column])
    for k in range(x.shape[1]):
        z += float(x[row, k]) * float(weight[column, k])
    out[row, column] = z / 2 * (1 + math.tanh(0.7978845608 * (z + 0.044715 * z**3)))


def in_torch(x, weight, bias):
    return torch.nn.functional.gelu(x @ weight.T + bias, approximate="tanh")


def with_gradients(layer, *inputs):
    y = layer(*inputs)
    return y, *torch.autograd.grad(y, inputs, y)


torch.manual_seed(0)
rows, width = size((4096, 1024), (32, 32))
options = {"device": "cuda" if ON_GPU else "cpu", "dtype": torch.float16}
shapes = (rows, width), (4 * width, width), (4 * width,)
inputs = [(torch.randn(shape, **options) / width**0.25).requires_grad_() for shape in shapes]

exact = with_gradients(in_torch, *(tensor.float() for tensor in inputs))
for ours, expected in zip(with_gradients(LinearGelu.apply, *inputs), exact, strict=True):
    assert (ours - expected).norm() < 2e-3 * expected.norm()

grid, out = (width // 8, rows // 8), torch.empty(rows, 4 * width, **options)
report(
    {
        "devkit, forward": lambda: LinearGelu.apply(*inputs),
        "torch, forward": lambda: in_torch(*inputs),
        "plain Numba, forward": lambda: dk.launch(plain_forward, grid, (32, 8), *inputs, out),
        "devkit, and backward": lambda: with_gradients(LinearGelu.apply, *inputs),
        "torch, and backward": lambda: with_gradients(in_torch, *inputs),
    }
)
