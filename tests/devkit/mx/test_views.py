import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.mx.formats import scheme_of
from devkit.mx.layout import scales_shape

from .oracle import ELEMENTS, tiled

SHAPE = 3, 300, 299


def random_array(format, block=None, shape=SHAPE):
    rng, scheme = np.random.default_rng(0), scheme_of(format, block)
    data = rng.integers(0, 100, (*shape[:-1], -(-shape[-1] // scheme.element.packing)), np.uint8)
    scales = rng.integers(110, 126, scales_shape(shape, "rows", scheme))
    outer = rng.random((*shape[:-2], 1, 1), np.float32) if format == "nvfp4" else None
    held = scales.astype(scheme.held_scale.dtype)
    return dk.mx.MXArray(data, held, format, length=shape[-1], block=block, tensor_scale=outer)


def values_of(q):
    """The values by NumPy alone, as a view of each rank and stride would compile a kernel."""
    scheme, (data, scales) = q._scheme, q.with_axis(-1).to_numpy()
    if scheme.element.packing == 2:
        data = np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    elements = data.view(ELEMENTS[scheme.element.name])[..., : q.length].astype(float)
    factors = scales.astype(float).repeat(scheme.length, -1)[..., : q.length]
    if scheme.rows > 1:
        factors = factors.repeat(scheme.rows, -2)[..., : elements.shape[-2], :]
    outer = 1 if q.tensor_scale is None else q.tensor_scale
    return np.moveaxis(elements * factors * outer, -1, q.axis)


def cuts(size, extent):
    ends = st.sampled_from([None, *range(0, extent, size), extent + 5])
    free = st.integers(-extent, extent - 1) | st.slices(extent)
    return st.builds(slice, ends, ends) if size > 1 else free


@pytest.mark.parametrize(
    "format, block", [("e2m1", None), ("nvfp4", None), ("e4m3", (1, 128)), ("e5m2", (128, 128))]
)
@given(data=st.data())
def test_a_view_has_the_values_of_the_slice(format, block, data):
    q = random_array(format, block)
    index = data.draw(st.tuples(*map(cuts, (1, q._scheme.rows, q._scheme.length), SHAPE)))
    assume(format != "nvfp4" or isinstance(index[0], int) or isinstance(index[1], slice))
    expected = values_of(q)
    if data.draw(st.booleans()):
        q, index, expected = q.mT, (index[0], index[2], index[1]), expected.swapaxes(1, 2)
    view = q[index]
    assert view.shape == expected[index].shape
    assert_array_equal(values_of(view), expected[index])
    assert not view.data.size or np.may_share_memory(view.scales, q.scales)


@pytest.mark.parametrize(
    "kind",
    [
        "torch",
        pytest.param("cupy", marks=pytest.mark.gpu),
        pytest.param("numba", marks=pytest.mark.gpu),
    ],
)
def test_views_of_other_libraries_arrays(request, kind):
    q = random_array("nvfp4")
    if kind == "numba":
        move = pytest.importorskip("numba.cuda").to_device
    else:
        move = request.getfixturevalue(kind).asarray
    moved = dk.mx.MXArray(move(q.data), move(q.scales), *q._fields, move(q.tensor_scale))
    index = np.s_[2, 5:9, 32:64]
    for found, expected in zip(
        moved[1:][index[0] - 1][index[1:]].to_numpy(), q[index].to_numpy(), strict=True
    ):
        assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


def test_tiled_scales_are_cut_into_matrices_and_bands():
    rows = random_array("e4m3")
    q = dk.mx.MXArray(rows.data, tiled(rows.scales), layout="tiled")
    for index in 1, np.s_[1:], np.s_[2, 128:], np.s_[0, :256]:
        assert_array_equal(q[index].scales, tiled(rows[index].scales))
    for index in np.s_[::2], np.s_[0, 5:], np.s_[:, :128], np.s_[..., :128], np.s_[0, 0]:
        with pytest.raises(ValueError, match="with_layout"):
            q[index]


@pytest.mark.parametrize(
    "index, error, message",
    [
        (np.s_[..., 64:], ValueError, "axis 2 cuts a block.*128"),
        (np.s_[..., :200], ValueError, "128"),
        (np.s_[0, 0], ValueError, "axis 1 cuts a block"),
        (np.s_[..., ::2], ValueError, "cuts a block"),
        (3, IndexError, "outside axis 0"),
        ((0, 0, 0, 0), IndexError, "too many"),
        ([0, 1], IndexError, "integers, slices"),
    ],
)
def test_what_is_no_view_is_refused(index, error, message):
    with pytest.raises(error, match=message):
        random_array("e4m3", (128, 128))[index]


def test_size_and_description():
    q = random_array("nvfp4", shape=(4, 64))
    assert q.nbytes == 4 * (32 + 4) + 4
    assert "nvfp4 of shape (4, 64), blocks of 1 x 16 along axis -1" in repr(q)
