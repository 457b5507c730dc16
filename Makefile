BIN := .venv/bin
READY := .venv/.ready
# A file's tests share their servers, so they stay together.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# With this set, each of a run's processes would compile megarl anew.
unexport PYTHONDONTWRITEBYTECODE
PYTHON ?= python
GPU_TESTS := tests/kernels tests/weights/test_wire.py $(wildcard tests/*/test_gpu*.py)

.PHONY: setup system-packages quickstart check test test-fast test-all test-gpu

setup: $(READY)

$(READY): requirements.txt tests/agents/frameworks/requirements.txt pyproject.toml tools/setup.sh
	@tools/setup.sh
	@touch $@

system-packages:
	@tools/setup_system.sh

quickstart: $(READY)
	@$(BIN)/megarl train configs/tiny.yaml

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY) system-packages
	$(PYTEST) -m "not slow"

test-fast: $(READY) system-packages
	$(PYTEST) -m "not slow and not engines"

test-all: $(READY) system-packages
	$(PYTEST)

# For a machine with GPUs, in the environment that trains there: it installs nothing.
test-gpu:
	PYTHONPATH=.:kernels$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest -m gpu $(GPU_TESTS)
