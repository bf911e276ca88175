import json
import linecache
import math
import pickle

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from devkit.runtime.device.architecture import occupancy


@cuda.jit
def scratch(x, at):
    own, shared = cuda.local.array(256, np.float32), cuda.shared.array(100, np.float32)
    for i in range(x.size):
        own[at[i]] = shared[at[i]] = x[i]
    cuda.syncthreads()
    x[0] = own[at[0] + 1] + shared[at[1]]


ARGUMENTS = np.ones(9, np.float32), np.zeros(9, np.int32)


def test_the_figures_and_that_nothing_runs():
    summary = dk.summary(scratch, *ARGUMENTS, cc=(8, 0))
    assert (summary.local_bytes, summary.shared_bytes) == (1024, 400)
    assert ".target sm_80" in summary.ptx and f"{summary.registers} registers" in str(summary)
    assert (ARGUMENTS[0] == 1).all()


@pytest.mark.parametrize("cc", [90, "9.0", (9,), (9, 0, "a -x"), (6, 1)])
def test_a_bad_capability(cc):
    with pytest.raises(ValueError, match="cc must be"):
        dk.summary(scratch, *ARGUMENTS, cc=cc)


@pytest.mark.gpu
def test_the_driver_agrees():
    summary, loaded = dk.summary(scratch, *ARGUMENTS), scratch.specialize(*ARGUMENTS)
    assert summary.registers == loaded.get_regs_per_thread()
    assert summary.local_bytes == loaded.get_local_mem_per_thread()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [32, 96, 256, 1024])
@pytest.mark.parametrize("shared", [0, 5000, 40000])
def test_the_drivers_occupancy_agrees(block, shared):
    (loaded,) = heavy.specialize(ARGUMENTS[0]).overloads.values()
    resident = loaded.max_cooperative_grid_blocks(block, shared)
    summary = dk.summary(heavy, ARGUMENTS[0], block=block, shared=shared)
    assert summary.resident_blocks * cuda.get_current_device().MULTIPROCESSOR_COUNT == resident


def reorder(x):
    a, b = dk.load(x, cuda.grid(1), 32), dk.load(x, cuda.grid(1) + 32, 32)
    cuda.syncthreads()
    dk.store(x, cuda.grid(1), a * b)


heavy = cuda.jit(reorder)


@pytest.mark.parametrize(
    "cc, threads, registers, shared, expected",
    [
        ((9, 0), 256, 32, 0, (1.0, 8, "warps")),
        ((9, 0), 32, 32, 0, (0.5, 32, "blocks")),
        ((9, 0), 256, 33, 0, (0.75, 6, "registers")),
        ((8, 6), 128, 32, 49152, (1 / 6, 2, "shared memory")),
        ((12, 1), 1024, 255, 0, (0.0, 0, "registers")),
    ],
)
def test_occupancy(cc, threads, registers, shared, expected):
    assert occupancy(cc, threads, registers, shared) == expected


def test_instructions_are_counted():
    @cuda.jit
    def busy(x, halves):
        v = dk.load(halves, cuda.grid(1) * 8, 8)
        cuda.syncthreads()
        cuda.syncwarp()
        cuda.atomic.add(x, 0, dk.shuffle_xor(x[1], 1) + dk.shuffle_xor(x[2], 2))
        dk.store(halves, 0, v + v)

    summary = dk.summary(busy, ARGUMENTS[0], np.zeros(64, np.float16))
    counts = summary.barriers, summary.shuffles, summary.atomics, summary.tensor_core
    assert counts == (1, 2, 1, 0) and summary.float64 == 0
    assert summary.loads["global"][128] == 1 and summary.loads["global"][32] == 2
    assert not summary.findings


def sources(summary, kind):
    return {
        linecache.getline(f.file, f.line).strip(): f.advice
        for f in summary.findings
        if f.kind == kind
    }


@dk.epilog
def leaky(v, at):
    return v * (np.float32(at.row) * 0.25)


def test_float64_is_traced_to_its_cause_at_any_depth():
    @cuda.jit
    def careless(x, scale, epilog):
        x[0] *= 0.1
        x[1] = x[2] * scale
        x[3] = cuda.grid(1) / len(x)
        x[4] *= np.float32(0.1)
        dk.store(x, 4, epilog(dk.load(x, 4, 4), (cuda.grid(1), 0)))

    found = sources(dk.summary(careless, ARGUMENTS[0], 2.0, leaky), "float64")
    assert len(found) == 4 and "np.float32(0.1)" in found["x[0] *= 0.1"]
    assert "Python float" in found["x[1] = x[2] * scale"]
    assert "Integers" in found["x[3] = cuda.grid(1) / len(x)"]
    assert "np.float32(0.25)" in found["return v * (np.float32(at.row) * 0.25)"]


def test_float64_arrays_are_no_fault():
    @cuda.jit
    def meant(x):
        x[0] *= 0.1

    summary = dk.summary(meant, np.zeros(4))
    assert summary.float64 and not summary.findings


