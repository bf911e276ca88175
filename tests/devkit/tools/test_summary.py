import numpy as np
import pytest
from numba import cuda

import devkit as dk


@cuda.jit
def scratch(x, at):
    own, shared = cuda.local.array(256, np.float32), cuda.shared.array(100, np.float32)
    for i in range(x.size):
        own[at[i]] = shared[at[i]] = x[i]
    cuda.syncthreads()
    x[0] = own[at[0] + 1] + shared[at[1]]


ARGUMENTS = np.ones(9, np.float32), np.zeros(9, np.int32)


def test_the_figures_and_that_nothing_runs():
    summary = dk.summary(scratch, *ARGUMENTS, cc=(8, 0))
    assert (summary.local_bytes, summary.shared_bytes) == (1024, 400)
    assert ".target sm_80" in summary.ptx and f"{summary.registers} registers" in str(summary)
    assert (ARGUMENTS[0] == 1).all()


@pytest.mark.parametrize("cc", [90, "9.0", (9,), (9, 0, "a -x"), (6, 1)])
def test_a_bad_capability(cc):
    with pytest.raises(ValueError, match="cc must be"):
        dk.summary(scratch, *ARGUMENTS, cc=cc)


@pytest.mark.gpu
def test_the_driver_agrees():
    summary, loaded = dk.summary(scratch, *ARGUMENTS), scratch.specialize(*ARGUMENTS)
    assert summary.registers == loaded.get_regs_per_thread()
    assert summary.local_bytes == loaded.get_local_mem_per_thread()
