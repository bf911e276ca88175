import pytest

import devkit as dk
from devkit.memory.sizes import round_up
from devkit.rows.backward_sharing import share_phases
from tests.devkit.runtime.test_plans import H100, on_card

from .checking import DEVICE, F, check, normal, on_a_gpu, snake, snake_in_torch, torch

pytestmark = pytest.mark.slow
SHAPES = [
    ((2, 3, 20), torch.float32),
    *on_a_gpu(
        ((2, 4100), torch.float64),
        ((5000, 64), torch.bfloat16),
        ((999, 1001), torch.float16),
        ((700, 16384), torch.bfloat16),
        ((9, 50257), torch.float32),
        ((8, 128256), torch.bfloat16),  # One block takes all rows, and writes the sums itself.
        ((300, 40000), torch.bfloat16),  # Each cluster takes many rows.
    ),
]


@pytest.mark.parametrize("shape, dtype", SHAPES)
def test_layer_norm(shape, dtype):
    def theirs(x, w, b):
        return F.layer_norm(x, shape[-1:], w, b)

    check(dk.layer_norm, theirs, shape, shape[-1:], shape[-1:], dtype=dtype)


@pytest.mark.parametrize("shape", [(1, 300), (1, 301), (3, 20000), (10, 140001)])
def test_single_and_long_rows_repeat_bit_for_bit(shape):
    def gradients(norm, inputs):
        return torch.autograd.grad(norm(*inputs), inputs, g.to(inputs[0].dtype))

    g, x, w, b = normal(*shape), normal(*shape), normal(shape[1]), normal(shape[1])
    inputs = [t.requires_grad_() for t in (x, w, b)]
    found = gradients(dk.layer_norm, inputs)
    torch.testing.assert_close(gradients(dk.layer_norm, inputs), found, rtol=0, atol=0)
    wide = [t.detach().double().requires_grad_() for t in inputs]
    expected = gradients(lambda x, w, b: F.layer_norm(x, shape[1:], w, b), wide)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_bias_with_no_weight_or_a_frozen_one():
    frozen = normal(20)
    for weight in None, frozen:
        check(
            lambda x, b, w=weight: dk.layer_norm(x, w, b),
            lambda x, b, w=weight: F.layer_norm(x, (20,), None if w is None else w.double(), b),
            (6, 20),
            (20,),
        )


@pytest.mark.parametrize("shape, dtype", [SHAPES[0], *SHAPES[2:]])
def test_rms_norm_with_a_residual_and_an_epilog(shape, dtype):
    def ours(x, h, w, rate):
        return dk.rms_norm(x, w, residual=h, epilog=snake(rate))

    def theirs(x, h, w, rate):
        return snake_in_torch(F.rms_norm(x + h, shape[-1:], w, 1e-6), rate)

    dtype = torch.float16 if dtype is torch.bfloat16 else dtype
    check(ours, theirs, shape, shape, shape[-1:], shape[-1:], dtype=dtype)


@pytest.mark.parametrize("shape, dtype", [SHAPES[0], *SHAPES[2:]])
def test_softmax_and_cross_entropy(shape, dtype):
    check(dk.softmax, lambda x: x.softmax(-1), shape, dtype=dtype)
    labels = torch.randint(shape[-1], shape[:-1], device=DEVICE)
    labels.view(-1)[1] = -100

    def theirs(x):
        return F.cross_entropy(x.flatten(0, -2), labels.flatten(), reduction="none").view_as(labels)

    check(lambda x: dk.cross_entropy(x, labels), theirs, shape, dtype=dtype)


@pytest.mark.parametrize("kind, sums", [("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)])
def test_every_length_is_covered_by_blocks_that_fit(kind, sums):
    for length in (*range(1, 1100, 7), *range(1024, 300_000, 1028)):
        for rows in 2, 100:
            for spread in share_phases(H100, on_card(rows, length), kind, sums).values():
                assert spread.lanes * spread.turns * spread.width * spread.blocks >= length
                assert spread.registers * round_up(spread.width, 128) <= 65536


def test_rows_whose_squares_overflow():
    shapes = (2, 3, 20), (20,), (20,)
    check(
        lambda x, w, b: dk.layer_norm(x * 1e30, w, b),
        lambda x, w, b: F.layer_norm(x, (20,), w, b, 0),
        *shapes,
    )


def test_masked_logits_and_labels_outside_the_classes():
    x, labels = normal(2, 3, 20), torch.tensor([[0, 1, 20], [-1, 2, 3]], device=DEVICE)
    x[..., 10:] = -torch.inf
    expected = F.cross_entropy(x[0, :2], labels[0, :2], reduction="none")
    torch.testing.assert_close(dk.cross_entropy(x, labels % 10)[0, :2], expected)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="a label is 20, and x has 20 classes"):
            dk.cross_entropy(x, labels)
    else:
        (losses := dk.cross_entropy(x.requires_grad_(), labels)).sum().backward()
        assert (
            losses.isnan().tolist()
            == x.grad.isnan().all(-1).tolist()
            == ((labels < 0) | (labels > 19)).tolist()
        )
