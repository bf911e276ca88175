"""A replayed pass does what its rule would, whatever has changed since it was written down."""

import weakref
from unittest import mock

import pytest

import devkit as dk

from .checking import DEVICE, F, check, joins_while_tracing, normal, snake, snake_in_torch, torch

replay = pytest.importorskip("devkit.gradients.replay")
RULES = pytest.importorskip("devkit.gradients.execution").RULES


@pytest.fixture(autouse=True)
def nothing_written_down():
    replay._passes.clear()


def mlp(x, gain, up, down):
    return dk.matmul(dk.matmul(dk.rms_norm(x, gain), up.T, gate=dk.silu), down.T)


def mlp_in_torch(x, gain, up, down):
    gate, value = (F.rms_norm(x, gain.shape, gain, 1e-6) @ up.T).chunk(2, -1)
    return (F.silu(gate) * value) @ down.T


MLP_SHAPES = (5, 16), (16,), (48, 16), (16, 24)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_later_steps_need_no_rule(backend):
    ours = torch.compile(mlp, backend=backend, fullgraph=True) if backend else mlp
    check(ours, mlp_in_torch, *MLP_SHAPES)
    with mock.patch.dict(RULES, clear=True):
        check(ours, mlp_in_torch, *MLP_SHAPES)


def test_a_quantised_weight_may_be_another_at_each_step():
    def check_another():
        weight = dk.mx.quantize(normal(40, 64) * next(sizes), "nvfp4")
        values = weight.dequantize().double()
        check(dk.torch.Linear(weight), lambda x: x @ values.T, (3, 64), dtype=torch.bfloat16)

    sizes = iter((1, 5))
    check_another()
    with mock.patch.dict(RULES, clear=True):
        check_another()


@joins_while_tracing
def test_compiled_calls_that_quantise_or_write_their_arguments():
    def work(x, out, side):
        dk.apply(x, dk.stages.save(side) | dk.relu, out)
        made = dk.mx.quantize(x, axis=0), dk.rms_norm(x, dtype=dk.mx.DType("e4m3", layout="tiled"))
        return [out, side, *(part.view(torch.uint8) for q in made for part in (q.data, q.scales))]

    compiled = torch.compile(work, backend="aot_eager", fullgraph=True)
    for _ in range(3):
        x = normal(32, 64)
        found, expected = (f(x, normal(32, 64), normal(32, 64)) for f in (compiled, work))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_two_tensors_after_one_that_was_given_twice():
    check(lambda x: dk.matmul(x, x), lambda x: x @ x, (8, 8))
    check(dk.matmul, torch.matmul, (8, 8), (8, 8))


def test_other_strides_and_other_frozen_inputs():
    frozen = normal(8, 8)
    check(dk.matmul, torch.matmul, (8, 8), (8, 8))
    check(lambda a, b: dk.matmul(a, b.T).T, lambda a, b: (a @ b.T).T, (8, 8), (8, 8))
    check(lambda a: dk.matmul(a, frozen), lambda a: a @ frozen.double(), (8, 8))
    check(lambda b: dk.matmul(frozen, b), lambda b: frozen.double() @ b, (8, 8))


def test_other_numbers():
    x = torch.ones(8, device=DEVICE, requires_grad=True)
    for factor in 2.0, 2.0, 2.0, 3.0, 0.0, 0.0, 0.0, -0.0:
        y = dk.apply(x, dk.stages.scale(factor))
        for found in y, *torch.autograd.grad(y, x, torch.ones_like(x)):
            assert {value.hex() for value in found.tolist()} == {factor.hex()}


def test_a_kept_graph_after_steps_that_overwrote_what_they_saved():
    check(mlp, mlp_in_torch, *MLP_SHAPES)
    inputs = [normal(*shape).requires_grad_() for shape in MLP_SHAPES]
    y = mlp(*inputs)
    g = torch.randn_like(y)
    first, *later = (torch.autograd.grad(y, inputs, g, retain_graph=True) for _ in range(4))
    for gradients in later:
        torch.testing.assert_close(gradients, first)


def test_the_counter_of_dropout_is_read_at_each_step():
    x, step = normal(256).requires_grad_(), torch.zeros(1, dtype=torch.int64, device=DEVICE)
    for number in range(4):
        y = dk.apply(x, dk.dropout(0.5, 7, step))
        step += 1
        expected = dk.apply(torch.ones_like(x), dk.dropout(0.5, 7 + number))
        assert torch.equal(y, expected * x)
        assert torch.equal(*torch.autograd.grad(y, x, torch.ones_like(x)), expected)


def test_labels_on_the_host_are_checked_at_each_step():
    x, labels = torch.randn(4, 8, requires_grad=True), torch.arange(4)
    for _ in range(3):
        dk.cross_entropy(x, labels)
    with pytest.raises(ValueError, match="a label is 8"):
        dk.cross_entropy(x, labels + 5)


def test_a_saved_input_that_changed_in_place_is_refused_at_each_step():
    for _ in range(3):
        x = normal(8).requires_grad_() * 1
        y = dk.apply(x, dk.gelu)
        x += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_switch_that_changes_reaches_the_plan(monkeypatch):
    a, b = (normal(8, 8).requires_grad_() for _ in range(2))
    for _ in range(3):
        dk.matmul(a, b)
    monkeypatch.setenv("DEVKIT_FORCE_FP32", "1")
    with mock.patch.object(RULES["matmul"], "forward") as forward:
        dk.matmul(a, b)
    forward.assert_called_once()


def test_no_tensor_outlives_its_step():
    check(lambda x, rate: dk.apply(x, snake(rate)), snake_in_torch, (4, 8), (8,))
    replay._passes.clear()
    for _ in range(3):
        x, rate = normal(4, 8).requires_grad_(), normal(8).requires_grad_()
        y = dk.apply(x, snake(rate))
        y.backward(torch.ones_like(y))
        held = [weakref.ref(t.untyped_storage()) for t in (x, rate, y, x.grad, rate.grad)]
        del x, rate, y
        assert [storage() for storage in held] == [None] * 5


@pytest.mark.parametrize(
    "step",
    [
        lambda x, outer: x * x.sum().item(),
        lambda x, outer: x + 1 if x.sum() > 0 else x - 1,
        lambda x, outer: x + outer[0],
    ],
)
def test_a_pass_that_reads_values_or_other_tensors_is_not_replayed(step):
    outer = []
    for value in 1.0, 2.0, 3.0, -4.0:
        x = torch.full((2,), value)
        outer[:] = [x * 2]
        assert torch.equal(
            replay.replayed(lambda inputs: step(*inputs, outer), [x]), step(x, outer)
        )


def test_a_replay_drops_a_temporary_after_its_last_use():
    made, alive = [], []

    def doubled(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(doubled, (x,), x)
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(y := x * 2))
        return y

    for _ in range(3):
        replay.replayed(lambda inputs: doubled(doubled(doubled(*inputs))), [torch.ones(2)])
    assert alive == [0, 1, 1] * 3
