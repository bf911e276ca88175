"""The counter of dropout, which the kernel reads and adds to the seed."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk

X = np.ones((4, 64), np.float32)


@pytest.mark.parametrize(
    "counter", [np.array([5]), np.array(-9, np.int8), np.array([[2**64 - 3]], np.uint64)], ids=repr
)
def test_the_counter_is_read_at_each_call(counter):
    stage = dk.dropout(0.5, 3, counter)
    for _ in range(3):
        seed = (3 + counter.item()) % 2**64
        assert_array_equal(dk.apply(X, stage), dk.apply(X, dk.dropout(0.5, seed)))
        counter -= 1


def test_the_counter_in_a_kernel():
    @cuda.jit
    def kernel(x, epilog):
        index = cuda.blockIdx.x, cuda.threadIdx.x * 4
        dk.store(x, index, epilog(dk.load(x, index, 4), index))

    dk.launch(kernel, 4, 16, x := X.copy(), dk.dropout(0.25, 3, counter=np.int32([4])))
    assert_array_equal(x, dk.apply(X, dk.dropout(0.25, 7)))


@pytest.mark.parametrize(
    "counter, error, message",
    [
        (3, TypeError, "counter must be a NumPy"),
        (np.zeros(1), ValueError, "counter must hold an integer"),
        (np.zeros(2, int), ValueError, "counter must hold one element"),
    ],
)
def test_a_bad_counter(counter, error, message):
    with pytest.raises(error, match=message):
        dk.dropout(0.5, 3, counter)


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_its_own_mask(torch):
    x, counter = torch.ones(4, 64, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    stage, out, graph = dk.dropout(0.5, 3, counter), torch.empty_like(x), torch.cuda.CUDAGraph()
    dk.apply(x, stage, out)
    with torch.cuda.graph(graph):
        counter += 1
        dk.apply(x, stage, out)
    for replay in (1, 2, 3):
        graph.replay()
        assert torch.equal(out, dk.apply(x, dk.dropout(0.5, 3 + replay)))
