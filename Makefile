# Every target makes its own virtual environment. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of every dependency would take longer than installing them, so Python
# must be free to keep the bytecode of those that it imports.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
ON_ONE_DEVICE := tests/accelerator tests/bprop tests/compression tests/image_losses tests/reducer

.PHONY: demo test test-slow lint docs accelerator install
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(BIN)/python examples/denoise.py $(ARGS)

test: $(VENV)/installed-test
	$(PYTEST) -m "not slow" $(ARGS)

# Many of these wait for other processes or for a timeout, so a spare worker keeps the cores busy.
test-slow: $(VENV)/installed-test $(VENV)/installed-notebooks
	$(PYTEST) -n $$($(BIN)/python -c 'import os; print(os.cpu_count() + 1)') -m slow $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-test
	$(BIN)/python tests/test_public_api.py
	$(BIN)/python tests/api_reference.py

# The test processes share one GPU, so none may claim its memory in advance.
accelerator: export JAX_PLATFORMS ?= cuda,cpu
accelerator: export XLA_PYTHON_CLIENT_PREALLOCATE = false
accelerator: $(VENV)/installed-test
	@$(BIN)/python -c 'import jax; print(jax.devices(jax.config.jax_platforms.split(",")[0]))' || \
		{ echo "JAX found no accelerator. Try: make install REQUIRE='jax[cuda12]'"; exit 1; }
	$(PYTEST) -m "not slow or accelerator" $(ON_ONE_DEVICE) $(ARGS)
	$(BIN)/python benchmarks/compressors.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/ssim.py

# All that the other targets need, in one go, along with the requirements in REQUIRE.
install: | $(BIN)/pip
	$(INSTALL) --editable ".[test,notebooks,lint]" $(foreach name,$(REQUIRE),"$(name)")
	@touch $(addprefix $(VENV)/installed-,demo test notebooks lint)

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "gradreduce needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12 demo")'
	$(PYTHON) -m venv $(VENV)
