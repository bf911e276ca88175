from dataclasses import replace

import pytest

import devkit as dk
from devkit.gemm import choice, matmul
from devkit.gemm.configs import (
    DoublesConfig,
    HopperConfig,
    SkinnyConfig,
    SwappedConfig,
    WarpsConfig,
)
from devkit.runtime.calls import forget_plans

CONFIGS = {
    "warps": WarpsConfig(),
    "small warps": WarpsConfig(32, 64, 32, 2),
    "plain": None,
    "skinny": SkinnyConfig(8),
    "hopper": HopperConfig(128, 256, 2),
    "small hopper": HopperConfig(64, 128, 1),
    "odd hopper": HopperConfig(128, 192, 1),
    "narrow hopper": HopperConfig(64, 64, 2),
    "swapped hopper": SwappedConfig(128),
    "narrow swapped hopper": SwappedConfig(32, 64),
    "low swapped hopper": SwappedConfig(16),
    "tall swapped hopper": SwappedConfig(256),
    "odd swapped hopper": SwappedConfig(160),
    "doubles": DoublesConfig(64, 64, 16),
    "tall doubles": DoublesConfig(128, 64, 32),
}


@pytest.fixture(autouse=True)
def _no_plans_from_other_tests():
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def force(monkeypatch):
    """Makes `matmul` take one kernel, on two multiprocessors so that blocks take several tiles."""
    choose = choice.choose

    def force(name, sm_count=2):
        config = CONFIGS[name]
        if isinstance(config, HopperConfig) and not dk.uses_gpu():
            config = replace(config, cluster=1)

        def forced(job, *_):
            if "hopper" in name and job.plan.target.capability != (9, 0):
                pytest.skip("needs Hopper, or the emulator")
            if "doubles" in name and job.plan.target.capability not in ((8, 0), (9, 0), (10, 0)):
                pytest.skip("needs fast float64")
            job.settings = job.settings._replace(sm_count=sm_count)
            assert config is None or choice.can_run(job, config)
            return config or choose(job, None, forces_float32=True)

        monkeypatch.setattr(choice, "choose", forced)
        forget_plans()

    return force


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that products were planned with."""
    names, add_product = [], matmul.add_product

    def note(job, config):
        names.append(type(config).__name__.removesuffix("Config").lower())
        add_product(job, config)

    monkeypatch.setattr(matmul, "add_product", note)
    return names
