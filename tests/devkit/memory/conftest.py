import gc

import pytest

from devkit.memory.arena import Arena

from .fake_driver import GRANULE, FakeDriver


@pytest.fixture
def young_collections_only(monkeypatch):
    """A full one takes a tenth of a second with Numba loaded."""
    collect = gc.collect
    monkeypatch.setattr(gc, "collect", lambda generation=0: collect(generation))


@pytest.fixture
def driver():
    return FakeDriver(4096 * GRANULE)


@pytest.fixture
def arena(driver):
    return Arena(driver)
