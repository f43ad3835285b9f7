PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_READY := .venv/.demo-ready
INSTALLED := $(shell command -v nodetune)
# The tests start the command hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lab test-matrix lint release

# It runs the nodetune that is installed. With none, it first installs one into .venv.
demo: $(if $(INSTALLED),,$(DEMO_READY))
	$(if $(INSTALLED),,$(BIN)/)nodetune lab demo --install-packages

# Two for each CPU, since a third of the time goes to waiting.
WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(2 * os.cpu_count(), 16))")
# By default xdist would start the files with few tests last, and those are the slowest.
# The tests that read the real scheduler would take the others for culprits, so they run alone.
test: $(READY)
	$(BIN)/pytest -m 'not lab and not quiet' --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder
	$(BIN)/pytest -m quiet

# SCENARIOS=core runs those that CI does.
SCENARIOS ?= lab
test-lab: $(READY)
	$(BIN)/pytest -m $(SCENARIOS) -v -rP tests/lab

test-matrix:
	$(MAKE) test-lab SCENARIOS=matrix

release: $(READY)
	$(BIN)/python pipelines/release/build.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): EXTRAS := lab,dev
$(DEMO_READY): EXTRAS := lab
$(READY) $(DEMO_READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "nodetune needs Python 3.11 or later: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv || \
		{ echo "On Debian and Ubuntu, install python3-venv first"; exit 1; }
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $(sort $@ $(DEMO_READY))
