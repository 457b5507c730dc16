BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup quickstart check test test-fast test-all

setup: $(READY)

$(READY): requirements.txt pyproject.toml tools/setup.sh
	@tools/setup.sh
	@touch $@

quickstart: $(READY)
	@$(BIN)/megarl train configs/tiny.yaml

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY)
	$(BIN)/pytest -m "not slow"

test-fast: $(READY)
	$(BIN)/pytest -m "not slow and not engines"

test-all: $(READY)
	$(BIN)/pytest
