"""Boundary modes and moved positions, against np.pad."""

import re

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk

MODES = "reflect", "constant", "edge", "wrap", "symmetric"
FILL, FAR = 7, 40
TYPES = [(np.float32, 4), (np.uint8, 16), (np.float16, 8), (np.float64, 2), (np.complex64, 2)]
TYPES += [(np.uint8, 3), (np.int16, 6), (np.float32, 12), (np.complex128, 2), (np.bool_, 4)]


def padded(x, mode, width=FAR):
    return np.pad(x, width, mode, **({"constant_values": FILL} if mode == "constant" else {}))


def numbers(rng, shape, dtype):
    x = rng.integers(0, 2 if dtype is np.bool_ else 100, shape)
    return (x * (1 + 2j) if np.issubdtype(dtype, np.complexfloating) else x).astype(dtype)


@pytest.mark.parametrize("case", range(len(TYPES)))
def test_every_run_reads_what_np_pad_puts_there(rng, case):
    mode, (dtype, lanes) = MODES[case % len(MODES)], TYPES[case]
    fill = True if dtype is np.bool_ else FILL

    @cuda.jit
    def runs(x, out):
        row, column = cuda.blockIdx.x, cuda.threadIdx.x
        v = dk.load(x, (row * 3 - FAR + 1, column - FAR), lanes, fill, mode)
        dk.store(out, (row, column, 0), v)

    whole = numbers(rng, (5, 67), dtype)
    for x in (whole, whole[:2, 1:65], whole[:1, :1], whole[::-2, ::3], whole[:, :2].T):
        p = padded(x, mode)[1::3]
        expected = np.lib.stride_tricks.sliding_window_view(p, lanes, 1)
        dk.launch(runs, *expected.shape[:2], x, out := np.empty(expected.shape, dtype))
        assert_array_equal(out, expected)
    dk.launch(runs, *out.shape[:2], np.empty((3, 0), dtype), out)
    assert (out == fill).all()


@pytest.mark.slow
def test_indices_at_the_ends_of_int64():
    @cuda.jit
    def far(x, i, out):
        dk.store(out, (0, 0), dk.load(x, i, 4, mode="wrap"))
        dk.store(out, (1, 0), dk.load(x, i, 4, mode="edge"))

    for i in (2**63 - 1, -(2**63)):
        dk.launch(far, 1, 1, np.arange(30.0), i, out := np.empty((2, 4)))
        assert_array_equal(out, [[(i + lane) % 30 for lane in range(4)], [29 * (i > 0)] * 4])


@pytest.mark.slow
def test_views_and_other_operations(rng):
    rolled = dk.epilog(lambda v, at, u: dk.load(u, at.offset(1, 1), mode="wrap"))
    u = rng.random((40, 64), np.float32)
    for view in (u.T, u[::-1, ::2], u[:, 4:], u[:, 1:], u.reshape(2, 2, 10, 64), u[:0], u[:1]):
        expected = np.roll(view, (-1, -1), (-2, -1))
        assert_array_equal(dk.apply(view, rolled(view), out=view), expected)
    expected = np.roll(u, (-1, -1), (0, 1))
    assert_array_equal(dk.apply(np.zeros(u.shape, np.uint8), rolled(u)), expected)
    fused, apart = dk.mx.quantize(u, axis=0, epilog=rolled(u)), dk.mx.quantize(expected, axis=0)
    assert_array_equal(fused.dequantize(), apart.dequantize())


def moved_by(mode):
    @dk.epilog
    def moved(v, at, u, planes, rows, columns):
        return dk.load(u, at.offset(rows, columns, planes=planes), fill=FILL, mode=mode)

    return moved


@pytest.mark.parametrize(
    "mode, dtype", list(zip(MODES, ["f2", "f4", "u1", "c8", ml_dtypes.bfloat16], strict=True))
)
def test_any_step_on_any_axis(rng, mode, dtype):
    moved = moved_by(mode)
    for shape in ((5, 6, 64), (1, 1, 1), (2, 9, 35)):
        u = numbers(rng, shape, dtype)
        p = padded(u, mode)
        for steps in [(0, 0, 0), (0, 0, -1), (0, 1, 16), *rng.integers(-9, 10, (12, 3)).tolist()]:
            part = tuple(
                slice(FAR + step, FAR + step + n) for step, n in zip(steps, shape, strict=True)
            )
            assert_array_equal(dk.apply(u, moved(u, *steps)), p[part])


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_an_operand_is_broadcast_and_then_moved(mode):
    moved, x = moved_by(mode), np.zeros((3, 8), np.float32)
    for shape in ((8,), (1, 8), (3, 1), ()):
        u = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
        for rows, columns in ((0, 0), (0, 1), (-1, 0), (1, -2)):
            expected = np.roll(padded(np.atleast_2d(u), mode, 2), (-rows, -columns), (0, 1))
            got = dk.apply(x, moved(u, 0, rows, columns))
            assert_array_equal(got, np.broadcast_to(expected[2:-2, 2:-2], x.shape))
    with pytest.raises(ValueError, match=r"operand 'u' of moved has shape \(3, 9\)"):
        dk.apply(x, moved(np.zeros((3, 9), np.float32), 0, 0, 1))


