PYTHON ?= python3
EXTRAS := notebooks,tensorflow,peers,dev

# The conda environment from environment.yml is used when it is active; no other is ever installed into.
ifneq ($(and $(CONDA_PREFIX),$(or $(filter speedgap,$(notdir $(CONDA_PREFIX))),$(wildcard $(CONDA_PREFIX)/bin/speedgap))),)
BIN := $(CONDA_PREFIX)/bin
READY := $(CONDA_PREFIX)/.speedgap-ready
else
BIN := .venv/bin
READY := .venv/.speedgap-ready
endif

.PHONY: help setup reproduce redraw lab test test-all lint bench

help:
	@echo 'make reproduce   run every notebook, then rebuild figures/ and reports/'
	@echo 'make reproduce NOTEBOOK=03 PARAMS="batch=64"   run one, with other parameters'
	@echo 'make redraw      rebuild figures and the index from the stored records'
	@echo 'make lab         open the notebooks in JupyterLab'
	@echo 'make test        run the quick tests'
	@echo 'make test-all    run those, then the slow ones'
	@echo 'make lint        run ruff and mypy'
	@echo 'make bench       measure the speed targets'

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "speedgap needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch "$@"

reproduce: $(READY)
	"$(BIN)/python" -m speedgap reproduce "$$NOTEBOOK" --params "$$PARAMS"

redraw: $(READY)
	"$(BIN)/python" -m speedgap redraw

lab: $(READY)
	"$(BIN)/python" -m jupyterlab --ip=127.0.0.1 $$([ "$$(id -u)" = 0 ] && echo --allow-root) notebooks

test: $(READY)
	"$(BIN)/python" -m pytest -m "not slow"

test-all: test
	"$(BIN)/python" -m pytest -m slow

lint: $(READY)
	"$(BIN)/python" -m ruff check .
	"$(BIN)/python" -m ruff format --check .
	"$(BIN)/python" -m mypy

# Some hosts pin OpenBLAS to an old kernel, which would flatter us against NumPy.
bench: $(READY)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE "$(BIN)/python" -m benchmarks $$ONLY
