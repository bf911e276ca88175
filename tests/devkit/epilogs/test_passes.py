"""Every way of covering an array gives NumPy's result, and is taken where it should be."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.epilogs.apply import plan_apply
from devkit.runtime.calls import plan_of
from tests.devkit.runtime.test_plans import H100, on_card

GUARD = 99


@dk.epilog
def doubled_plus(v, at, other):
    return 2 * v + dk.load(other, at)


@dk.epilog
def plus_place(v, at):
    return v + (at.columns % 5 + at.row % 3).astype(np.uint8)


@dk.epilog
def swapped_pairs(v, at):
    for lane in dk.unroll(0, len(v), 2):
        v = v.replace(lane, v[lane + 1]).replace(lane + 1, v[lane])
    return v


def places(shape):
    return np.arange(shape[-1]) % 5 + np.arange(shape[-2])[:, None] % 3


def small(rng, shape, dtype=np.float16):
    return rng.integers(1, 8, shape).astype(dtype)


def inside_guards(shape, dtype, offset, gap=0):
    """Return a buffer of guards, and a view into it whose rows have `gap` guards between them."""
    *leading, width = shape
    size = np.prod(leading, dtype=int) * (width + gap)
    buffer = np.full(size + 96, GUARD, dtype)
    first = -buffer.ctypes.data % 16 // buffer.itemsize + 32 + offset
    return buffer, buffer[first : first + size].reshape(*leading, -1)[..., :width]


def kernel_of(x, epilog, out=None):
    """Return the kernel's name, and how it sees x."""
    (launch,) = plan_of(plan_apply, (x, epilog, out), (None,), H100).launches
    return launch.name, type(launch.signature[0]).__name__, launch.signature[0].ndim


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.float32, np.float64, np.complex64])
def test_rows_of_any_width_and_alignment_are_realigned_within_their_bounds(rng, dtype):
    for width, source, target, gap in [
        (1100, 1, 0, 1),
        (131, 0, 3, 0),
        (64, 5, 7, 3),
        (33, 2, 1, 0),
        (47, 15, 9, 2),
    ]:
        shape = 19, width
        x, other = (inside_guards(shape, dtype, source + n, n)[1] for n in (0, 1))
        (buffer, out), (side, saved) = (inside_guards(shape, dtype, target, gap) for _ in "ab")
        x[:], other[:] = small(rng, shape, dtype), small(rng, shape, dtype)
        dk.apply(x, doubled_plus(other) | plus_place | dk.stages.save(saved), out=out)
        for result, whole in (out, buffer), (saved, side):
            assert_array_equal(result, 2 * x + other + places(shape))
            assert (whole == GUARD).sum() == whole.size - result.size


def test_realigned_rows_may_be_written_in_place(rng):
    x = small(rng, (9, 1001))
    expected = x + places(x.shape)
    assert_array_equal(dk.apply(x, plus_place, out=x), expected)


@pytest.mark.parametrize(
    "shape, operand",
    [
        ((37, 3), (3,)),
        ((7, 1001), (1001,)),
        ((5, 6, 7, 7), (6, 1, 1)),  # A run holds two channels.
        ((5, 6, 3), (6, 1)),  # It holds several.
        ((3, 2, 4, 32), (32,)),
        ((3, 5, 7), (5, 7)),
        ((9, 11), (9, 11)),
        ((9, 11), ()),
    ],
    ids=str,
)
def test_contiguous_arrays_are_flat_under_any_operand_that_varies_along_one_stretch(
    rng, shape, operand
):
    x, other = small(rng, shape), small(rng, operand)
    assert kernel_of(x, doubled_plus(other))[2] == 1
    buffer, out = inside_guards(shape, np.float16, 0)
    assert_array_equal(dk.apply(x, doubled_plus(other), out=out), 2 * x + other)
    assert (buffer == GUARD).sum() == buffer.size - x.size


