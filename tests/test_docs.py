import doctest
import inspect
import json
import operator
import re
import runpy
import textwrap

import numpy as np
import pytest
from numba import cuda

import devkit as dk
from tests.benchmarks import page
from tests.processes import ROOT, output_of, python

DOCS = ROOT / "docs"


def examples(file):
    return re.findall(r"```python\n(.*?)```", file.read_text(), re.DOTALL)


def test_the_readmes_example_runs():
    (example,) = examples(ROOT / "README.md")
    assert output_of(example) == "(64, 1000) (64, 32) (64, 64)"


@pytest.mark.parametrize("name", sorted(file.name for file in DOCS.glob("*.md") if examples(file)))
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    if name == "memory.md" and not dk.uses_gpu():
        pytest.skip("needs a GPU")
    for package in re.findall(
        r"(?m)^(?:import|from) (torch|numba_cuda_mlir)", "".join(examples(DOCS / name))
    ):
        pytest.importorskip(package)
    program = tmp_path / "page.py"
    program.write_text("\n".join(examples(DOCS / name)))
    if name in ("memory.md", "distributed.md"):  # They change the whole process.
        finished = python(program, PYTHONPATH=str(ROOT))
        assert finished.returncode == 0, finished.stderr
    else:
        monkeypatch.chdir(tmp_path)
        assert runpy.run_path(str(program))["dk"] is dk


def test_the_manual_builds_with_no_warning(tmp_path):
    pytest.importorskip("mkdocs")
    # With --quiet, MkDocs would not count its warnings.
    finished = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert finished.returncode == 0, finished.stderr
    reference = (tmp_path / "docstrings/index.html").read_text()
    assert "fast_accumulation=False" in reference
    assert "<li><code>*pieces</code>: Two or more" in reference
    assert '<code class="language-python">&gt;&gt;&gt; with emulated():' in reference
    assert "scale&lt;float, 4&gt;" in reference
    assert "<p>Args:" not in reference
    assert "int(x, base=10)" not in reference


def test_every_public_name_has_a_docstring():
    names = runpy.run_path(str(DOCS / "docstrings.py"))["public_names"]()
    assert not [name for _, values in names for name, value in values.items() if not value.__doc__]


def test_the_performance_page_shows_every_benchmark_as_recorded():
    report = json.loads((DOCS / "benchmarks.json").read_text())
    assert (DOCS / "performance.md").read_text() == page.text(report)
    readme = (ROOT / "README.md").read_text()
    assert readme == page.readme(report, readme)
    assert all(f"`{name}`" in page.text(report) for name in report["microseconds"])


@pytest.mark.slow
def test_the_command_offers_every_benchmark_of_the_performance_page():
    finished = python("-m", "tests.benchmarks", "--help", PYTHONPATH=str(ROOT))
    offered = set(re.findall(r"\w+", finished.stdout))
    assert {name for jobs in page.SECTIONS.values() for name in jobs} <= offered, finished.stderr


def example_of(name):
    text = textwrap.dedent(inspect.getdoc(operator.attrgetter(name)(dk)).partition("Example:\n")[2])
    assert text, f"{name} has no example"
    return doctest.script_from_examples(text) if ">>>" in text else text


ON_THE_HOST = "launch ptx apply matmul backward dropout rms_norm layer_norm softmax swiglu"
ON_THE_HOST += " cross_entropy mx.quantize mx.quantize_both_axes sparse.matmul"


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_HOST.split())
def test_a_host_functions_example_runs(name, rng):
    x, h, dy, logits = rng.normal(size=(4, 8, 64)).astype(np.float32)
    given = {"x": x, "h": h, "dy": dy, "logits": logits, "n": 32, "labels": np.arange(8)}
    given |= {"b": x[0], "weight": x[1], "bias": x[2], "step": np.zeros(1, np.int64)}
    names = {"dk": dk, "np": np, "cuda": cuda, **given}
    exec(example_of(name), names)
    assert len(names) > len(given) + 4  # The example made something, besides `__builtins__`.


@pytest.mark.slow
def test_the_device_functions_examples_compile():
    shown = "load store atomic_add block_reduce block_scan warp_reduce warp_scan grid_reduce"
    shown += " block_sort welford mean_and_variance random.uniform mx.quantize_block"
    lines = ["i = row = column = seed = cuda.grid(1)", "v = dk.load(x, i, 4)"]
    lines += [
        example_of(name).replace("load(x, (row,", "load(out, (row,") for name in shown.split()
    ]
    names = {"dk": dk, "np": np, "cuda": cuda, "operator": operator}
    body = textwrap.indent("\n".join(lines), "    ")
    exec(f"def kernel(x, out, pixels, histogram, workspace):\n{body}", names)
    x, counts = np.zeros(512, np.float32), np.zeros(256, np.uint32)
    args = x, x[None], counts.view(np.uint8), counts, counts
    assert dk.summary(cuda.jit(names["kernel"]), *args).atomics
