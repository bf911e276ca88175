"""Compiling a stage finds out how it uses each array, however the stage spells that."""

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from typing_ext.core.formats import FLOAT32
from typing_ext.language.epilog import result_format


@cuda.jit(device=True)
def put(row):
    row[0] = 1


@cuda.jit("float32(float32[:, :])", device=True)
def corner(a):
    return a[0, 0]


def through_flat(a, at):
    a.flat[3] = 1


READS, WRITES = {"addressed"}, {"addressed", "assigned"}
USES = {
    "at the position": (lambda a, at: dk.load(a, at), {"read"}),
    "the shape": (lambda a, at: a.shape[0] + a.size + len(a), set()),
    "a side output": (lambda a, at: dk.store(a, at, 1.0), {"written"}),
    "an index": (lambda a, at: a[0, 0], READS),
    "a load elsewhere": (lambda a, at: dk.load(a, (0, 0), 4), READS),
    "a view at the position": (lambda a, at: dk.load(a[::-1], at), READS),
    "flat": (lambda a, at: a.flat[1], READS),
    "a declared function": (lambda a, at: corner(a), READS),
    "a store elsewhere": (lambda a, at: dk.store(a, (0, 0), 1.0), WRITES),
    "a store to a view": (lambda a, at: dk.store(a[::-1], at, 1.0), WRITES),
    "a row in a function": (lambda a, at: put(a[at.row]), WRITES),
    "an assignment to flat": (through_flat, WRITES),
    "Numba's atomic": (lambda a, at: cuda.atomic.max(a, (0, 0), 1.0), WRITES),
    "Numba's atomic add": (lambda a, at: cuda.atomic.add(a[0], 0, 1.0), WRITES),
}


@pytest.mark.parametrize("body, expected", USES.values(), ids=USES)
def test_each_use_is_noted(body, expected):
    use = cuda.jit(device=True)(body)

    @dk.epilog
    def stage(v, at, a):
        use(a, at)
        return v

    chain = stage(np.zeros((2, 4), np.float32))._numba_type_
    result_format(chain, FLOAT32, 4, 2)
    assert chain.stages[0].slots[0].uses == expected
