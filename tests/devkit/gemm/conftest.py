import pytest

import devkit as dk
from devkit.gemm import choice, launchers

METHODS = {
    "warps": ("warps",),
    "plain": ("plain",),
    "skinny": ("skinny", 8, 2),
    "hopper": ("hopper", 128, 256, 2, 2),
    "small hopper": ("hopper", 64, 128, 1, 2),
}


@pytest.fixture
def force(monkeypatch):
    """Makes `matmul` take one kernel, on two multiprocessors so that blocks take several tiles."""

    def force(name):
        method = METHODS[name]
        if method[0] == "hopper" and not dk.uses_gpu():
            method = (*method[:3], 1, *method[4:])

        def run(job, _):
            capability = choice._card(job)[0]
            if method[0] == "hopper" and capability != (9, 0):
                pytest.skip("needs Hopper, or the emulator")
            assert choice.can_run(job, method)
            choice._RUNNERS[method[0]](job, 2, *method[1:])

        monkeypatch.setattr(choice, "run", run)

    return force


@pytest.fixture
def kernels(monkeypatch):
    """The names of the product's kernels that were launched."""
    names, launch = [], launchers.Job.launch

    def note(job, kernel, *args):
        names.append(kernel.__name__.removeprefix("matmul_"))
        launch(job, kernel, *args)

    monkeypatch.setattr(launchers.Job, "launch", note)
    return names
