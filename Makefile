PYTHON ?= python3
VENV ?= .venv
WORKERS ?= $(shell nproc)
BIN := $(VENV)/bin
PIP := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip --quiet --disable-pip-version-check
# Without isolation, the wheel and the editable install share one build folder that stays valid.
BUILD := --no-build-isolation --no-deps

.PHONY: run install test lint wheel gpu-check always

run: install
	$(BIN)/kernelpick tune --if-needed
	$(BIN)/kernelpick serve $(SERVE)

install: $(VENV)/.dependencies $(VENV)/.package

# Workers run side by side, so idle threads must sleep. The tests start many interpreters, which
# must find bytecode. Workers take whole files, in the order that tests/conftest.py gives.
test: $(VENV)/.test-dependencies $(VENV)/.package
	env -u PYTHONDONTWRITEBYTECODE OMP_WAIT_POLICY=passive $(BIN)/pytest -q \
		-n $(WORKERS) --maxprocesses 6 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.test-dependencies $(VENV)/.package
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.tools
	$(PIP) wheel $(BUILD) --wheel-dir dist .

# It runs in PYTHON's own environment, with no network, and builds the little that it needs.
gpu-check:
	$(PYTHON) benchmarks/cuda/check.py $(ARGS)

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja
	touch $@

$(VENV)/.dependencies: $(VENV)/.tools pyproject.toml
	$(BIN)/python scripts/requirements.py >$@.txt
	$(PIP) install --requirement $@.txt
	touch $@

# Python compiles the few modules that the tests import, when they first do.
$(VENV)/.test-dependencies: $(VENV)/.tools pyproject.toml
	$(BIN)/python scripts/requirements.py test lint onnx postgres ray >$@.txt
	$(PIP) install --no-compile torch==2.13.0 --requirement $@.txt
	touch $@

# An editable install holds the native module and a table of the Python files' paths. This file
# is rewritten only when one of those would change, so editing Python reinstalls nothing.
$(VENV)/.sources: $(VENV)/.tools always
	@$(BIN)/python scripts/native_sources.py >$@.new
	@find kernels selector service src models training_data -name '*.py' | sort >>$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

$(VENV)/.package: $(VENV)/.sources pyproject.toml
	@echo "Building kernelpick. The first time takes a few minutes."
	$(PIP) install $(BUILD) --editable .
	touch $@
