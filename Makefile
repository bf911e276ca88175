# `make demo` and `make test` set up .venv on first use, with or without a GPU.
PYTHON ?= python3
VENV ?= .venv
# The CUDA that the driver supports: cu12 for a 12.x driver, else cu13.
CUDA ?= $(if $(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 12'),cu12,cu13)
INSTALLED := $(VENV)/installed-$(CUDA)
export FILE

.PHONY: demo test test-slow test-cudapy test-mlir test-gpu lint docs benchmarks

demo: $(INSTALLED)
	$(VENV)/bin/python -m samples.bias_gelu_mx $${FILE:+"$$FILE"}

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 -m 'not slow'

test-slow: $(INSTALLED)
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 -m slow

test-cudapy: $(INSTALLED)
	$(VENV)/bin/python -m tests.cudapy_suite

test-mlir: $(INSTALLED)
	$(VENV)/bin/python -m pip install --quiet --editable '.[mlir]'
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 -p tests.under_mlir \
		tests/typing_ext/vectors tests/typing_ext/memory tests/devkit/epilogs tests/devkit/reduce

test-gpu: test test-slow test-mlir
	$(VENV)/bin/python -m pytest -q -m whole_card
	$(VENV)/bin/python -m tests.numba_suite

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(INSTALLED)
	$(VENV)/bin/mkdocs build

benchmarks: $(INSTALLED)
	$(VENV)/bin/python -m tests.benchmarks --json docs/benchmarks.json
	$(VENV)/bin/python -m tests.benchmarks.sweep --json docs/benchmarks.json
	$(VENV)/bin/python -m tests.benchmarks.page

$(INSTALLED): setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable '.[$(CUDA),dev]'
	touch $@
