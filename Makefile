PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint sanitize check-install performance

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(INSTALLED)
	PYTHON=$(BIN)/python tests/sanitize.sh

# MEASURE is a regex for the measurements to take first, such as gpu, cpu or decode_gpu.
performance: $(INSTALLED)
	$(BIN)/python -m benchmarks.page $(if $(MEASURE),--measure '$(MEASURE)')

check-install:
	PYTHON=$(PYTHON) tests/install/check.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The pins go in first, so that the package's open ranges are already met and fetch nothing newer.
$(INSTALLED): requirements-dev.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet -e .
	touch $@
