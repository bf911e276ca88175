import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.runtime.calls import forget_plans
from devkit.runtime.operations import tiling

from .test_chain import keep, scaled, times


@given(array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=9), st.data())
def test_any_view_with_any_broadcast_operand(shape, data):
    rng = np.random.default_rng(0)
    order = data.draw(st.permutations(range(len(shape))))
    x = (
        rng.normal(size=shape)
        .astype(np.float32)
        .transpose(order)[..., :: data.draw(st.sampled_from([1, -2]))]
    )
    other = rng.normal(size=[data.draw(st.sampled_from([1, n])) for n in x.shape]).astype("f")
    b = rng.normal(size=x.shape[-1]).astype(np.float32)
    assert_array_equal(dk.apply(x, times(other) | dk.bias(b)), x * other + b)


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_a_bias_along_any_axis(rng, axis):
    x = rng.normal(size=(3, 4, 16))
    b = rng.normal(size=x.shape[axis])
    assert_array_equal(
        dk.apply(x, dk.bias(b, axis)), np.moveaxis(np.moveaxis(x, axis, -1) + b, -1, axis)
    )


def test_more_rows_and_matrices_than_one_grid_holds(rng, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_GRID", (2**31 - 1, 2, 2))
    forget_plans()
    x, other = rng.normal(size=(2, 5, 11, 256))
    assert_array_equal(dk.apply(x, times(other)), x * other)
    forget_plans()


def test_result_dtypes():
    x = np.array([-300, 1, 300], np.int32)
    assert dk.apply(x, dk.relu).dtype == np.int32 and dk.apply(x, dk.tanh).dtype == np.float32
    assert dk.apply(x, scaled(0.5), dtype=np.int8).tolist() == [-128, 0, 127]
    assert dk.apply(x, scaled(2), dtype=float8_e4m3fn).astype("f").tolist() == [-448, 2, 448]
    assert dk.apply(np.array(-2.0, bfloat16), scaled(2.0)) == np.array(-4, bfloat16)


def test_in_place_and_between_interleaved_views():
    x = np.arange(-8.0, 8)
    assert dk.apply(x, dk.relu, out=x) is x
    dk.apply(x[::2], scaled(-1.0), out=x[1::2])
    assert x[6:].tolist() == [0, 0, 0, 0, 2, -2, 4, -4, 6, -6]


def test_either_byte_order():
    x, b = np.arange(5, dtype=">f4"), np.ones(5, ">f2")
    assert dk.apply(x, dk.bias(b)).tolist() == [1, 2, 3, 4, 5]
    dk.apply(x, dk.bias(b), out=x)
    assert x.tolist() == [1, 2, 3, 4, 5]


BAD_CALLS = {
    "bias has 3 elements": lambda x, out: dk.apply(x, dk.bias(np.ones(3)), out=out),
    "bias has 1 elements": lambda x, out: dk.apply(x, dk.bias(np.ones(1)), out=out),
    "bias has axis=2": lambda x, out: dk.apply(x, dk.bias(np.ones(4), axis=2), out=out),
    "out has shape": lambda x, out: dk.apply(x, dk.relu, out=out[:3]),
    "out is read-only": lambda x, out: dk.apply(x, dk.relu, out=np.broadcast_to(out, (4, 4))),
    "out has elements that share": lambda x, out: dk.apply(
        x, dk.relu, out=np.lib.stride_tricks.as_strided(out, strides=(0, 8))
    ),
    "out overlaps x": lambda x, out: dk.apply(out.T, dk.relu, out=out),
    "out overlaps operand 'b' of bias": lambda x, out: dk.apply(x, dk.bias(out[0]), out=out),
    "dtype is float16, and out has": lambda x, out: dk.apply(x, dk.relu, out=out, dtype="f2"),
    "dtype of x is timedelta64": lambda x, out: dk.apply(x.astype("m8[s]"), dk.relu, out=out),
    "'other' of times has shape": lambda x, out: dk.apply(x, times(x[:2]), out=out),
    "'other' of times is 3-D": lambda x, out: dk.apply(x, times(x[None]), out=out),
    "'copy' of keep has shape": lambda x, out: dk.apply(x, keep(np.ones(4)), out=out),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_writes_nothing(message):
    x, out = np.ones((4, 4)), np.zeros((4, 4))
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message](x, out)
    assert not out.any()


@pytest.mark.parametrize("x", [[1.0], (), (1, 2), 3, None])
def test_what_is_not_an_array_or_an_epilog(x):
    with pytest.raises(TypeError, match="x must be a NumPy, Numba, CuPy or torch array, not"):
        dk.apply(x, dk.relu)
    with pytest.raises(TypeError, match="epilog must be an epilog"):
        dk.apply(np.ones(2), x)


def test_torch_on_the_host_and_gradients(torch):
    x = torch.nn.Parameter(torch.tensor([-1.0, 2.0], dtype=torch.bfloat16))
    assert dk.apply(x, dk.relu).requires_grad
    with torch.no_grad():
        assert torch.equal(dk.apply(x, dk.relu, dtype=torch.float32), torch.tensor([0.0, 2.0]))


@pytest.mark.gpu
def test_the_result_is_of_the_callers_kind(rng, torch, cupy):
    x, b = rng.normal(size=(5, 33)).astype("f"), rng.normal(size=33).astype("f")
    for place in (cuda.to_device, cupy.asarray, lambda a: torch.tensor(a).cuda()):
        for rows in (5, 0):
            given = place(x[:rows])
            result = dk.apply(given, dk.bias(place(b)))
            assert type(result) is type(given)
            assert_array_equal(cupy.asarray(result).get(), x[:rows] + b)
        with pytest.raises(
            ValueError, match="x is on GPU 0 and operand 'b' of bias is on the host"
        ):
            dk.apply(place(x), dk.bias(b))


@pytest.mark.gpu
def test_work_is_ordered_on_torchs_current_stream(torch):
    x = torch.zeros(1024, device="cuda")
    dk.apply(x, dk.relu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 1
        assert dk.apply(x, dk.relu).sum() == 1024


@pytest.mark.gpu
def test_a_repeated_call_follows_its_arguments(rng):
    x = rng.normal(size=200).astype(np.float32)
    on_device, results = cuda.to_device(x), []
    starts = (0, 64, 1, 65, 0)  # aligned and not
    for start in starts:
        piece, epilog = on_device[start : start + 64], dk.bias(on_device[start + 1 : start + 65])
        epilog |= scaled(float(start))
        results.append((dk.apply(piece, epilog), dk.mx.quantize(piece, epilog=epilog)))
    for start, (applied, quantized) in zip(starts, results, strict=True):
        expected = (x[start : start + 64] + x[start + 1 : start + 65]) * start
        assert_array_equal(applied.copy_to_host(), expected)
        assert_array_equal(
            quantized.dequantize().copy_to_host(), dk.mx.quantize(expected).dequantize()
        )


@pytest.mark.gpu
def test_a_repeated_call_still_records_gradients_and_refuses_hazards(torch):
    x, other = torch.ones(2, 64, device="cuda")
    b = torch.ones(64, device="cuda", requires_grad=True)
    with torch.no_grad():
        for _ in range(2):
            dk.apply(x, dk.bias(b))
            dk.apply(x[:32], keep(other[4:36]))
    assert dk.apply(x, dk.bias(b)).requires_grad
    with pytest.raises(ValueError, match="overlaps x"):
        dk.apply(x[:32], keep(x[4:36]))
