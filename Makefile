PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
TORCH ?= torch
MARKS ?= not slow
TORCH_RELEASES := 2.11 2.14 2.16
BIN := $(VENV)/bin

.PHONY: demo test lint test-matrix benchmarks

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -n $(JOBS) -m "$(MARKS)" $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fixed_inductor

test-matrix:
	for release in $(TORCH_RELEASES); do \
		$(MAKE) test MARKS= VENV=.venv-$$release TORCH="torch==$$release.*" || exit; \
	done

benchmarks: $(VENV)/installed
	$(BIN)/python -m benchmarks

# mypy finds the package only in a strict editable install, which links each file: a new file needs a new install.
$(VENV)/installed: pyproject.toml $(shell find backend passes patterns lowering -type d -not -name __pycache__)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]" --config-settings editable_mode=strict
	touch $@
