import pytest

import devkit as dk

from .checking import DEVICE, F, check, normal, on_a_gpu, snake, snake_in_torch, torch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "shape, rate",
    [
        ((2, 5, 9), (2, 1, 1)),
        ((2, 5, 9), (5, 9)),
        *on_a_gpu(((), ()), ((9,), (1,)), ((70, 300, 1001), (1001,)), ((0, 9), (9,))),
    ],
)
def test_operands_are_summed_over_the_axes_that_broadcast(shape, rate):
    check(lambda x, r: dk.apply(x, snake(r)), snake_in_torch, shape, rate, dtype=torch.float64)


def test_built_in_stages():
    def ours(x, b, s, c):
        return dk.apply(x, dk.bias(b, 1) | dk.stages.scale(s) | dk.stages.add(c, 2.0) | dk.silu)

    def theirs(x, b, s, c):
        return F.silu((x + b[:, None]) * s + 2 * c)

    check(ours, theirs, (2, 5, 9), (5,), (), (2, 5, 9))


def test_arrays_that_are_read_at_other_places():
    @dk.epilog
    def odd(v, at, u, by_row):
        return v * dk.load(u, at.offset(0, 1), mode="wrap") * by_row[at.row] + by_row[0]

    def theirs(x, by_row):
        return x * x.roll(-1, 1) * by_row[:, None] + by_row[0]

    check(lambda x, by_row: dk.apply(x, odd(x, by_row)), theirs, (3, 6), (3,))


def test_swiglu():
    check(lambda h: dk.swiglu(h[:, :9], h[:, 9:]), lambda h: F.silu(h[:, :9]) * h[:, 9:], (4, 18))


def test_dropout_keeps_the_counter_that_it_saw():
    x, counter = normal(8, 32).requires_grad_(), torch.zeros(1, dtype=torch.int64, device=DEVICE)
    y = dk.apply(x, dk.dropout(0.5, 1, counter))
    counter += 1
    y.sum().backward()
    assert torch.equal(x.grad, 2.0 * (y != 0))


def test_gradcheck_and_checkpointing():
    x, rate = (
        normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 1, 3), (2, 1, 1))
    )

    def layer(x, rate):
        return dk.apply(x, snake(rate))

    assert torch.autograd.gradcheck(layer, (x, rate), nondet_tol=1e-12)
    expected = torch.autograd.grad(layer(x, rate).sum(), x)[0]
    for is_reentrant in False, True:
        x.grad = None
        torch.utils.checkpoint.checkpoint(
            layer, x, rate, use_reentrant=is_reentrant
        ).sum().backward()
        assert torch.equal(x.grad, expected)


def test_what_records_no_gradient_says_so():
    x = normal(8, 32).requires_grad_()
    with pytest.raises(ValueError, match="takes no out="):
        dk.apply(x, dk.relu, out=torch.empty_like(x))
    for call in (lambda: dk.mx.quantize(x), lambda: dk.rms_norm(x, dtype=dk.mx.DType())):
        with pytest.raises(ValueError, match="quantised result"):
            call()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(dk.apply(x, dk.relu).sum(), x, create_graph=True)
