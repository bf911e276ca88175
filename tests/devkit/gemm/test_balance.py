"""Products whose last tiles are shared among blocks, with no second kernel."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.gemm import estimates
from devkit.gemm.job import Job

from .test_decoding import spread_weights
from .test_kernels import exact, marked, marks, small


@pytest.fixture
def share(monkeypatch, force):
    def share(kernel, sm_count, parts):
        force(kernel)
        monkeypatch.setattr(Job, "multiprocessors", sm_count)  # The emulator would have fewer.
        monkeypatch.setattr(estimates, "best_split", lambda *_: estimates.Estimate(0, parts, True))

    return share


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel, m, n, k, sm_count, parts, dtype",
    [
        ("small hopper", 20, 250, 700, 6, 3, np.float32),
        ("small hopper", 70, 256, 450, 3, 3, np.float16),  # A round of whole tiles comes first.
        ("small hopper", 20, 500, 400, 7, 3, np.float16),  # The parts take two rounds.
        ("odd swapped hopper", 150, 850, 256, 4, 2, np.float32),  # They follow whole tiles too.
        ("odd hopper", 100, 192, 320, 4, 2, np.float16),
        ("narrow hopper", 130, 60, 400, 6, 2, np.float32),
        ("low swapped hopper", 20, 100, 1024, 5, 5, np.float32),
        ("narrow swapped hopper", 20, 100, 256, 4, 2, np.float32),
    ],
    ids=str,
)
def test_shared_tiles_add_up(rng, share, kernel, m, n, k, sm_count, parts, dtype):
    share(kernel, sm_count, parts)
    a, other = small(rng, (m, k)), small(rng, (m, n))
    b = (
        spread_weights(rng, (k, n), "e4m3")
        if "swapped" in kernel
        else small(rng, (k, n), order="F")
    )
    expected = (exact(a) @ exact(b) + other + marks(other.shape)).astype(dtype)
    for _ in range(2):  # The second call finds the first one's workspace.
        assert_array_equal(dk.matmul(a, b, marked(other), dtype=dtype), expected)


def test_a_gate_is_shared_too(rng, share):
    share("small hopper", 2, 2)
    a, b = small(rng, (9, 256)), small(rng, (256, 128))
    first, second = np.split(exact(a) @ exact(b), 2, 1)
    result = dk.matmul(a, b, gate=dk.relu6, dtype=np.float32)
    assert_array_equal(result, first.clip(0, 6) * second)
