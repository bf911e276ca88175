"""Tests run on the GPU where there is one, and on the emulator elsewhere."""

import gc

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from numba.cuda.cudadrv import nvvm

import devkit as dk
from devkit.emulator import program

pytest_plugins = ["devkit.testing"]
gc.set_threshold(50_000, 20, 100)  # Compiling makes so many objects that this saves 7 %.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave all but the first case of each parametrised test to `make test-slow`."""
    seen = set()
    for item in items:
        if (test := item.nodeid.partition("[")[0]) in seen:
            item.add_marker(pytest.mark.slow)
        seen.add(test)


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and not dk.uses_gpu():
        pytest.skip("needs a GPU")
    if request.node.get_closest_marker("whole_card") and hasattr(request.config, "workerinput"):
        pytest.skip("fills the GPU; `make test-gpu` runs it")
    if request.node.get_closest_marker("emulator"):
        monkeypatch.setenv("DEVKIT_DEVICE", "cpu")


@pytest.fixture(autouse=True, scope="session")
def _nvvm_accepts_what_the_emulator_runs():
    """The host's LLVM is more lenient, so without this only a GPU would show invalid IR."""
    link = program.host_module

    def link_and_verify(lowered, name):
        unit = nvvm.CompilationUnit({"arch": "compute_90"})
        for text in lowered.library.llvm_strs:
            unit.add_module(nvvm.llvm_replace(text).encode())
        unit.verify()
        return link(lowered, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "host_module", link_and_verify)
        yield


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEVKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("DEVKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
