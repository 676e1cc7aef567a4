# Each target installs what it needs into .venv, and does so again only when pyproject.toml changes.
VERSION := $(strip $(shell cat .python-version))
PYTHON ?= $(or $(shell python$(VERSION) -c "import os, sys; print(os.path.realpath(sys.executable))" 2>/dev/null),$(shell uv python find --system $(VERSION) 2>/dev/null))
BIN := .venv/bin
ENVIRONMENT := .venv/python-$(VERSION)

.PHONY: demo test lint docs pictures

demo: .venv/installed-base
	$(BIN)/ocl-recur run configs/demo.toml --out runs/demo --overwrite

# One thread per worker, because there is one worker per core.
test: .venv/installed-all
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: .venv/installed-all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Build the manual as site/index.html. A broken page or link is an error.
docs: .venv/installed-all
	$(BIN)/mkdocs build

# Regenerate the tutorials' figures by running their code.
pictures: .venv/installed-all
	OCL_RECUR_KEEP_PICTURES=1 $(BIN)/pytest tests/test_manual.py -k tutorials

# The stamp file's name contains the version, so an environment of another Python version is replaced.
$(ENVIRONMENT):
	$(if $(PYTHON),,$(error Python $(VERSION) was not found. Install it with "pyenv install $(VERSION)" or "uv python install $(VERSION)", or from python.org, or run make with PYTHON=/path/to/python$(VERSION)))
	"$(PYTHON)" -m venv --clear .venv
	touch $@

.venv/installed-base: pyproject.toml $(ENVIRONMENT)
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-all: pyproject.toml $(ENVIRONMENT)
	$(BIN)/pip install --editable ".[avalanche,sweep,docs,dev]"
	touch $@ .venv/installed-base
