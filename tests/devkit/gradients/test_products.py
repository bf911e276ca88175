import pytest

import devkit as dk

from .checking import DEVICE, F, check, normal, on_a_gpu, snake, snake_in_torch, torch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "a, b, dtype",
    [
        ((2, 1, 5, 8), (3, 8, 6), torch.float32),
        *on_a_gpu(
            ((8,), (3, 8, 6), torch.float32),
            ((5, 8), (8,), torch.float64),
            ((5, 8), (8, 6), torch.complex64),
            ((3, 700, 1000), (1000, 520), torch.bfloat16),
        ),
    ],
)
def test_factors_that_broadcast(a, b, dtype):
    check(dk.matmul, torch.matmul, a, b, dtype=dtype)


def test_complex_factors_that_are_transposed():
    shapes = (5, 4), (3, 5)
    check(lambda a, b: dk.matmul(a.T, b.T), lambda a, b: a.T @ b.T, *shapes, dtype=torch.complex64)


def test_scales_c_and_an_epilog():
    def ours(a, w, rows, columns, c, b):
        return dk.matmul(
            a, w.T, dk.bias(b) | dk.tanh, alpha=0.1, a_scale=rows, b_scale=columns, c=c, beta=0.5
        )

    def theirs(a, w, rows, columns, c, b):
        return torch.tanh(0.1 * rows[:, None] * columns * (a @ w.T) + 0.5 * c + b)

    check(ours, theirs, (5, 8), (6, 8), (5,), (6,), (5, 1), (6,))


@pytest.mark.parametrize("size, dtype", [(8, torch.float32), *on_a_gpu((1000, torch.float16))])
def test_groups_with_a_gate_of_two_vectors(size, dtype):
    ends = torch.tensor([size // 3, size // 3, size - 1], device=DEVICE)
    group = torch.searchsorted(ends, torch.arange(size - 1, device=DEVICE), right=True)

    def gate(first, second):
        return dk.silu(first) * (second + 1)

    def ours(a, b, c):
        return dk.matmul(a, b.mT, groups=ends, c=c, alpha=1 / 8, gate=gate, pairs="interleaved")[
            :-1
        ]

    def theirs(a, b, c):
        z = (a[:-1] @ b.mT)[group, range(size - 1)] / 8 + c[group, 0]
        return F.silu(z[:, ::2]) * (z[:, 1::2] + 1)

    check(ours, theirs, (size, size), (3, size, size), (3, 1, size), dtype=dtype)


@pytest.mark.gpu
def test_a_large_gated_layer():
    def theirs(x, w, rate):
        gate, up = (x @ w.T / 32).chunk(2, -1)
        return snake_in_torch(F.silu(gate) * up, rate)

    def ours(x, w, rate):
        return dk.matmul(x, w.T, snake(rate), alpha=1 / 32, gate=dk.silu)

    check(ours, theirs, (1000, 1024), (2048, 1024), (1024,), dtype=torch.float16)


def test_a_frozen_quantised_weight_passes_gradients_to_its_input():
    layer = dk.torch.Linear(dk.mx.quantize(normal(40, 64), "nvfp4"))
    weight = layer.weight.dequantize().double()
    check(layer, lambda x: x @ weight.T, (3, 64), dtype=torch.bfloat16)


def test_no_more_is_saved_than_torch_saves():
    def saved_bytes(layer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes), lambda _: 0
        ):
            layer(*(normal(*shape).requires_grad_() for shape in ((5, 8), (6, 8), (6,))))
        return sum(sizes)

    for ours, theirs in (dk.identity, torch.positive), (dk.tanh, torch.tanh):
        found = saved_bytes(lambda x, w, b, f=ours: dk.matmul(x, w.T, dk.bias(b) | f))
        assert found <= saved_bytes(lambda x, w, b, f=theirs: f(F.linear(x, w, b)))


def test_autocast_settles_only_calls_that_would_be_refused():
    x, w = normal(5, 8), normal(6, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert dk.matmul(x, w.T).dtype is torch.float32
        assert dk.matmul(x.half(), w.T).dtype is torch.bfloat16
        y = dk.matmul(x, w.requires_grad_().T)
        assert dk.softmax(y).dtype is y.softmax(-1).dtype
    y.sum().backward()
    assert y.dtype is torch.bfloat16
    torch.testing.assert_close(w.grad, x.sum(0).expand(6, 8), rtol=0.02, atol=0.05)
