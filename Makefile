PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INPUTS := pyproject.toml CMakeLists.txt \
	$(shell find kernels selector service src/kernelpick models training_data -type f ! -name '*.pyc')
# Without isolation the build folder stays valid, and a rebuild compiles only what changed.
INSTALL := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation

.PHONY: run test lint gpu-check

run: $(VENV)/.run
	$(BIN)/kernelpick tune --if-needed
	$(BIN)/kernelpick serve $(SERVE)

test: $(VENV)/.test
	$(BIN)/pytest $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs no build: only NumPy, CuPy, pytest and a CUDA build of torch.
gpu-check:
	$(PYTHON) benchmarks/cuda/check.py $(ARGS)

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja
	touch $@

$(VENV)/.run: $(VENV)/.tools $(INPUTS)
	@echo "Building kernelpick. The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.tools $(INPUTS)
	$(BIN)/pip install --quiet torch==2.13.0
	$(INSTALL) --editable ".[test,lint,onnx,postgres,ray]"
	touch $@
