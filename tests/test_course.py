"""Each sample checks its own result."""

import runpy
import sys

import pytest

import devkit as dk
from tests.processes import ROOT, launched, python

SAMPLES = sorted(file.stem for file in (ROOT / "samples").glob("[0-9]*.py"))
FILES = {"03": "julia.png", "06": "mx_errors.png", "08": "slow_kernel.json", "14": "heat_flow.png"}
FILES["11"] = "losses.png"
APART = "07", "12", "13"


@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.startswith(APART)])
def test_a_sample(name, tmp_path, monkeypatch, capsys):
    if "autograd" in name:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    runpy.run_module(f"samples.{name}", run_name="__main__")
    output = capsys.readouterr().out
    assert "The result is right" in output and ("plain Numba" in output) == dk.uses_gpu()
    assert [file.name for file in tmp_path.iterdir()] == [*filter(None, [FILES.get(name[:2])])]


def test_the_allocator(tmp_path):
    run = f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_module('samples.07_allocator')"
    finished = python("-c", run, PYTHONPATH=str(ROOT))
    assert "The result is right" in finished.stdout and not finished.returncode, finished.stderr
    assert (tmp_path / "allocator.png").exists() == dk.uses_gpu()


def test_several_ranks():
    assert "right on 2 ranks" in launched("mpiexec", 2, "-m", "samples.12_ranks")


@pytest.mark.slow
def test_a_tiny_language_model(tmp_path, monkeypatch, capsys, torch):
    transformers = pytest.importorskip("transformers")
    letters = {chr(code): code for code in range(300)}
    config = transformers.GPT2Config(
        vocab_size=301, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sample", str(tmp_path)])
    runpy.run_module("samples.13_language_model", run_name="__main__")
    assert capsys.readouterr().out.count("perplexity") == 5
