"""Launches inside other libraries' streams, graphs and operators."""

import numpy as np
import pytest
from numba import cuda

import devkit as dk

pytestmark = pytest.mark.gpu


def fresh_kernel():
    @cuda.jit
    def add(x, y):
        tile = cuda.shared.array(0, np.float32)
        tile[len(tile) - 1 - cuda.threadIdx.x] = x[cuda.threadIdx.x] + y[cuda.threadIdx.x]
        x[cuda.threadIdx.x] = tile[len(tile) - 1 - cuda.threadIdx.x]

    return lambda x, y: dk.launch(add, 1, len(x), x, y, shared=60000)


def test_torch_captures_even_a_first_launch(torch):
    add, x, graph = fresh_kernel(), torch.zeros(32, device="cuda"), torch.cuda.CUDAGraph()
    y, numbas = torch.ones_like(x), cuda.to_device(np.full(32, 10, np.float32))
    with torch.cuda.graph(graph):
        add(x, y)
        add(x, y)
        add(x, numbas)
        result = dk.mx.quantize(dk.apply(x, dk.relu6)).dequantize()
        with pytest.raises(ValueError, match="cannot capture a launch on host arrays"):
            add(x, np.ones(32, np.float32))
    assert not x.any()
    graph.replay()
    graph.replay()
    assert x.tolist() == [24] * 32 and result.tolist() == [6] * 32


def test_cupy_captures(cupy):
    add, x, y = fresh_kernel(), cupy.zeros(32, "f4"), cupy.ones(32, "f4")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        add(x, y)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
        assert x.tolist() == [3] * 32


def test_autotune_does_not_search_during_a_capture(torch):
    add = fresh_kernel()
    tuned = dk.autotune({"turns": [2, 1]})(lambda x, y, turns: [add(x, y) for _ in range(turns)])
    x, y, graph = *torch.ones(2, 32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tuned(x, y)
    graph.replay()
    assert x[0] == 3


def test_a_torch_custom_op_with_a_gradient_and_compiled(torch):
    add = fresh_kernel()

    @torch.library.custom_op("devkit_tests::add_relu", mutates_args=())
    def add_relu(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        total = x.clone()
        add(total, y)
        return dk.apply(total, dk.relu)

    add_relu.register_fake(lambda x, y: torch.empty_like(x))
    add_relu.register_autograd(
        lambda ctx, grad: (grad * (ctx.saved_tensors[0] > 0),) * 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    x, y = (torch.randn(32, device="cuda", requires_grad=True) for _ in range(2))
    result = torch.compile(lambda x, y: 2 * add_relu(x, y), fullgraph=True, backend="aot_eager")(
        x, y
    )
    result.sum().backward()
    assert torch.equal(result, 2 * (x + y).relu()) and torch.equal(x.grad, 2.0 * (x + y > 0))
