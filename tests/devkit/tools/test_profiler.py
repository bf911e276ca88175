import json
import re

import numpy as np
import pytest
from numba import cuda

import devkit as dk


@cuda.jit(device=True)
def squared(value, profiler):
    span = profiler.begin("square")
    value *= value
    profiler.end(span)
    return value


@cuda.jit
def marked(x, profiler):
    whole = profiler.begin("whole")
    for _ in range(3):
        x[cuda.grid(1)] = squared(x[cuda.grid(1)], profiler)
    profiler.end(whole)


@cuda.jit
def unmarked(x):
    for _ in range(3):
        value = x[cuda.grid(1)]
        x[cuda.grid(1)] = value * value


NAMES = "whole", "square", "<never>"


def run(profiler):
    x = np.full(2 * 70, 2, np.float32)
    dk.launch(marked, 2, 70, x, profiler)
    assert (x == 256).all()
    return profiler


def test_regions_count_warps_and_add_up_over_launches():
    profiler = run(run(dk.Profiler(*NAMES)))
    whole, square, never = profiler.regions.values()
    assert (whole.count, square.count, never) == (12, 36, (0, 0, 0, 0))
    assert whole.cycles > square.cycles > 0
    assert 0 < whole.fewest * whole.count <= whole.cycles <= whole.most * whole.count
    assert re.search(rf"square +36 +{square.cycles}", str(profiler))
    assert "&lt;never&gt;" in profiler._repr_html_()
    profiler.reset()
    assert run(profiler).regions["whole"].count == 6


def test_the_trace_nests_regions_on_a_track_for_each_warp(tmp_path):
    run(dk.Profiler(*NAMES)).save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    wholes = {e["tid"]: e for e in events if e["name"] == "whole"}
    squares = [e for e in events if e["name"] == "square"]
    assert (len(wholes), len(squares)) == (6, 18)
    for square in squares:
        whole = wholes[square["tid"]]
        assert whole["ts"] <= square["ts"] <= whole["ts"] + whole["dur"] + 1e-6
    assert {"name": "block 1, warp 2"} in [e["args"] for e in events]


def test_a_full_trace_says_what_it_dropped():
    profiler = run(dk.Profiler(*NAMES, events=5))
    assert profiler.trace()["otherData"]["dropped_events"] == 19
    assert profiler.regions["square"].count == 18


def test_off_it_costs_nothing():
    def code(kernel, *more):
        ptx = dk.summary(kernel, np.zeros(4, np.float32), *more).ptx
        return re.sub(r"_ZN\w+?(?=_param|\W)|\.common .*", "", ptx).split()

    off = dk.Profiler(*NAMES, enabled=False)
    assert code(marked, off) == code(unmarked) != code(marked, dk.Profiler(*NAMES))
    assert run(off).regions["whole"].count == 0


@pytest.mark.gpu
@pytest.mark.parametrize("enabled", [False, True])
def test_a_plain_launch(enabled):
    profiler = dk.Profiler(*NAMES, enabled=enabled)
    marked[1, 64](cuda.to_device(np.ones(64, np.float32)), profiler)
    assert profiler.regions["whole"].count == 2 * enabled


def test_bad_names():
    with pytest.raises(dk.KernelTypeError, match="must be 'whole', not 'square'"):
        run(dk.Profiler("whole"))
    for names in [(), ("a", "a"), (3,), ("a" * 65,)]:
        with pytest.raises(ValueError, match="name"):
            dk.Profiler(*names)
