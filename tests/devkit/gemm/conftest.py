from dataclasses import replace

import pytest

import devkit as dk
from devkit.gemm import choice, matmul
from devkit.gemm.configs import HopperConfig, SkinnyConfig, WarpsConfig
from devkit.runtime.calls import forget_plans

CONFIGS = {
    "warps": WarpsConfig(),
    "plain": None,
    "skinny": SkinnyConfig(8),
    "hopper": HopperConfig(128, 256, 2),
    "small hopper": HopperConfig(64, 128, 1),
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

    def force(name):
        config = CONFIGS[name]
        if name == "hopper" and not dk.uses_gpu():
            config = replace(config, cluster=1)

        def forced(job, *_):
            if "hopper" in name and job.plan.target.capability != (9, 0):
                pytest.skip("needs Hopper, or the emulator")
            job.settings = job.settings._replace(sm_count=2)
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
