import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from tests.lanewise import assert_same, rounded, varied, wide

from . import oracle
from .oracle import assert_is_mx_of


@pytest.mark.parametrize("format", oracle.ELEMENTS)
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_blocks_of_every_magnitude(rng, format, rounding):
    amax = np.ldexp(
        np.float32([[1], [1.5], [1.75], [1.875], [1.171875]]), np.arange(-149, 128)
    ).ravel()
    amax = np.concatenate(
        [amax, np.nextafter(amax, np.inf), np.nextafter(amax, 0), [0, np.inf, np.nan]]
    )
    x = rng.uniform(-1, 1, (len(amax), 64)).astype(np.float32)
    x[np.arange(len(amax)), rng.integers(0, 32, len(amax))] = 1
    x[:, :32] *= amax.astype(np.float32)[:, None]
    assert_is_mx_of(dk.mx.quantize(x, format, rounding), x, rounding)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64, oracle.ELEMENTS["e5m2"]])
def test_each_input_dtype(rng, dtype):
    x = np.concatenate(
        [varied(dtype, rng).reshape(-1, 128), rng.normal(size=(9, 128)).astype(dtype)]
    )
    assert_is_mx_of(dk.mx.quantize(x), x)


@pytest.mark.parametrize("layout", ["rows", "tiled"])
@given(
    batch=st.sampled_from([(), (1,), (3,), (129,), (2, 5), (3, 2, 3)]),
    columns=st.sampled_from([1, 15, 17, 32, 33, 48, 128, 129, 200]),
    start=st.integers(0, 1),
)
def test_any_shape(layout, batch, columns, start):
    x = np.random.default_rng(columns).normal(size=(*batch, columns + start)).astype(np.float16)
    assert_is_mx_of(dk.mx.quantize(x[..., start:], layout=layout), x[..., start:])


@pytest.mark.parametrize("format", ["e2m1", "e2m3", "e3m2"])
def test_every_tie_and_its_neighbours(format):
    values = np.unique(
        wide(np.arange(64 if "e2m1" not in format else 16, dtype="B").view(oracle.ELEMENTS[format]))
    )
    ties = np.float32((values[1:] + values[:-1]) / 2)
    cases = np.concatenate([values, ties, np.nextafter(ties, 99), np.nextafter(ties, -99), [-0.0]])
    x = np.zeros((len(cases), 32), np.float32)
    x[:, 0], x[:, 7] = values[-1], cases
    assert_is_mx_of(dk.mx.quantize(x, format), x)


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(
    "amax, byte",
    [
        (0, 0),
        (1e-36, 0),
        (9e-40, 0),
        (150, 126),
        (4.8046875, 127 - 6),
        (448 * 8, 130),
        (np.nextafter(np.float32(448 * 8), np.float32(9999)), 131),
        (np.nan, 255),
        (-np.inf, 255),
    ],
)
def test_values_that_have_broken_others(amax, byte, axis):
    row = np.ones((1, 96), np.float32)
    row[0, 32:64], row[0, 40] = 0, amax
    q = dk.mx.quantize(row if axis else row.T.repeat(2, 1), axis=axis).with_axis(-1)
    values = q.dequantize()[0].reshape(3, 32)
    assert q.scales[0].tolist() == [119, byte, 119] and (values[::2] == 1).all()
    assert (np.isnan(values[1]) == (byte == 255)).all()
    assert byte == 255 or abs(values[1, 8] - amax) <= amax / 16


