PYTHON ?= python3
VENV ?= .venv
# Pinned so that the figures in the docs can be repeated. Any release from 1.13 on works: make test TORCH=torch==2.4.1
TORCH ?= torch==2.13.0
export OMP_NUM_THREADS ?= 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest $(ARGS)

benchmark: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable '.[benchmark]'
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet '$(TORCH)'
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@
