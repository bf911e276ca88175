"""Tests run on the GPU where there is one, and on the emulator elsewhere."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import devkit as dk

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _device(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and not dk.uses_gpu():
        pytest.skip("needs a GPU")
    if request.node.get_closest_marker("emulator"):
        monkeypatch.setenv("DEVKIT_DEVICE", "cpu")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
