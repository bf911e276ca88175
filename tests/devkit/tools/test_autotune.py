import importlib

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.cache import store

module = importlib.import_module("devkit.tools.autotune")
pytestmark = pytest.mark.usefixtures("cache_folder")


@cuda.jit
def increment(x, amount):
    if cuda.grid(1) < len(x):
        x[cuda.grid(1)] += amount


class Log:
    """Which configurations ran. The clock says that 64 threads are the fastest."""

    def __init__(self, monkeypatch):
        self.threads, self.seen = [], set()

        def scripted(call, **options):
            dk.benchmark(call, **options)
            time = abs(call.keywords["threads"] - 64) + 1
            return dk.Timing(time, time, time, (time,))

        monkeypatch.setattr(module, "benchmark", scripted)

    def tuned(self, threads=(32, 4096, 64, 128), **options):
        @dk.autotune({"threads": threads}, **options)
        def add(x, amount=1, *, threads):
            self.threads.append(threads)
            self.seen.add(float(x[0]))
            dk.launch(increment, -(-len(x) // threads), threads, x, amount)
            return threads

        return add


@pytest.fixture
def log(monkeypatch):
    return Log(monkeypatch)


@pytest.mark.parametrize("place", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_fastest_wins_and_trials_leave_no_trace(log, place):
    x = (np.asarray if place == "host" else cuda.to_device)(np.zeros(100, np.float32))
    assert log.tuned()(x, amount=2) == 64
    assert set(log.threads) == {32, 64, 128, 4096} and log.seen == {0}
    assert (x if place == "host" else x.copy_to_host()).tolist() == [2] * 100


def test_results_persist_by_shape_class(log):
    log.tuned()(np.zeros(100, np.float32))
    for x, is_known in [
        (np.zeros(128, np.float32), True),
        (np.zeros(129, np.float32), False),
        (np.zeros(100, np.float64), False),
        (np.zeros(200, np.float32)[::2], False),
    ]:
        log.threads.clear()
        log.tuned()(x)  # a new object, as in a new process
        assert (log.threads == [64]) == is_known
    assert log.tuned(threads=[128, 32])(np.zeros(100, np.float32)) == 32
    assert [store.read(key).facts["kind"] for key, _ in store.listing()].count("tuning") == 5


def test_a_key_replaces_the_shape_class(log):
    add = log.tuned(key=lambda x: x.dtype)
    add(np.zeros(8, np.float32))
    log.threads.clear()
    add(np.zeros(800, np.float32))
    assert log.threads == [64]


def test_pinning_takes_the_first_that_launches_whatever_is_stored(log, monkeypatch):
    add, x = log.tuned(threads=[4096, 32, 64]), np.zeros(8, np.float32)
    assert add(x) == 64
    monkeypatch.setenv("DEVKIT_AUTOTUNE", "0")
    assert add(x) == 32 and x[0] == 2
    monkeypatch.setenv("DEVKIT_AUTOTUNE", "sometimes")
    with pytest.raises(ValueError, match="DEVKIT_AUTOTUNE must be true or false"):
        add(x)


def test_without_a_search_the_first_serves_until_tuned(log):
    add, x = log.tuned(search=False), np.zeros(8, np.float32)
    assert add(x) == 32 and log.threads == [32]
    assert add.tune(x) == {"threads": 64} and x[0] == 1
    assert add(x) == log.tuned(search=False)(x) == 64


def test_nothing_launches(log):
    with pytest.raises(RuntimeError, match=r"(?s)no configuration of add.*threads=2048: block"):
        log.tuned(threads=[2048, 4096])(np.zeros(8, np.float32))


def test_an_interrupt_restores_the_arrays():
    @dk.autotune([{"n": 1}])
    def spoil(pair, n):
        pair[0][:] = 5
        raise KeyboardInterrupt

    x = np.zeros(3)
    with pytest.raises(KeyboardInterrupt):
        spoil((x, None))
    assert not x.any()


def test_a_long_search_shows_progress(log, monkeypatch, capsys):
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0)
    log.tuned()(np.zeros(8, np.float32))
    assert "tuning add, 2 of 4: threads=4096: skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: dk.autotune([]), "configs must hold"),
        (lambda: dk.autotune(lambda x: x), "configs must hold"),
        (lambda: dk.autotune({"n": 3}), "list of choices"),
        (lambda: dk.autotune({"a": range(10**9), "b": range(10**9)}), "more than 4096"),
        (lambda: dk.autotune({"n": [1]})(increment), "host function"),
        (lambda: dk.autotune({"n": [1]})(lambda x: 0), "cannot take n=1"),
        (lambda: dk.autotune({"n": [1]}, restore=["out"])(lambda x, n: 0), "restore names 'out'"),
        (lambda: dk.benchmark(None), "call must be"),
        (lambda: dk.benchmark(print, repeats=0), "repeats must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_benchmark_warms_up_and_sets_up_before_each_call():
    steps = []
    timing = dk.benchmark(
        lambda: steps.append(1), repeats=4, warmup=2, setup=lambda: steps.append(0)
    )
    assert steps == [0, 1] * 6 and len(timing.samples) == 4
    assert timing.fastest <= timing.median <= timing.slowest and "4 calls" in str(timing)
