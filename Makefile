# Every target but test-gpu and bench-gpu sets up .venv first.
PYTHON ?= python3
# The release that the tests and figures are from. Another, such as TORCH=torch==2.11.0, must pass too.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-all test-gpu lint bench bench-gpu soak

.venv/installed: pyproject.toml $(wildcard native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

.venv/peers-installed: .venv/installed
	DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet $(TORCH) --editable '.[bench]'
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo/demo.py

test: .venv/installed
	$(BIN)/python -m pytest -m 'not full'

test-all: .venv/installed
	$(BIN)/python -m pytest

soak: .venv/installed
	PYTHONPATH=tests $(BIN)/python -u -m finetune.soak

# For a GPU machine without a network: they install nothing, and run the checkout on the Python that is there.
OFFLINE := PYTHONPATH=src$(if $(PYTHONPATH),:$(PYTHONPATH)) HF_HUB_OFFLINE=1 $(firstword $(wildcard $(BIN)/python) $(PYTHON))

test-gpu:
	$(OFFLINE) -m pytest -m gpu -n 8 $(shell grep -rl --include='test_*.py' mark.gpu tests)

bench-gpu:
	$(OFFLINE) benchmarks/gpu.py

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/peers-installed
	$(BIN)/python benchmarks/parts.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/pipelines.py
	$(BIN)/python benchmarks/tensors.py
	$(BIN)/python benchmarks/servers.py
	$(BIN)/python benchmarks/capacity.py
	$(BIN)/python benchmarks/failures.py
	$(BIN)/python benchmarks/doctor.py
	$(BIN)/python benchmarks/plans.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/data.py
