"""Reads see the values from before the call, and an overlap that cannot work is refused."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.epilogs.apply import plan_apply
from devkit.runtime.calls import plan_of
from tests.devkit.epilogs.test_chain import times

stages = dk.stages


@dk.epilog
def row_above(v, at, x):
    return v + dk.load(x, (at.row - 1, at.column), len(v))


@dk.epilog
def scatter_below(v, at, x):
    dk.store(x, (at.row + 1, at.column), v)
    return v


def place(x):
    return cuda.to_device(x) if dk.uses_gpu() else x.copy()


def on_host(x):
    return x.copy_to_host() if dk.uses_gpu() else x


X = np.arange(300 * 64, dtype=np.float32).reshape(300, 64) % 97
ABOVE = np.pad(X, [(1, 0), (0, 0)])[:-1]
EYE = np.eye(64, dtype=np.float32)
IN_PLACE = {
    "apply": (lambda x: dk.apply(x, row_above(x), out=x), X + ABOVE),
    "a part of out": (lambda x: dk.apply(x, row_above(x[1:]), out=x), X * (2 - np.eye(300, 1))),
    "a side output": (lambda x: dk.apply(place(X * 0), row_above(x) | stages.save(x)), ABOVE),
    "matmul": (lambda x: dk.matmul(place(X), place(EYE), row_above(x), out=x), X + ABOVE),
    "a scatter": (lambda x: dk.apply(x, scatter_below(x)), np.vstack([X[:1], X[:-1]])),
}


@pytest.mark.parametrize("call, expected", IN_PLACE.values(), ids=IN_PLACE)
def test_a_stage_that_looks_elsewhere_sees_the_old_values(call, expected):
    for _ in range(3):
        call(x := place(X))
        assert_array_equal(on_host(x), expected)


def test_a_stage_that_reads_its_own_place_needs_no_copy():
    plan = plan_of(plan_apply, (x := X.copy(), times(x), x), (None,))
    assert {hazard.if_same_view for hazard in plan.hazards} == {"allow"}


def as_mask(x):
    return x.view(np.uint8)[:, :8]


REFUSED = {
    "'sums' of _row_sums overlaps x": lambda x, y: dk.apply(x, stages.row_sums(x[:, 0])),
    "'amax' of _amax overlaps x": lambda x, y: dk.mx.quantize(x, epilog=stages.amax(x[0, :1])),
    "'mask' of _relu_mask overlaps x": lambda x, y: dk.softmax(
        x, epilog=stages.relu_mask(as_mask(x))
    ),
    "out overlaps operand 'sums'": lambda x, y: dk.apply(x, stages.column_sums(y[0]), out=y),
    "'sums' of _column_sums overlaps operand 'b'": lambda x, y: dk.apply(
        x, dk.bias(y[:64, 0]) | stages.column_sums(y[0])
    ),
    "'sums' of _column_sums overlaps a": lambda x, y: dk.matmul(x, EYE, stages.column_sums(x[0])),
    "out overlaps residual_out": lambda x, y: dk.rms_norm(x, residual=x, residual_out=y, out=y),
    "out overlaps operand 'saved'": lambda x, y: dk.matmul(
        x, np.hstack([EYE, EYE]), out=y, gate=stages.save(y)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_overlap_that_cannot_work_is_refused(message):
    x, y = X.copy(), X.copy()
    with pytest.raises(ValueError, match=message):
        REFUSED[message](x, y)
    assert_array_equal([x, y], [X, X])
