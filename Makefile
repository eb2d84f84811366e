PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# Or each of the tests' thousands of processes would compile covey anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs demo test test-quick lint wheel frameworks bench

demo: $(VENV)/.covey
	$(BIN)/covey run examples/shells

test: $(VENV)/.tools
	$(BIN)/python -m pytest -n 4

test-quick: $(VENV)/.tools
	$(BIN)/python -m pytest -n 4 -m "not slow"

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.covey
	$(BIN)/python docs/reference.py

wheel: $(VENV)/.tools
	$(BIN)/python -m build --wheel

# About 2 GB. Without them, the tests of TVM, PyTorch and JAX skip.
frameworks: $(VENV)/.tools
	$(INSTALL) --editable '.[frameworks]'

bench: frameworks
	$(INSTALL) hyperqueue
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/second_run.py
	$(BIN)/python benchmarks/runners.py
	$(BIN)/python benchmarks/cache.py
	$(BIN)/python benchmarks/history.py
	$(BIN)/python benchmarks/bisecting.py
	$(BIN)/python benchmarks/comparing.py
	$(BIN)/python benchmarks/clusters.py
	$(BIN)/python benchmarks/ssh.py
	$(BIN)/python benchmarks/devices.py
	$(BIN)/python benchmarks/gangs.py
	$(BIN)/python benchmarks/server.py
	$(BIN)/python benchmarks/isolation.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/kills.py

$(VENV)/.covey: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "covey needs Python 3.11: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.covey
	$(INSTALL) --editable '.[test,lint]'
	touch $@
