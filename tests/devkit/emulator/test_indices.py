"""An index past its own axis is reported wherever it lands, and costs a GPU nothing."""

import re

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import devkit as dk
from devkit.testing import emulated
from typing_ext.compat import kernels, notes, typeof

pytestmark = pytest.mark.emulator


@cuda.jit
def element(x, i, j):
    return x[i, j]


def read(x, i):
    x[0, 0] = x[1, i]


def write(x, i):
    x[1, i] = 0


def unsigned(x, i):
    x[1, np.uint8(i)] = 0


def in_a_function(x, i):
    x[0, 0] = element(x, 1, i)


def of_a_row(x, i):
    x[1][i] = 0


def of_a_slice(x, i):
    x[1, ::2][i - 2] = 0


def beside_a_slice(x, i):
    x[:2, i] = 0


def by_an_array(x, i):
    columns = cuda.local.array(1, np.int64)
    columns[0] = i
    x[:1, columns] = 0


def view(x, i):
    x[0, 0] = len(x.T[i])


def atomic(x, i):
    cuda.atomic.add(x, (1, i), 1)


def swap(x, i):
    cuda.atomic.cas(x, (1, i), 0, 1)


def hinted(x, i):
    x[0, 0] = cuda.ldca(x, (1, i))


def flat(x, i):
    x[:1].flat[i] = 0


def shared(x, i):
    cuda.shared.array((2, 4), np.int32)[0, i] = 0


def local(x, i):
    cuda.local.array((2, 4), np.int32)[0, i] = 0


STRAYS = {
    read: "read 4 bytes outside one axis of an array: index 4 is past axis 1, whose extent is 4",
    write: r"line 27\): thread \(0, 0, 0\) of block \(0, 0, 0\) wrote 4 bytes .* past axis 1",
    unsigned: "index 4 is past axis 1",
    in_a_function: r"line 35\).* read 4 bytes .* index 4 is past axis 1",
    of_a_row: "index 4 is past axis 0, whose extent is 4",
    of_a_slice: "index 2 is past axis 0, whose extent is 2",
    beside_a_slice: "index 4 is past axis 1",
    by_an_array: "index 4 is past axis 1",
    view: "took a view .* index 4 is past axis 0",
    atomic: "index 4 is past axis 1",
    swap: "index 4 is past axis 1",
    hinted: "index 4 is past axis 1",
    flat: "index 4 is past the flat array, whose extent is 4",
    shared: "index 4 is past axis 1",
    local: "index 4 is past axis 1",
}


@pytest.mark.parametrize("function", STRAYS, ids=lambda function: function.__name__)
def test_the_last_index_passes_and_the_next_is_reported(function):
    kernel, x = cuda.jit(function), np.ones((3, 4), np.int32)
    dk.launch(kernel, 1, 1, x, 3)
    with pytest.raises(dk.EmulatorError, match=STRAYS[function]):
        dk.launch(kernel, 1, 1, x, 4)
    assert (x[2] == 1).all()


@pytest.mark.parametrize("function", [write, atomic])
def test_a_negative_index_wraps_once(function):
    kernel, x = cuda.jit(function), np.ones((3, 4), np.int32)
    with emulated():
        kernel[1, 1](x, -4)
        assert np.flatnonzero(x != 1).tolist() == [4]
        with pytest.raises(dk.EmulatorError, match="index -5 is past axis 1, whose extent is 4"):
            kernel[1, 1](x, -5)


def test_an_index_that_lands_in_another_argument():
    @cuda.jit
    def kernel(first, second):
        first[4] = 1

    x = np.zeros(8)
    with pytest.raises(dk.EmulatorError, match="index 4 is past axis 0"):
        dk.launch(kernel, 1, 1, x[:4], x[4:])
    assert not x.any()


def test_slices_and_vector_accesses_may_pass_an_edge():
    @cuda.jit
    def kernel(x, out):
        out[0] = len(x[0, 4:]) + len(x[0, 2:99]) + len(x[7:])
        out[1] = dk.load(x, (0, 2), 4).sum()
        out[2] = x[..., ::-1][-1, -1]
        dk.store(out, 3, dk.float32x4(7))

    out = np.zeros(4, np.float32)
    dk.launch(kernel, 1, 1, np.arange(12, dtype=np.float32).reshape(3, 4), out)
    assert_array_equal(out, [2, 5, 8, 7])


def instructions(function):
    """Return a kernel's IR without its comments, or the numbers that make names unique."""
    signature = typeof(np.ones((3, 4), np.int32)), typeof(1)
    text = kernels.lower(cuda.jit(function), signature, (9, 0)).library.llvm_strs[0]
    lines = [line for line in text.splitlines() if not line.lstrip().startswith(";")]
    return [re.sub(r'"[^"]*"|^\S+:$', "", line) for line in lines if line], text


@pytest.mark.parametrize("function", [read, by_an_array, atomic, flat])
def test_the_checks_are_only_comments_to_a_gpu(function, monkeypatch):
    with notes.taking_notes:
        noted, text = instructions(function)
        monkeypatch.setattr(notes, "_check", lambda *args, **keywords: None)
        plain, other_text = instructions(function)
    assert "emu.index" in text and "emu.index" not in other_text
    assert noted == plain and not any("emu." in line for line in noted)
