import concurrent.futures

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit.sparse import CSR, DIA, diagonal, matmul


def small(rng, shape, dtype=np.float32):
    """Integers, so that every sum is exact."""
    values = rng.integers(-3, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, shape)
    return values.astype(dtype)


def exact(x):
    return x.astype(complex if x.dtype.kind == "c" else float)


def dense(data, offsets, shape, index, prolog=lambda v: v):
    a = np.zeros(shape, exact(data).dtype)
    for row, offset in zip(prolog(exact(data)), offsets, strict=True):
        for i in range(max(0, -offset), min(shape[0], shape[1] - offset)):
            place = i + offset if index == "column" else i
            a[i, i + offset] += row[place] if place < len(row) else 0
    return a


@pytest.mark.parametrize("index", ["column", "row"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("columns", [(), (5,)])
@given(
    shape=st.tuples(st.integers(0, 70), st.integers(0, 70)),
    length=st.integers(0, 80),
    offsets=st.lists(st.integers(-75, 75), min_size=3, max_size=3),
    skip=st.integers(0, 3),
)
def test_diagonals_of_any_shape(index, transposed, columns, shape, length, offsets, skip):
    rng = np.random.default_rng(length)
    data = small(rng, (3, length + skip))[:, skip:]
    a, expected = DIA(data, offsets, shape, index), dense(data, offsets, shape, index)
    a, expected = (a.T, expected.T) if transposed else (a, expected)
    x = small(rng, (a.shape[1] + skip, *columns))[skip:]
    assert_array_equal(matmul(a, x), expected @ x)


DTYPES = [
    (np.float16, np.float16, np.float16),
    (bfloat16, np.float32, np.float32),
    (float8_e4m3fn, bfloat16, bfloat16),
    (float8_e4m3fn, float8_e4m3fn, np.float32),
    (np.float64, np.float32, np.float64),
    (np.float32, np.complex64, np.complex64),
    (np.complex64, np.complex64, np.complex64),
    (np.complex128, np.float64, np.complex128),
    (np.int32, np.int8, np.float64),
]
OFFSETS = [-40, -2, -1, 0, 1, 3, 7]


@pytest.mark.parametrize("stored, given, result", DTYPES)
def test_dtypes(rng, stored, given, result):
    data, x = small(rng, (7, 203), stored), small(rng, 203, given)
    expected = dense(data, OFFSETS, (190, 203), "column")
    y = matmul(DIA(data, OFFSETS, (190, 203)), x)
    assert y.dtype == result
    assert_array_equal(exact(y), expected @ exact(x))
    rows = scipy.sparse.csr_array(expected)
    a = CSR(rows.data.astype(stored), rows.indices, rows.indptr, rows.shape)
    assert_array_equal(matmul(a, x), y)


@pytest.mark.parametrize("density", [0, 0.05, 0.9])
@pytest.mark.parametrize("columns", [(), (9,)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_compressed_rows_and_their_transpose(rng, density, columns, dtype):
    full = small(rng, (41, 77), dtype) * (rng.random((41, 77)) < density)
    a = scipy.sparse.csr_array(full)
    x, z = small(rng, (77, *columns), dtype), small(rng, (41, *columns), dtype)
    assert_array_equal(matmul(a, x), full @ x)
    assert_array_equal(matmul(a.T, z), full.T @ z)


def test_scipys_diagonals_whose_padding_is_not_a_number(rng):
    data = small(rng, (2, 64), np.float64)
    data[0, -5:] = data[1, :9] = np.nan
    a, x = scipy.sparse.dia_array((data, [-5, 9]), shape=(64, 64)), small(rng, 128, np.float64)[::2]
    assert_array_equal(matmul(a, x), a @ x)
    assert_array_equal(matmul(a, x.copy()), a @ x)


def test_the_compute_type_sets_the_rounding():
    a, x = DIA(np.array([[2048] * 4, [1] * 4], np.float16), [0, 0], (4, 4)), np.ones(4, np.float16)
    assert matmul(a, x, dtype=np.float32).tolist() == [2049] * 4
    assert matmul(a, x, dtype=np.float32, compute=np.float16).tolist() == [2048] * 4


@dk.epilog
def plus(v, at, other):
    return v + dk.load(other, at)


def shifted(value):
    return value + 1


@pytest.mark.parametrize("storage", ["dia", "csr", "csc"])
@pytest.mark.parametrize("columns", [(), (6,)])
def test_prologs_see_only_what_is_stored_and_the_epilog_each_result(rng, storage, columns):
    data, x, y = small(rng, (7, 99)) * 2 + 1, small(rng, (99, *columns)), small(rng, (99, *columns))
    a = scipy.sparse.dia_array((data, OFFSETS), shape=(99, 99)).asformat(storage)
    expected = dense(data, OFFSETS, (99, 99), "column", shifted) @ np.maximum(x, 0) + y
    result = matmul(a, x, matrix_prolog=shifted, vector_prolog=dk.relu, epilog=plus(y), out=y)
    assert result is y
    assert_array_equal(y, expected)


SOURCE = 'extern "C" __device__ float matrix_prolog(float v) { return v + 1; }'


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["source", "bytes", "code"])
def test_prologs_in_cpp_and_ltoir(rng, form):
    code = dk.cpp.compile(shifted, np.float32, np.float32, name="matrix_prolog")
    prolog = {"source": SOURCE, "bytes": code.data, "code": code}[form]
    data, x = small(rng, (7, 99)), small(rng, 99)
    y = matmul(DIA(data, OFFSETS, (99, 99)), x, matrix_prolog=prolog)
    assert_array_equal(y, dense(data, OFFSETS, (99, 99), "column", shifted) @ x)


def test_a_broken_cpp_prolog_shows_the_log():
    with pytest.raises(dk.cpp.CompileError, match="vector_prolog"):
        matmul(
            DIA(np.ones((1, 4), np.float32), [0], (4, 4)),
            np.ones(4, np.float32),
            vector_prolog=SOURCE,
        )


def test_threads_share_a_kernel(rng):
    def halved(value):
        return value / 2

    data, vectors = small(rng, (7, 50)), small(rng, (8, 50))
    a, expected = DIA(data, OFFSETS, (50, 50)), dense(data, OFFSETS, (50, 50), "column") / 2
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: matmul(a, x, matrix_prolog=halved), vectors))
    assert_array_equal(results, vectors @ expected.T)
    built = diagonal.times_vector.cache_info().misses
    matmul(a, vectors[0], matrix_prolog=halved)
    assert diagonal.times_vector.cache_info().misses == built


ONES, SQUARE = np.ones(4), DIA(np.ones((1, 4)), [0], (4, 4))
INDPTR = np.arange(5)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: matmul(np.eye(4), ONES), TypeError, "a must be"),
        (lambda: matmul(SQUARE, np.ones(5)), ValueError, "x needs 4 rows"),
        (lambda: matmul(SQUARE, ONES, out=ONES), ValueError, "out overlaps x"),
        (lambda: matmul(SQUARE, ONES, out=np.ones(3)), ValueError, "out has shape"),
        (lambda: matmul(SQUARE, ONES, compute=float8_e4m3fn), ValueError, "compute must"),
        (lambda: matmul(SQUARE, ONES * 1j, compute=np.float32), ValueError, "complex"),
        (lambda: matmul(SQUARE, ONES, matrix_prolog=[]), TypeError, "matrix_prolog must"),
        (lambda: matmul(SQUARE, ONES, vector_prolog=dk.bias(ONES)), TypeError, "vector_prolog"),
        (lambda: matmul(SQUARE, ONES, epilog=dk.bias(np.ones(3))), ValueError, "bias"),
        (lambda: DIA(np.ones((2, 4)), [0], (4, 4)), ValueError, "2 diagonals"),
        (lambda: DIA(np.ones((1, 4)), [0.5], (4, 4)), ValueError, "offsets must hold integers"),
        (lambda: DIA(np.ones((1, 4)), [0], (4, 4), "both"), ValueError, "index must"),
        (lambda: CSR(ONES, np.arange(4), INDPTR, (5, 4)), ValueError, "indptr needs 6"),
        (lambda: CSR(ONES, np.arange(4), INDPTR[::-1], (4, 4)), ValueError, "indptr must rise"),
        (lambda: CSR(ONES, np.arange(4), INDPTR, (4, 3)), ValueError, "indices run from 0 to 3"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_structure_that_breaks_later_reads_nothing_outside():
    indices, indptr = np.arange(4), INDPTR.copy()
    a = CSR(ONES, indices, indptr, (4, 4))
    indices[1], indices[2], indptr[-1] = -1, 1 << 40, 1000
    for product in (matmul(a, ONES), matmul(a.T, ONES), matmul(a, np.ones((4, 1)))[:, 0]):
        assert product.tolist() == [1, 0, 0, 1]


@pytest.mark.gpu
def test_matrices_of_cupy_and_torch(rng, cupy, torch):
    import cupyx.scipy.sparse

    host = scipy.sparse.dia_array((small(rng, (7, 5000)), OFFSETS), shape=(5000, 5000))
    on_torch = dk.sparse.matrix(host, like=torch.empty(0, device="cuda"))
    on_cupy = cupyx.scipy.sparse.dia_matrix((cupy.asarray(host.data), host.offsets), host.shape)
    rows = torch.tensor(host.toarray(), device="cuda").to_sparse_csr()
    for x in small(rng, (3, 5000)):  # The third call is native.
        assert_allclose(matmul(on_cupy, cupy.asarray(x)).get(), host @ x)
        for a in (on_torch, rows):
            assert_allclose(matmul(a, torch.tensor(x).cuda()).cpu(), host @ x)
    with pytest.raises(ValueError, match="one device"):
        matmul(host, cupy.asarray(x))
