import gc

import numpy as np
import pytest
from numba import cuda

import devkit as dk

from .on_gpu import MIB, CudaAPIError, address, filled, with_the_plugin, write_one


@with_the_plugin(limit="256 MiB")
def test_a_growable_array():
    host = np.random.default_rng(0).normal(size=(3 * MIB, 3)).astype(np.float32)
    rows = dk.memory.GrowableArray((0, 3), np.float32)
    rows.append(host[:2].tolist())
    first = rows.array
    rows.append(cuda.to_device(host[2:MIB]))
    rows.append(np.asfortranarray(host[MIB:]))
    rows.append(host[:0])
    assert address(first) == address(rows) == rows.address and rows.shape == host.shape
    for mistake, error, message in [
        (lambda: rows.append(host[0]), ValueError, r"must have shape \(n, 3\)"),
        (lambda: rows.append(host[:1] * 1j), TypeError, "complex"),
        (lambda: rows.append(cuda.device_array((1, 3))), TypeError, "dtype"),
        (lambda: rows.resize(-1), ValueError, "negative"),
        (lambda: rows.resize(100 * MIB), CudaAPIError, "out of memory"),
        (lambda: dk.memory.GrowableArray((1, -1)), ValueError, "shape"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert (dk.apply(rows.array, dk.relu).copy_to_host() == np.maximum(host, 0)).all()
    rows.resize(1)
    assert len(rows) == 1
    rows = None
    dk.memory.trim()
    assert (first.copy_to_host() == host[:2]).all()
    del first
    gc.collect()
    dk.memory.trim()
    assert not dk.memory.stats().mapped_bytes


@pytest.mark.parametrize("size", [1, 1001, 2 * MIB])
@with_the_plugin(guard="1")
def test_an_overrun_by_one_byte_faults(size):
    array, _ = filled(size, 0), filled(size, 0)
    write_one(array, size - 1)
    assert array[size - 1] == 1
    ragged = np.linspace(-1, 1, 3 * 37, dtype=np.float16).reshape(3, 37)
    for result in (
        dk.apply(ragged, dk.relu),
        dk.apply(cuda.to_device(ragged), dk.relu).copy_to_host(),
    ):
        assert (result == np.maximum(ragged, 0)).all()
    write_one(array, size)
    with pytest.raises(CudaAPIError, match="ILLEGAL_ADDRESS"):
        cuda.synchronize()
