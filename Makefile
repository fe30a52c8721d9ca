PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet --no-compile

# Modules are compiled as they are first used, which most of the installed ones never are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint check test pytest

demo: .venv/installed
	$(BIN)/audiotok demo

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint .venv/compiled
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m "not (server or download or slow)"

test: lint pytest

# One worker more than two cores, since many of these tests wait on a server.
# Whole files are handed out, in the order that conftest.py gives them, so a file's fixtures are made once.
pytest: .venv/compiled
	$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder --durations=20

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --constraint constraints.txt --editable '.[test]'
	touch $@ .venv/installed

# Compile what the tests import once. Otherwise each of pytest's workers would do it, all at the same time.
# If a test file cannot be imported, the tests themselves will say so.
.venv/compiled: .venv/installed-for-tests
	$(BIN)/pytest --collect-only >/dev/null || true
	touch $@