@pytest.mark.parametrize("axis", [1, 0, -1, -2])
def test_biases_and_side_outputs_are_flat_in_any_order_of_the_axes(rng, axis):
    for order in (0, 1, 2, 3), (0, 3, 1, 2):
        x, out, saved = (small(rng, (3, 5, 7, 9)).transpose(order) for _ in range(3))
        b = small(rng, x.shape[axis])
        epilog = dk.bias(b, axis) | dk.stages.save(saved) | dk.stages.scale(b, axis)
        assert kernel_of(x, epilog, out)[2] == 1
        along = np.moveaxis(b[:, None, None, None], 0, axis)
        assert_array_equal(dk.apply(x, epilog, out=out), (x + along) * along)
        assert_array_equal(saved, x + along)


def test_stages_that_would_notice_are_not_flat(rng):
    @dk.epilog
    def plus_rank(v, at, other):
        return v + dk.load(other, at) * other.ndim

    x = small(rng, (6, 7))
    swapped = np.pad(x, ((0, 0), (0, 1))).reshape(6, 4, 2)[..., ::-1].reshape(6, 8)[:, :7]
    for epilog, expected in [
        (plus_place, x + places(x.shape)),
        (swapped_pairs, swapped),
        (plus_rank(x), 3 * x),
    ]:
        assert kernel_of(x, epilog)[2] == 2
        assert_array_equal(dk.apply(x, epilog), expected)
    mask = small(rng, (2, 1, 7))
    assert_array_equal(
        dk.apply(x.reshape(2, 3, 7), doubled_plus(mask)), 2 * x.reshape(2, 3, 7) + mask
    )


def test_a_stage_that_was_written_for_one_lane_count_still_gets_it(rng):
    @dk.epilog
    def alternating(v, at):
        return v * dk.float32x4(1, -1, 1, -1)

    for x in small(rng, (3, 64), np.float32), small(rng, (3, 2), np.float32):
        assert_array_equal(dk.apply(x, alternating), x * np.tile([1, -1], x.shape[1] // 2))


@pytest.mark.parametrize(
    "dtype, result",
    [
        (bfloat16, bfloat16),
        (np.uint8, np.float32),
        (np.float64, np.float16),
        (float8_e4m3fn, np.float32),
        (np.complex128, np.complex128),
        (np.bool_, np.uint8),
    ],
)
def test_a_transposed_view_passes_through_shared_memory(rng, dtype, result):
    for shape in (160, 144), (131, 70):
        x, b = small(rng, shape, dtype).T, small(rng, shape[0], np.uint8)
        assert kernel_of(x, dk.bias(b) | plus_place)[0] == "apply_transposing"
        y = dk.apply(x, dk.bias(b) | plus_place, dtype=result)
        assert y.flags.c_contiguous
        assert_array_equal(y, (x.astype(result) + b + places(x.shape)).astype(result))


@pytest.mark.parametrize("turns_x, turns_out", [(False, True), (True, True), (True, False)])
def test_either_array_may_be_contiguous_along_any_axis(rng, turns_x, turns_out):
    shape = 2, 21, 3, 70
    buffer, rows = inside_guards((2, 3, 70, 21), np.float32, 1, 2)
    out = rows.transpose(0, 3, 1, 2) if turns_out else np.empty(shape, np.float32)
    x = small(rng, (2, 3, 70, 21)).transpose(0, 3, 1, 2) if turns_x else small(rng, shape)
    assert kernel_of(x, plus_place, out)[0] == "apply_transposing"
    assert_array_equal(dk.apply(x, plus_place, out=out), x + places(shape))
    assert (buffer == GUARD).sum() == buffer.size - out.size * turns_out


def test_new_shapes_of_one_kind_share_a_kernel():
    for shapes in [(99, 1001), (7, 50257)], [(64, 4096), (3, 160)]:
        plans = [
            plan_of(plan_apply, (on_card(*s), dk.bias(on_card(s[1])), None), (None,), H100)
            for s in shapes
        ]
        assert len({(p.launches[0].kernel, p.launches[0].signature) for p in plans}) == 1
        assert not any(plan.workspace_bytes for plan in plans)
