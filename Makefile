PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled as they are first used, which most of the installed ones never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint check test pytest

demo: .venv/installed
	$(BIN)/audiotok demo

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m "not (server or download or slow)"

test: lint pytest

# One worker more than two cores, since many of these tests wait on a server.
pytest: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses=3 --dist=worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	touch $@ .venv/installed
