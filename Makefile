PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint docs bench charts

demo: .venv/.demo
	$(BIN)/fulgurite train recipe=face

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -q -m "not slow"

test-all: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

bench: .venv/.bench
	$(BIN)/python scripts/bench.py

charts: .venv/.demo
	$(BIN)/python scripts/bench.py --draw

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/.demo

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[bench]'
	touch $@ .venv/.demo
