import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from devkit import nvmath_api as api
from devkit.nvmath_api import Algorithm, Matmul, execution, matmul, selection, tuned
from devkit.runtime.calls import forget_plans
from tests.devkit.gemm.test_kernels import small

FLAGS, SCHEMES = api.MatmulNumericalImplFlags, api.MatmulReductionScheme


@pytest.fixture
def long(rng):
    """A single tile with a K that is worth splitting."""
    return small(rng, (40, 512), np.float32), small(rng, (512, 8), np.float32)


@pytest.fixture(autouse=True)
def _no_winners(cache_folder, monkeypatch):
    monkeypatch.setattr(tuned, "_winners", {})
    yield
    forget_plans()


def plan_of(product):
    return execution.plan_of(product._operands, product._recipe, product.algorithms[0].algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex128])
def test_every_algorithm_gives_the_product(rng, dtype):
    a, b = small(rng, (24, 256), dtype), small(rng, (40, 256), dtype).T
    product = Matmul(a, b)
    algorithms = product.plan(preferences={"limit": 64})
    assert len(set(algorithms)) == len(algorithms) > 1
    assert sorted({x.algorithm_id for x in algorithms}) == product.applicable_algorithm_ids()
    for algorithm in {(x.algorithm_id, x.tile[0] > 64): x for x in algorithms}.values():
        algorithm.split_k = 2
        assert_array_equal(product.execute(algorithm=algorithm), a @ b)


def test_attributes_change_the_launches(long):
    product = Matmul(*long)
    best = product.plan(preferences={"numerical_impl_mask": FLAGS.OP_TYPE_FMA})[0]
    assert (best.tile, best.split_k) == ((128, 128), 4)
    assert best.reduction_scheme == SCHEMES.COMPUTE_TYPE
    assert best.algorithm.workspace_size == 4 * 40 * 8 * 4
    best.tile, best.split_k = (32, 128), 3
    assert plan_of(product).launches[0].geometry.grid[0] == 2 * 3
    assert_array_equal(product.execute(), np.matmul(*long))
    best.reduction_scheme = SCHEMES.NONE
    assert len(plan_of(product).launches) == 1


@pytest.mark.parametrize(
    "name, value",
    [("tile", (8, 8)), ("cta_swizzling", True), ("stages", 9), ("reduction_scheme", 1)],
)
def test_a_value_that_no_kernel_has_is_refused(long, name, value):
    with pytest.raises(ValueError, match="not supported"):
        setattr(Matmul(*long).plan()[0], name, value)


def test_preferences_and_the_memory_limit_filter(long, caplog):
    assert len(Matmul(*long).plan(preferences={"limit": 2})) == 2
    unsplit = Matmul(*long).plan(preferences={"reduction_scheme_mask": SCHEMES.NONE})
    frugal = Matmul(*long, options={"memory_limit": 0}).plan()
    assert {(x.split_k, x.algorithm.workspace_size) for x in unsplit + frugal} == {(1, 0)}
    halves = Matmul(*(x.astype(np.float16) for x in long))
    plain = halves.plan(preferences={"numerical_impl_mask": FLAGS.OP_TYPE_FMA})
    assert {x.capabilities.numerical_impl_flags for x in plain} == {FLAGS.OP_TYPE_FMA}
    assert Matmul(*long).plan(preferences={"numerical_impl_mask": FLAGS.OP_TYPE_TENSOR_IMMA})
    assert "numerical_impl_mask is ignored" in caplog.text


def test_algorithms_survive_pickle_and_numpy_files(long):
    algorithms, file = Matmul(*long).plan(), io.BytesIO()
    np.save(file, algorithms[1].as_numpy(), allow_pickle=False)
    file.seek(0)
    assert Algorithm.from_numpy(np.load(file)) == algorithms[1]
    product = Matmul(*long)
    assert product.plan(algorithms=pickle.loads(pickle.dumps(algorithms[1:]))) == algorithms[1:]
    with pytest.raises(ValueError, match="not one of this plan's"):
        product.execute(algorithm=algorithms[0])
    with pytest.raises(ValueError, match="as_numpy"):
        Algorithm.from_numpy(np.zeros(1))


@pytest.mark.parametrize("error", [TypeError, AssertionError])
def test_something_else_is_no_algorithm(long, error):
    with pytest.raises(error, match="must come from plan"):
        Matmul(*long).plan(algorithms=["fastest"])


def test_an_unsuitable_algorithm_gives_way_with_a_warning(long, caplog):
    for_halves = Matmul(*(x.astype(np.float16) for x in long)).plan()[0]
    assert_array_equal(matmul(*long, algorithm=for_halves), np.matmul(*long))
    assert "cannot do this product" in caplog.text


def test_autotune_ranks_by_time_and_its_winner_outlives_the_process(long, monkeypatch):
    times = iter([3, 1, 2])
    timed = lambda call, **options: SimpleNamespace(median=next(times))  # noqa: E731
    monkeypatch.setattr(selection, "benchmark", timed)
    product = Matmul(*long)
    _, second, third = product.plan(preferences={"limit": 3})
    product.autotune(prune=2)
    assert product.algorithms == (second, third)
    tuned._winners.clear()
    forget_plans()
    assert Matmul(*long).plan()[0] == second
    monkeypatch.setenv("DEVKIT_AUTOTUNE", "0")
    assert Matmul(*long).plan()[0] != second


def test_autotune_leaves_an_inplace_c_alone(long):
    c = np.ones((40, 8), np.float32)
    product = Matmul(*long, c, beta=1, options={"inplace": True})
    product.plan(preferences={"limit": 2})
    product.autotune(iterations=2)
    assert_array_equal(product.execute(), np.matmul(*long) + 1)
