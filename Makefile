PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export OMP_NUM_THREADS := 1
# Otherwise each of the tests' thousand processes compiles rankcheck anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu lint benchmark

demo: $(VENV)/.installed  ## A real DDP job with a planted bug. It fails on purpose, with a report.
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 3

test-all: $(VENV)/.stacks  ## Adds real training stacks, PyTorch's own tests, networks and killed ranks.
	$(BIN)/pytest -q -m "not gpu"

test-gpu: $(VENV)/.installed  ## Needs a CUDA build of torch in $(VENV).
	$(BIN)/pytest -q -m gpu

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0 -e ".[dev]"
	touch $@

$(VENV)/.stacks: $(VENV)/.installed
	$(BIN)/pip install -q torch==2.13.0 -e ".[stacks]"
	touch $@