def test_local_memory_spills_and_narrow_accesses():
    summary = dk.summary(scratch, *ARGUMENTS)
    assert "x[0] = own[at[0] + 1] + shared[at[1]]" in sources(summary, "local memory")
    assert "32 bits" in sources(summary, "narrow access")["own[at[i]] = shared[at[i]] = x[i]"]
    squeezed = dk.summary(cuda.jit(max_registers=24)(reorder), ARGUMENTS[0])
    assert squeezed.spill_bytes > 0 and [f.kind for f in squeezed.findings] == ["spills"]
    (strided,) = dk.summary(heavy, np.zeros(64, np.float32)[::2]).findings
    assert strided.advice.startswith("x has a strided last axis")


def test_json_html_and_pickle():
    @cuda.jit
    def compare(x):
        x[0] = x[1] * 0.1  # <script>

    compare.__name__ = "<b>"
    summary = dk.summary(compare, ARGUMENTS[0])
    exported, page = json.loads(summary.to_json()), summary._repr_html_()
    assert (exported["format"], exported["registers"]) == (1, summary.registers)
    assert exported["findings"][0]["kind"] == "float64"
    assert "<table>" in page and "&lt;script&gt;" in page and "<b>" not in page
    assert pickle.loads(pickle.dumps(summary)).findings == summary.findings


def test_a_loss_inside_numbas_own_code_points_at_the_call():
    @cuda.jit
    def decay(x, step):
        dk.store(x, 0, dk.load(x, 0, 4) * 0.9**step)

    (finding,) = dk.summary(decay, np.ones(4, np.float32), 3).findings
    assert (finding.kind, finding.file) == ("float64", __file__) and "0.9**step" in str(finding)


@pytest.mark.parametrize("function", [math.sin, math.tan])
def test_libdevices_own_slow_path_is_no_finding(function):
    @cuda.jit
    def wave(x):
        dk.store(x, 0, dk.map_lanes(function, dk.cos(dk.load(x, 0, 4))))

    summary = dk.summary(wave, ARGUMENTS[0])
    assert summary.float64 and not summary.findings


def test_only_float64_that_survives_is_blamed():
    @cuda.jit
    def mixed(x):
        x[0] = math.sin(x[0]) * np.float32(math.sqrt(2))
        x[1] = x[1] * 0.5
        x[2] = x[2] * 0.1
        x[3] = x[4] < 0.3

    found = sources(dk.summary(mixed, ARGUMENTS[0]), "float64")
    assert list(found) == ["x[2] = x[2] * 0.1", "x[3] = x[4] < 0.3"]


def test_beside_float64_arrays_only_widened_float32_is_blamed():
    @cuda.jit
    def mixed(pair, narrow):
        total = np.float64(0)
        for i in range(len(narrow)):
            total += pair[0][i] * narrow[i] + i / len(narrow)
        pair[1][0] = math.sqrt(total)
        narrow[0] *= 0.1

    summary = dk.summary(mixed, (np.ones(9), np.ones(9)), ARGUMENTS[0])
    assert list(sources(summary, "float64")) == ["narrow[0] *= 0.1"]


def test_printing_and_a_python_float_beside_a_vector_are_no_findings():
    @cuda.jit
    def scaled(x, factor):
        v = dk.load(x, 0, 4) * factor
        print(v.x)
        dk.store(x, 0, v)

    assert not dk.summary(scaled, ARGUMENTS[0], 0.1).findings


def test_local_memory_names_only_the_lines_with_a_computed_index():
    @cuda.jit
    def pick(x, count):
        own = cuda.local.array(64, np.float32)
        for i in range(count):
            own[i] = x[i]
        x[0] = own[3]

    assert list(sources(dk.summary(pick, ARGUMENTS[0], 3), "local memory")) == ["own[i] = x[i]"]


def test_an_argument_is_blamed_only_for_the_vectors_that_read_it():
    @cuda.jit
    def scaled(x, pairs, factors):
        v = dk.load(x, 0, 4) * factors[cuda.grid(1)]
        dk.store(x, 0, v * dk.load(pairs, (1, 0), 2).sum())

    pairs, factors = np.ones((2, 5), np.int64)[:, :4].view(np.int32), np.ones(64, np.float32)[::2]
    assert not dk.summary(scaled, ARGUMENTS[0], pairs, factors).findings


def test_a_workspace_is_no_narrow_access():
    @cuda.jit
    def total(workspace, out):
        out[0] = dk.grid_reduce(np.float32(cuda.grid(1)), max, workspace)[1]

    assert not dk.summary(total, np.zeros(9, np.uint32), np.zeros(1)).findings


def test_a_loss_in_an_installed_library_points_at_the_call():
    library = {}
    exec(compile("def third(x): return x * 0.3", "/site-packages/other.py", "exec"), library)
    third = cuda.jit(device=True)(library["third"])

    @cuda.jit
    def call(x):
        x[0] = third(x[0])

    assert list(sources(dk.summary(call, ARGUMENTS[0]), "float64")) == ["x[0] = third(x[0])"]


@pytest.mark.parametrize("options", [{"debug": True, "opt": False}, {"fastmath": True}], ids=str)
def test_findings_follow_the_kernels_options(options):
    @cuda.jit(**options)
    def tenth(x):
        x[0] *= 0.1

    summary = dk.summary(tenth, ARGUMENTS[0])
    assert list(sources(summary, "float64")) == ["x[0] *= 0.1"]
    assert not sources(summary, "local memory")
