PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo test-lowest accuracy speed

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

# Every ">=" of pyproject.toml's runtime dependencies becomes "==".
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	sed -n '/^dependencies/,/^all/p' pyproject.toml | grep -o '"[^"]*>=[^"]*"' \
		| sed 's/"//g; s/\[.*\]//; s/>=/==/' > .venv-lowest/lowest.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/lowest.txt \
		--editable ".[all]" hypothesis pytest pytest-xdist
	.venv-lowest/bin/pytest -q -n 2 -W ignore::DeprecationWarning

accuracy: .venv/dev-installed
	$(BIN)/python -m pip install --quiet --no-deps icu-sepsis
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.accuracy

speed: .venv/dev-installed .venv-scope-rl/installed .venv-minari/installed
	$(BIN)/python -m benchmarks.speed

# The peers pin versions that clash with ours and with each other's.
.venv-scope-rl/installed: PEER := scope-rl
.venv-minari/installed: PEER := "minari[create,hdf5]" pillow
.venv-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PEER)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