RADIUS = 2


@dk.epilog
def box(v, at, u):
    total = 0
    for row in dk.unroll(-RADIUS, RADIUS + 1):
        for column in dk.unroll(-RADIUS, RADIUS + 1):
            total += dk.load(u, at.offset(row, 0).offset(rows=0, columns=column), mode="edge")
    return total


def box_sums(u):
    p = np.pad(u, RADIUS, "edge")
    return np.lib.stride_tricks.sliding_window_view(p, (5, 5)).sum((2, 3))


def test_a_stencil_in_place_sees_the_old_values(rng):
    u = numbers(rng, (37, 200), np.float32)
    expected = box_sums(u)
    assert_array_equal(dk.apply(u, box(u), out=u), expected)


@pytest.mark.slow
def test_a_stencil_after_a_product(rng):
    a, u = numbers(rng, (40, 16), np.float16) / 64, numbers(rng, (40, 40), np.float32)
    added = dk.epilog(lambda v, at, u: v + dk.load(u, at.offset(1, -1), mode="wrap"))
    expected = a.astype("f4") @ a.T + np.roll(u, (-1, 1), (0, 1))
    assert_allclose(dk.matmul(a, a.T, added(u), dtype=np.float32), expected, 1e-6)


@cuda.jit
def staged(x, epilog, out):
    index = cuda.blockIdx.x, cuda.threadIdx.x * 4
    dk.store(out, index, epilog(dk.load(x, index, 4), index))


@pytest.mark.slow
def test_neighbouring_runs_share_their_wide_loads():
    u = np.zeros((8, 8), np.float32)
    summary = dk.summary(staged, u, box(u), u)
    assert len(re.findall(r"ld\.global\S*\.v[24]", summary.ptx)) <= 1 + 5 * 3
    assert "local_depot" not in summary.ptx and "ld.v4" not in summary.ptx


def test_a_moved_position_knows_where_it_is():
    @dk.epilog
    def place(v, at):
        moved = at.offset(-1, 2, 1)
        return (
            moved.columns + 100 * moved.row + 1000 * moved.batch[0] + moved.column - moved.index[2]
        )

    plane, row, column = np.indices((2, 3, 5))
    expected = column + 2 + 100 * (row - 1) + 1000 * (plane + 1)
    assert_array_equal(dk.apply(np.zeros((2, 3, 5), np.int64), place), expected)


def test_a_shifted_load_from_shared_memory_is_no_race():
    @cuda.jit
    def neighbours(out):
        shared, i = cuda.shared.array(64, np.float32), cuda.threadIdx.x * 4 + 1
        dk.store(shared, i, dk.float32x4(i))
        dk.store(out, i, dk.load(shared, i, 4, mode="edge"))

    dk.launch(neighbours, 1, 15, out := np.zeros(61, np.float32))
    assert_array_equal(out[1:], np.repeat(np.arange(1, 61, 4), 4))


@pytest.mark.parametrize(
    "stage, message",
    [
        (lambda v, at, u: dk.load(u, at, mode="mirror"), "mode must be .*'wrap'.* not 'mirror'"),
        (lambda v, at, u: dk.load(u, at, mode=1), "mode must be a string"),
        (lambda v, at, u: dk.load(u, at.offset(0.5, 0)), "integer number of rows, not float64"),
        (lambda v, at, u: dk.load(u, at.offset(1)), "offset.*missing .* 'columns'"),
        (lambda v, at, u: dk.store(u, at.offset(0, 1), v), "store.. takes no moved position"),
        (lambda v, at, u: at.offset(0, 1).inside, "a moved position has no attribute .inside"),
    ],
)
def test_mistakes_are_named(stage, message):
    u = np.zeros((4, 4), np.float32)
    with pytest.raises(dk.KernelTypeError, match=message):
        dk.apply(u, dk.epilog(stage)(u.copy()))
