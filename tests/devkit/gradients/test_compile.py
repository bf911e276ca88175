import gc
import weakref

import pytest
from numba import cuda

import devkit as dk

from .checking import F, check, joins_while_tracing, normal, snake, snake_in_torch, torch

calls, operators, trees = (
    pytest.importorskip(f"devkit.gradients.{name}") for name in ("calls", "operators", "trees")
)
pytestmark = pytest.mark.slow
BACKEND = "inductor" if dk.uses_gpu() else "aot_eager"


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": BACKEND} | options)


def product(first, second):
    return first * second


def ours(x, w, b, rate):
    h = dk.matmul(dk.layer_norm(x), w.T, dk.bias(b) | snake(rate=rate), gate=product)
    return dk.softmax(dk.apply(h, dk.stages.scale(2) | dk.stages.add(h) | dk.dropout(0.0, 5)))


def theirs(x, w, b, rate):
    first, second = (F.layer_norm(x, (8,)) @ w.T).chunk(2, -1)
    return (3 * snake_in_torch(first * second + b, rate)).softmax(-1)


@joins_while_tracing
def test_dynamic_shapes_take_one_graph():
    function = compiled(ours, dynamic=True)
    check(function, theirs, (5, 8), (12, 8), (6,), (6,))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(function, theirs, (7, 8), (12, 8), (6,), (6,))


@pytest.mark.gpu
@joins_while_tracing
def test_in_cuda_graphs():
    function = compiled(ours, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(function, theirs, (5, 8), (12, 8), (6,), (6,))


def test_no_cycle_keeps_a_tensor_alive():
    """The first call compiles, and the second does not."""
    stages = dk.stages.scale(0.25) | dk.relu6
    gc.disable()
    try:
        for _ in range(2):
            leaves = trees.Leaves()
            tree = leaves.tree_of({"x": normal(3, 5, 8), "epilog": stages})
            text = calls._text("apply", tree, False, (False,))
            (result,) = operators.forward(text, leaves.tensors, leaves.integers, leaves.floats)
            references = [weakref.ref(x) for x in (result, *leaves.tensors)]
            del result, leaves
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"format": "nvfp4"}, {"layout": "tiled", "axis": 0}])
def test_quantising(options):
    x = normal(40, 64, dtype=torch.bfloat16)
    q, expected = (
        compiled(lambda x: dk.mx.quantize(x, **options), dynamic=True)(x),
        dk.mx.quantize(x, **options),
    )
    assert q._fields == expected._fields and torch.equal(q.dequantize(), expected.dequantize())


def test_quantised_weights_and_results():
    layer = dk.torch.Linear(dk.mx.quantize(normal(32, 64), "nvfp4"))

    def model(x):
        return dk.matmul(
            dk.rms_norm(layer(x), dtype=dk.mx.DType()), layer.weight, dtype=torch.float32
        )

    x = normal(3, 64, dtype=torch.bfloat16)
    assert torch.equal(compiled(model)(x), model(x))


@joins_while_tracing
def test_side_outputs_and_out_are_written():
    def model(x, copy, out):
        return dk.apply(x, dk.stages.save(copy) | tail, out=out) + 1

    x, copy, out = normal(3, 4, 8)
    tail = dk.dropout(0.0, 2**63) | dk.relu
    assert torch.equal(compiled(model)(x, copy, out), x.relu() + 1)
    assert torch.equal(copy, x) and torch.equal(out, x.relu())


def test_a_launch_breaks_the_graph():
    @cuda.jit
    def kernel(x, stages):
        dk.store(x, 0, stages(dk.load(x, 0, 4), 0))

    def model(x, b):
        dk.launch(kernel, 1, 1, y := x * 2, dk.bias(b) | dk.relu)
        return y + 1

    x, b = normal(2, 4)
    torch.testing.assert_close(compiled(model, fullgraph=False)(x, b), (2 * x + b).relu() + 1)


def test_the_operator_passes_opcheck():
    x, rate = (normal(*shape).requires_grad_() for shape in ((5, 6), (6,)))
    leaves = trees.Leaves()
    tree = leaves.tree_of({"x": x, "epilog": snake(rate), "out": None, "dtype": None})
    text = calls._text("apply", tree, True, (False, False))
    torch.library.opcheck(operators.forward, (text, leaves.tensors, leaves.integers, leaves.floats))