def test_scale_bytes_0_254_and_255_dequantize():
    data = np.full((1, 96), 1.5, oracle.ELEMENTS["e4m3"])
    data[0, 33] = 4
    q = dk.mx.MXArray(data, np.uint8([[0, 254, 255]]))
    values = q.dequantize()[0]
    assert_array_equal(values[[0, 32, 33, 64]], [1.5 * 2.0**-127, 1.5 * 2.0**127, np.inf, np.nan])
    assert q.dequantize(np.float64)[0, 33] == 2.0**129


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float64])
def test_dequantize_rounds_once_to_its_dtype(rng, dtype):
    q = dk.mx.quantize(rng.normal(size=(3, 200)) * 10.0 ** rng.integers(-9, 6, (3, 1)))
    exact = wide(q.dequantize())
    if dtype is np.float16:  # The first power of two that the type lacks stays finite.
        exact = np.where(abs(exact) == 65536, np.sign(exact) * 65504, exact)
    assert_same(q.dequantize(dtype), rounded(exact, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("format, layout", [("e4m3", "tiled"), ("e2m1", "rows")])
@given(
    shape=st.sampled_from(
        [(33, 5), (1, 70), (70, 1), (131, 40), (160, 64), (3, 45, 9), (2, 3, 4, 5)]
    ),
    axis=st.integers(0, 3),
    view=st.sampled_from(["whole", "transposed", "padded stride", "reversed"]),
)
def test_any_axis_of_any_view(format, layout, shape, axis, view):
    rng = np.random.default_rng(axis)
    x = (rng.normal(size=shape) * 4.0 ** rng.integers(-3, 4, shape)).astype(bfloat16)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 8)], constant_values=np.nan)[..., :-8]
    x = {"whole": x, "transposed": x.T, "padded stride": padded, "reversed": x[::-1]}[view]
    q = dk.mx.quantize(x, format, layout=layout, axis=axis % x.ndim)
    assert_is_mx_of(q, x)
    assert_is_mx_of(q.with_layout("rows" if layout == "tiled" else "tiled"), x)
    assert_is_mx_of(q.with_axis(0), np.moveaxis(x, q.axis, 0))


@dk.epilog
def by_place(v, at, seen):
    dk.atomic_add(seen, at.index, dk.where(at.inside, 1.0, 0.0))
    return v * (at.row + 1) + at.columns.astype(np.float32) + at.index[0]


@pytest.mark.parametrize("shape, axis", [((131, 40), 0), ((35, 3, 37), 0), ((2, 35, 32), 1)])
def test_an_epilog_sees_each_element_once_in_xs_own_place(rng, shape, axis):
    x, seen = rng.normal(size=shape).astype(np.float16), np.zeros(shape, np.float32)
    q = dk.mx.quantize(x, layout="tiled", axis=axis, epilog=by_place(seen))
    assert (seen == 1).all()
    assert_is_mx_of(q, dk.apply(x, by_place(seen), dtype=np.float32))


@pytest.mark.parametrize("layout", ["rows", "tiled"])
@pytest.mark.parametrize(
    "shape, dtype", [((131, 96), bfloat16), ((2, 19, 45), bfloat16), ((300, 160), np.float32)]
)
def test_both_axes_at_once(rng, layout, shape, dtype):
    x = (rng.normal(size=shape) * 4.0 ** rng.integers(-3, 4, shape)).astype(dtype)
    across, down = dk.mx.quantize_both_axes(x, layout=layout)
    assert (across.axis, down.axis) == (-1, -2)
    for q in (across, down):
        assert_is_mx_of(q, x)


def test_an_epilog_may_make_floats_of_anything(rng):
    x = (rng.normal(size=(40, 9)) + 1j).astype(np.complex64)
    magnitude = dk.epilog(lambda v, at: abs(v))
    assert_is_mx_of(dk.mx.quantize(x, axis=0, epilog=magnitude), dk.apply(x, magnitude, dtype="f"))


def test_both_axes_behind_an_epilog(rng):
    x, b = rng.normal(size=(40, 70)).astype(bfloat16), rng.normal(size=70).astype(bfloat16)
    for q in dk.mx.quantize_both_axes(x, "e2m1", "floor", "tiled", dk.bias(b) | dk.sigmoid):
        assert_is_mx_of(q, dk.apply(x, dk.bias(b) | dk.sigmoid, dtype=np.float32), "floor")


