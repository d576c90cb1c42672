PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INPUTS := pyproject.toml CMakeLists.txt cmake/core.cmake \
	$(shell find kernels selector service src models training_data -type f ! -name '*.pyc')
# Without isolation the build folder stays valid, and a rebuild compiles only what changed.
PIP := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip --quiet --disable-pip-version-check
INSTALL := $(PIP) install --no-build-isolation
# Two parts run side by side, so idle threads must sleep. The tests start many interpreters.
PYTEST := env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=passive $(BIN)/pytest -q
PARTS := test-rest test-cpu test-cuda-0 test-cuda-1

.PHONY: run install test $(PARTS) lint wheel gpu-check

run: install
	$(BIN)/kernelpick tune --if-needed
	$(BIN)/kernelpick serve $(SERVE)

install: $(VENV)/.run

test: $(VENV)/.test
	@$(MAKE) --no-print-directory -j2 -k $(PARTS)

test-rest:
	$(PYTEST) --ignore tests/cpu --ignore tests/cuda

test-cuda-0 test-cuda-1: test-cuda-%:
	$(PYTEST) tests/cuda --shard $*/2

test-cpu:
	$(PYTEST) tests/cpu

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.tools
	$(PIP) wheel --no-build-isolation --no-deps --wheel-dir dist .

# Needs no build: only NumPy, CuPy, pytest and a CUDA build of torch.
gpu-check:
	$(PYTHON) benchmarks/cuda/check.py $(ARGS)

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja
	touch $@

$(VENV)/.run: $(VENV)/.tools $(INPUTS)
	@echo "Building kernelpick. The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

$(VENV)/.torch: $(VENV)/.tools
	$(PIP) install --no-compile torch==2.13.0
	touch $@

$(VENV)/.test: $(VENV)/.torch $(INPUTS)
	@echo "Building kernelpick and installing its test tools. The first time takes a few minutes."
	$(INSTALL) --no-compile --editable ".[test,lint,onnx,postgres,ray]"
	touch $@
