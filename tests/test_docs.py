import json
import re
import runpy

import pytest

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
    finished = python("-m", "mkdocs", "build", "--quiet", "--strict", "--site-dir", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert "fast_accumulation=False" in (tmp_path / "docstrings/index.html").read_text()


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