@pytest.mark.parametrize("format", ["e4m3", "e2m1", "e3m2"])
def test_stochastic_rounding_is_unbiased_and_depends_on_the_seed_alone(rng, format):
    x = np.tile(rng.uniform(-1, 1, 32).astype(np.float32), (2048, 1))
    q = dk.mx.quantize(x, format, "stochastic", seed=2**63 + 5)
    values, nearest = q.dequantize(), dk.mx.quantize(x, format)
    low, high = values.min(0), values.max(0)
    assert (q.scales == nearest.scales).all() and ((values == low) | (values == high)).all()
    assert ((nearest.dequantize() == low) | (nearest.dequantize() == high))[:, low < high].all()
    assert (abs(values.mean(0) - x[0]) <= np.maximum(high - low, 0.002) * 0.05).all()
    down = dk.mx.quantize(x[:50].T.copy(), format, "stochastic", axis=0, seed=2**63 + 5)
    assert_array_equal(down.dequantize().T, values[:50])
    assert (dk.mx.quantize(x[:50], format, "stochastic", seed=6).dequantize() != values[:50]).any()


@pytest.mark.parametrize("axis", [-1, -2])
def test_padding_is_written_into_a_dirty_buffer(rng, axis):
    x = np.moveaxis(rng.normal(size=(2, 3, 2880)).astype(np.float32), -1, axis).copy()
    out = dk.mx.zeros_like(x, "e5m2", "tiled", axis)
    assert not out.dequantize().any()
    out.scales[:] = 0x55
    assert dk.mx.quantize(x, epilog=dk.sigmoid, out=out) is out
    assert np.count_nonzero(out.scales) == 2 * 3 * 90 and out.scales.size == 2 * 128 * 92
    assert_is_mx_of(out, dk.apply(x, dk.sigmoid))


@pytest.mark.parametrize("shape, scales", [((0, 64), (0, 2)), ((3, 0), (3, 0)), ((0,), (0,))])
def test_empty_arrays(shape, scales):
    for layout, expected in (("rows", scales), ("tiled", (0,))):
        q = dk.mx.quantize(np.zeros(shape, np.float32), layout=layout)
        assert (q.shape, q.scales.shape, q.dequantize().shape) == (shape, expected, shape)
        down = dk.mx.quantize(np.zeros(shape, np.float32), "e2m1", layout=layout, axis=0)
        assert down.with_layout("rows").dequantize().shape == shape


def test_an_epilog_is_fused_without_rounding(rng):
    x, b = rng.normal(size=(5, 70)).astype(bfloat16), rng.normal(size=70).astype(bfloat16)
    epilog = dk.bias(b) | dk.gelu
    assert_is_mx_of(dk.mx.quantize(x, epilog=epilog), dk.apply(x, epilog, dtype=np.float32))


def test_offsets_on_the_host(rng):
    scales = rng.integers(0, 255, (130, 5), np.uint8)
    rows, blocks = np.indices(scales.shape)
    assert_array_equal(oracle.tiled(scales)[dk.mx.tiled_offset(rows, blocks * 32, 150)], scales)


