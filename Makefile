# Every target makes its own virtual environment. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint accelerator
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(BIN)/python examples/denoise.py $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-test $(VENV)/installed-notebooks
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m slow $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accelerator: $(VENV)/installed-test
	$(BIN)/python -m pytest -q tests/compression/test_kernels.py
	$(BIN)/python benchmarks/kernels.py

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "gradreduce needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12 demo")'
	$(PYTHON) -m venv $(VENV)
