import gc
import logging
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from devkit import nvmath_api as api
from devkit.nvmath_api import InvalidMatmulState, Matmul, MatmulEpilog
from tests.devkit.gemm.test_kernels import small


def test_a_product_from_planning_to_freeing(rng, caplog):
    a, b, c = (small(rng, (8, 8), np.float32) for _ in range(3))
    options = api.MatmulOptions(
        inplace=True, logger=logging.getLogger("mine"), blocking=True, memory_limit=0.5
    )
    before = c.copy()
    with caplog.at_level(logging.INFO, "mine"), Matmul(a, b, c, beta=1, options=options) as product:
        with pytest.raises(InvalidMatmulState, match="plan"):
            product.execute()
        product.plan()
        assert product.execute() is c
        with pytest.raises(ValueError, match="a must stay float32 of shape"):
            product.reset_operands(a=a[1:], alpha=9)
        product.reset_operands(a=b, alpha=2)
        assert_array_equal(product.execute(), before + a @ b + 2 * b @ b)
    assert "planned" in caplog.text
    with pytest.raises(InvalidMatmulState, match="freed"):
        product.execute()


def test_lazily_conjugated_tensors_are_read_and_written_at_each_execution(torch):
    a, b, c = (torch.full((3, 3), value, dtype=torch.complex64) for value in (1j, 1, 0))
    with Matmul(a.conj(), b, c.conj(), beta=1, options={"inplace": True}) as product:
        product.plan()
        assert (product.execute() == -3j).all()
        a *= 2
        assert (product.execute() == -9j).all()
    assert (c == 9j).all()


@pytest.mark.parametrize("reset", [Matmul.reset_operands, Matmul.reset_operands_unchecked])
def test_released_operands_are_freed_and_the_plan_stays(rng, reset):
    def operands():
        return [small(rng, shape, np.float32) for shape in [(5, 7), (7, 6), (5,)]]

    a, b, bias = operands()
    watched = list(map(weakref.ref, (a, b, bias)))
    product = Matmul(a, b, alpha=2)
    product.plan(epilog=MatmulEpilog.BIAS, epilog_inputs={"bias": bias})
    product.execute()
    gc.collect()  # Numba's compiler leaves cycles that hold the frames of the first call.
    del a, b, bias
    product.release_operands()
    product.release_operands()
    assert all(reference() is None for reference in watched)
    for use in (product.execute, product.autotune):
        with pytest.raises(InvalidMatmulState, match="released"):
            use()
    a, b, bias = operands()
    with pytest.raises(ValueError, match="b, bias must be given"):
        product.reset_operands(a=a)
    with pytest.raises(ValueError, match="b must stay"):
        product.reset_operands(a=a, b=b.T, epilog_inputs={"bias": bias})
    reset(product, a=a, b=b, epilog_inputs={"bias": bias})
    assert_array_equal(product.execute(), 2 * a @ b + bias[:, None])


def test_planning_needs_no_operands(rng):
    a = small(rng, (5, 5), np.float32)
    product = Matmul(a, a)
    product.release_operands()
    product.plan(epilog=MatmulEpilog.RELU)
    product.reset_operands(a=a, b=a)
    assert_array_equal(product.execute(), np.maximum(a @ a, 0))


def test_an_epilogs_inputs_are_checked_when_they_are_given():
    a = np.ones((5, 5), np.float32)
    product = Matmul(a, a)
    with pytest.raises(ValueError, match="bias has shape"):
        product.plan(epilog=MatmulEpilog.BIAS, epilog_inputs={"bias": a[0, 1:]})
    product.plan(epilog=MatmulEpilog.BIAS, epilog_inputs={"bias": a[0]})
    with pytest.raises(ValueError, match="bias has shape"):
        product.reset_operands(epilog_inputs={"bias": a[0, 1:]})
    assert (product.execute() == 6).all()


@pytest.mark.gpu
@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_a_host_array_beside_a_tensor_on_the_gpu(torch, error):
    with pytest.raises(error, match="one device"):
        Matmul(torch.ones(4, 4, device="cuda"), np.ones((4, 4), np.float32))