def test_bad_input():
    x = np.ones((2, 32), np.float32)
    with pytest.raises(ValueError, match="axis is 2, and x has 2 axes"):
        dk.mx.quantize(x, axis=2)
    for options in (
        {"rounding": "stochastic"},
        {"seed": 1},
        {"rounding": "stochastic", "seed": -1},
    ):
        with pytest.raises(ValueError, match="seed"):
            dk.mx.quantize(x, **options)
    with pytest.raises(ValueError, match="at least two axes"):
        dk.mx.quantize_both_axes(x[0])
    with pytest.raises(ValueError, match="out has format 'e4m3', and the result 'e2m1'"):
        dk.mx.quantize(x, "e2m1", out=dk.mx.zeros_like(x))
    with pytest.raises(ValueError, match=r"out has shape \(1, 32\)"):
        dk.mx.quantize(x, out=dk.mx.zeros_like(x[:1]))
    with pytest.raises(ValueError, match=r"out\.data overlaps x"):
        dk.mx.quantize(x, out=dk.mx.MXArray(x.view("B")[:, :32], np.zeros((2, 1), "B")))
    with pytest.raises(TypeError, match="dtype must be a float type"):
        dk.mx.quantize(x).dequantize(np.int32)
    with pytest.raises(TypeError, match="scales has dtype int8, and must be uint8"):
        dk.mx.MXArray(np.zeros((2, 32), "B"), np.zeros((2, 1), "b"))
    with pytest.raises(TypeError, match="e2m1 needs uint8, with two codes a byte"):
        dk.mx.MXArray(x.astype(oracle.ELEMENTS["e2m1"]), np.zeros((2, 1), "B"), "e2m1")
    with pytest.raises(ValueError, match="length is 30, and data holds 32"):
        dk.mx.MXArray(np.zeros((2, 16), "B"), np.zeros((2, 1), "B"), "e2m1", length=30)
    with pytest.raises(TypeError, match="must hold floats, and its values are int32"):
        dk.mx.quantize(x.astype(np.int32))
    with pytest.raises(ValueError, match="at least one axis"):
        dk.mx.quantize(np.array(1.0))
    with pytest.raises(ValueError, match="bias has 5"):
        dk.mx.quantize(x, epilog=dk.bias(np.ones(5)))
    with pytest.raises(ValueError, match=r"layout 'tiled' needs \(512,\)"):
        dk.mx.MXArray(np.zeros((2, 32), "B"), np.zeros(2, "B"), layout="tiled")


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [-1, 0])
def test_each_kind_of_device_array(rng, torch, cupy, axis):
    kinds = [
        (cuda.to_device, np.uint8),
        (cupy.asarray, np.uint8),
        (lambda a: torch.tensor(a).cuda(), torch.float8_e5m2),
    ]
    for (place, dtype), _ in itertools.product(kinds, range(3)):  # The later ones are replayed.
        x = rng.normal(size=(130, 256)).astype(np.float16)
        q = dk.mx.quantize(place(x), "e5m2", layout="tiled", axis=axis)
        assert q.data.dtype == dtype and type(q.scales) is type(place(x))
        on_host = dk.mx.MXArray(*q.with_layout("rows").to_numpy(), "e5m2", axis=axis)
        assert_is_mx_of(on_host, x)
        for values in (q.dequantize(), dk.mx.apply_mxfp8_scale(q.data, q.scales)):
            assert_array_equal(cupy.asarray(values).get(), on_host.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**32 + 4096,), (2**17 + 1, 2**15)])
def test_more_than_two_to_the_32_elements(torch, shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    x.view(-1)[-32:] = 448
    dk.apply(x, dk.relu6, out=x)
    q = dk.mx.quantize(x)
    assert q.scales.view(-1)[-2:].tolist() == [0, 121] and q.scales.count_nonzero() == 1
    assert q.data.view(-1)[-33:].float().tolist() == [0] + [384] * 32
    assert q.dequantize(torch.bfloat16).view(-1)[-33:].tolist() == [0] + [6] * 32
    if len(shape) == 1:
        assert q.with_layout("tiled").scales.nonzero().item() == dk.mx.tiled_offset(
            0, shape[0] - 1, shape[0]
        )
    else:
        del q
        across, down = dk.mx.quantize_both_axes(x, layout="tiled")
        assert across.scales.count_nonzero() == 1 and down.scales.count_nonzero() == 32
        assert down.dequantize(torch.bfloat16)[-2:, -1].tolist() == [0, 6]
        del across, down
        assert dk.softmax(x, out=x)[-1, -33:].float().sum() > 0.28 > x[-2, -33:].float().sum()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_fp4_of_every_16_bit_value_is_that_of_its_float32(rng, dtype, rounding):
    """Each value meets maxima near its own size, and any at all."""
    bits = np.arange(2**16, dtype=np.uint16)
    step = 2 ** (10 if dtype is np.float16 else 7)
    nearby = [np.argsort(bits % 2**15 + rng.integers(0, n * step, 2**16)) for n in (1, 3, 6)]
    x = np.stack([bits, *(bits[order] for order in nearby), rng.permutation(bits)]).view(dtype)
    q, wanted = (dk.mx.quantize(y, "e2m1", rounding) for y in (x, x.astype(np.float32)))
    assert_array_equal(q.scales, wanted.scales)
    assert_array_equal(q.data, wanted.data)
