import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.runtime.launch.signatures import type_of


@dk.epilog
def scaled(v, at, factor, shift=0.0):
    return v * factor + shift


@dk.epilog
def times(v, at, other):
    return v * dk.load(other, at)


@dk.epilog
def keep(v, at, copy):
    dk.store(copy, at, v)
    return v


@cuda.jit
def run(x, out, epilog):
    index = cuda.blockIdx.y, cuda.grid(1) * 4
    dk.store(out, index, epilog(dk.load(x, index, 4), index, x.shape))


def launched(x, epilog):
    out = np.zeros_like(x)
    dk.launch(run, (1, len(x) + 1), 32, x, out, epilog)
    return out


def test_stages_run_left_to_right(rng):
    x, b = rng.normal(size=(3, 10)), rng.normal(size=10)
    assert_array_equal(launched(x, dk.relu | dk.bias(b) | scaled(2.0)), (np.maximum(x, 0) + b) * 2)
    assert_array_equal(
        launched(x, dk.bias(b) | (scaled(shift=1.0, factor=3) | dk.relu)),
        np.maximum((x + b) * 3 + 1, 0),
    )
    assert_array_equal(launched(x, dk.identity), x)


def test_new_operands_are_the_same_type():
    base = np.ones((8, 8), np.float32)
    views = [base, base.T, base[::2, 1:], np.broadcast_to(base[0], (3, 8))]
    chains = [times(view) | scaled(float(i)) for i, view in enumerate(views)]
    assert len(set(map(type_of, chains))) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_python_float_travels_at_the_values_precision(dtype):
    x = np.full((1, 4), 3, dtype)
    assert_array_equal(launched(x, scaled(0.1)), x * dtype(0.1))
    assert (".f64" in dk.summary(run, x, x, scaled(0.1)).ptx) == (dtype is np.float64)


def test_a_stage_sees_each_element_once_and_nothing_else():
    @dk.epilog
    def count(v, at, seen):
        for lane in range(len(v)):
            if at.inside[lane]:
                cuda.atomic.add(seen, (*at.batch, at.row, at.column + lane), 1)
        return v

    for shape in [(2, 3, 5, 7), (1, 1, 300, 1), (3, 2, 1, 1030)]:
        seen = np.zeros(shape, np.int32)
        dk.apply(np.zeros(shape, np.float16), count(seen))
        assert (seen == 1).all()


def test_a_side_output_stops_at_the_edge(rng):
    x, copy = rng.normal(size=(3, 6)), np.full((4, 8), 9.0)
    launched(x, keep(copy) | dk.relu)
    assert_array_equal(copy, np.pad(x, [(0, 1), (0, 2)], constant_values=9))


def test_stages_call_stages_and_globals():
    tail = scaled(2.0) | dk.relu

    @dk.epilog
    def outer(v, at, other):
        return tail(times(v, at, other), at)

    x = np.array([[-1.0, 2, 3, 4]])
    assert_array_equal(launched(x, outer(np.array(5.0))), [[0, 20, 30, 40]])


def test_mistakes_in_making_a_chain():
    with pytest.raises(TypeError, match="stage times: missing a required argument: 'other'"):
        dk.relu | times
    with pytest.raises(TypeError, match="must be an epilog"):
        dk.relu | abs
    with pytest.raises(TypeError, match="operand 'other' of times must be an array or a number"):
        times([1, 2])
    with pytest.raises(TypeError, match=r"must take \(v, at\)"):
        dk.epilog(lambda v: v)
    with pytest.raises(TypeError, match=r"use devkit\.apply"):
        dk.gelu(np.ones(3))
    with pytest.raises(ValueError, match="bias must be 1-D"):
        dk.bias(np.ones((2, 2)))
    with pytest.raises(TypeError, match="stage <lambda> must return a vector of 4 lanes"):
        launched(np.ones((1, 4)), dk.epilog(lambda v, at: v.x))
    with pytest.raises(
        ValueError, match="'copy' of keep is written to, but the array is read-only"
    ):
        launched(np.ones((1, 4)), keep(np.broadcast_to(1.0, (1, 4))))


@pytest.mark.gpu
def test_a_plain_numba_launch_takes_every_kind_of_operand(rng, torch, cupy):
    kernel = cuda.jit(run.py_func)
    x, g = rng.normal(size=(2, 3, 10)).astype(np.float32)
    on_device, out, copy = cuda.to_device(x), cuda.device_array_like(x), np.zeros((3, 20), ">f4")
    strided = np.asfortranarray(g.repeat(2, 1))[:, ::2]
    for operand in (
        strided,
        cuda.to_device(g),
        cupy.asarray(g),
        torch.nn.Parameter(torch.tensor(g).cuda()),
    ):
        kernel[(1, 3), 32](
            on_device, out, times(operand) | keep(copy[:, ::2]) | scaled(0.5) | dk.relu
        )
        assert_allclose(out.copy_to_host(), np.maximum(x * g * 0.5, 0))
    assert_array_equal(copy[:, ::2], x * g)
    assert len(kernel.signatures) == 1 and not copy[:, 1::2].any()

    kernel[(1, 3), 32](on_device, out, dk.relu)
    assert_array_equal(out.copy_to_host(), np.maximum(x, 0))
    fp8 = torch.full((10,), 1.5, device="cuda").to(torch.float8_e4m3fn)
    kernel[(1, 3), 32](on_device, out, dk.bias(fp8))
    assert_array_equal(out.copy_to_host(), x + 1.5)
