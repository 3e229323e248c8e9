PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo

test: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2

demo: .venv/core-installed
	mkdir -p demo
	$(BIN)/offline-eval solve FrozenLake-v1 --epsilon 0.4 --out demo/explorer.npy --overwrite
	$(BIN)/offline-eval solve FrozenLake-v1 --out demo/greedy.npy --overwrite
	$(BIN)/offline-eval collect FrozenLake-v1 --policy demo/explorer.npy --episodes 3000 --seed 0 --out demo/lake.h5 --overwrite
	$(BIN)/offline-eval evaluate demo/lake.h5 demo/greedy.npy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
