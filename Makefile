# Every target but test-gpu, bench-gpu and gpu-check sets up .venv first.
PYTHON ?= python3
# The release that the tests and figures are from. Another, such as TORCH=torch==2.11.0, must pass too.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-slow test-external test-all test-gpu lint bench bench-gpu soak

.venv/installed: pyproject.toml $(wildcard native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

.venv/peers-installed: .venv/installed
	DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet $(TORCH) --editable '.[bench]'
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo/demo.py

CORES := $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
# One more than the cores, since tests also wait. WORKERS=0 runs the tests in one process.
WORKERS ?= $(shell echo $$(($(CORES) < 8 ? $(CORES) + 1 : 8)))
PYTEST = $(BIN)/python -m pytest --dist worksteal -n $(WORKERS)

# GPU tests have a pytest of their own, since on the simulated device `device: auto` means CUDA in every process.
ON_A_GPU := -m simulated_cuda --prefer-real
GPU_PYTEST = PYTHONPATH=tests $(BIN)/python $(ON_A_GPU) $(PYTEST)

test: .venv/installed
	$(PYTEST) -m 'not (gpu or full or slow or deepspeed or inductor)'
	$(GPU_PYTEST) -m gpu_core tests/gpu

test-slow: .venv/installed
	$(PYTEST) -m 'slow and not (gpu or full)'

# DeepSpeed stays out of .venv, since transformers imports it whenever it saves a model, which would slow other tests.
# So does torchao, which it imports with any model.
DEEPSPEED := $(CURDIR)/build/deepspeed

build/deepspeed/installed: .venv/installed
	rm -rf "$(DEEPSPEED)"
	DS_ACCELERATOR=cpu $(BIN)/python -m pip install --quiet --no-warn-script-location --prefix "$(DEEPSPEED)" \
		$$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["bench"])')
	mkdir -p "$(DEEPSPEED)" && touch $@

# Each of these tests keeps two cores busy with a compiler. DeepSpeed builds its own extension, with ninja.
test-external: WORKERS = $(shell echo $$(($(CORES) < 8 ? $(CORES) / 2 : 4)))
test-external: build/deepspeed/installed
	PATH="$(DEEPSPEED)/bin:$(CURDIR)/$(BIN):$$PATH" PYTHONPATH="$$(echo "$(DEEPSPEED)"/lib/*/site-packages)" \
		$(PYTEST) -m 'deepspeed or inductor or torchao'

test-all: test-external
	$(PYTEST) -m 'not (gpu or deepspeed or inductor)'
	$(GPU_PYTEST) -m gpu

soak: .venv/installed
	PYTHONPATH=tests $(BIN)/python -u -m finetune.soak

# For a GPU machine without a network: they install nothing, and run the checkout on the Python that is there.
OFFLINE := PYTHONPATH=src:tests$(if $(PYTHONPATH),:$(PYTHONPATH)) HF_HUB_OFFLINE=1 $(firstword $(wildcard $(BIN)/python) $(PYTHON))

# Most tests start two ranks.
GPU_WORKERS ?= $(shell n=$$(($(CORES) / 2)); echo $$((n < 2 ? 0 : n > 8 ? 8 : n)))

test-gpu:
	$(OFFLINE) $(ON_A_GPU) $(lastword $(OFFLINE)) -m pytest -m gpu -n $(GPU_WORKERS) \
		$(shell grep -rl --include='test_*.py' -e mark.gpu -e mark.simulated_gpu tests)

.PHONY: coverage-gpu
coverage-gpu: .venv/installed
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest tests/cuda_kernels
	PYTHONPATH=tests $(BIN)/python $(ON_A_GPU) $(BIN)/coverage run -m pytest -m gpu
	$(BIN)/python tools/cuda_coverage.py

bench-gpu:
	PYTHONPATH=src:tests$(if $(PYTHONPATH),:$(PYTHONPATH)) $(CHECKED_PYTHON) $(ON_A_GPU) $(CHECKED_PYTHON) benchmarks/gpu.py $(BENCH_ARGS)

# docs/reference/gpu.md describes these two targets and their variables.
.PHONY: gpu-wheels gpu-check
WHEELS ?= gpu-wheels
RESULTS ?= gpu-results
LIMIT ?= 480
TARGET_PYTHON ?= 3.12
TARGET_PLATFORM ?= manylinux_2_28_x86_64
CHECKED_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))
TOOLS := PYTHONPATH=tools$(if $(PYTHONPATH),:$(PYTHONPATH))

gpu-wheels: .venv/installed
	$(TOOLS) $(BIN)/python -m gpu_check.wheels "$(WHEELS)" --python $(TARGET_PYTHON) --platform $(TARGET_PLATFORM) --has $(TARGET_HAS)

gpu-check:
	$(TOOLS) $(CHECKED_PYTHON) -m gpu_check $(STAGES) --wheels "$(WHEELS)" --results "$(RESULTS)" --limit $(LIMIT) \
		--test-args="$$TEST_ARGS" --bench-args="$$BENCH_ARGS"

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/peers-installed
	$(BIN)/python benchmarks/parts.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/trainers.py
	$(BIN)/python benchmarks/hybrids.py
	$(BIN)/python benchmarks/epochs.py sft
	$(BIN)/python benchmarks/epochs.py dpo
	$(BIN)/python benchmarks/qlora.py
	$(BIN)/python benchmarks/qlora.py --bytes
	$(BIN)/python benchmarks/optimizers.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/pipelines.py
	$(BIN)/python benchmarks/tensors.py
	$(BIN)/python benchmarks/experts.py
	$(BIN)/python benchmarks/context.py
	$(BIN)/python benchmarks/fusions.py
	$(BIN)/python benchmarks/host.py
	PYTHONPATH=tests $(BIN)/python -m simulated_cuda $(BIN)/python benchmarks/gpu_counts.py
	$(BIN)/python benchmarks/servers.py
	$(BIN)/python benchmarks/capacity.py
	$(BIN)/python benchmarks/failures.py
	$(BIN)/python benchmarks/doctor.py
	$(BIN)/python benchmarks/plans.py
	$(BIN)/python benchmarks/lengths.py
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/data.py
