import sys

import numpy as np
import pytest

import devkit as dk

from .on_gpu import MIB, CudaAPIError, filled, holds, with_the_plugin


@with_the_plugin(limit="512 MiB")
def share_with_cupy():
    import cupy

    cupy.cuda.set_allocator(dk.memory.cupy_allocator)
    x = cupy.ones(400 * MIB, np.uint8)
    assert dk.memory.stats().live_bytes == 400 * MIB and x.sum() == 400 * MIB
    assert cupy.empty(0).size == 0
    with pytest.raises(CudaAPIError, match="out of memory"):
        cupy.empty(400 * MIB, np.uint8)
    del x
    assert holds(filled(400 * MIB, 2), 2)


@with_the_plugin(limit="512 MiB")
def share_with_torch():
    import torch

    with dk.memory.use_for_torch():
        x = torch.ones(400 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(x)
    assert dk.memory.stats().live_bytes == 400 * MIB and x.min().item() == 1
    del x
    torch.cuda.empty_cache()
    assert holds(filled(400 * MIB, 2), 2)
    with dk.memory.use_for_torch():
        sys.left_over = torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    assert sys.left_over.sum().item() == 512


@pytest.mark.gpu
def test_cupy(cupy):
    share_with_cupy()


@pytest.mark.gpu
def test_torch(torch):
    share_with_torch()
