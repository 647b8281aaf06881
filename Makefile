PYTHON ?= python3
VENV ?= .venv
# Pinned so that the figures in the docs can be repeated. Any release from 1.13 on works: make test TORCH=torch==2.4.1
TORCH ?= torch==2.13.0
CLIENTS ?= build/clients
export OMP_NUM_THREADS ?= 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-simulated lint benchmark

demo: $(VENV)/installed
	$(VENV)/bin/python examples/demo.py $(ARGS)

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest $(ARGS)

SIMULATED ?= $(addprefix tests/,gpu model runtime state tensors training backends plan local checkpoint formats dropin meshes translate) \
	$(addprefix tests/ranks/,test_launch.py test_no_hangs.py test_stumbles.py test_timeouts.py)
test-simulated: $(VENV)/installed
	$(VENV)/bin/python -m tests.simulator --gpus 4 -m pytest $(SIMULATED) $(ARGS)

.PHONY: gpu-check gpu-check-simulated gpu-kit test-clients-simulated

# It installs nothing, and uses the Python that is there: make gpu-check PYTHON=.venv/bin/python
gpu-check:
	$(PYTHON) -m compat gpu-check $(ARGS)

gpu-kit:
	$(PYTHON) -m compat gpu-kit

gpu-check-simulated: $(VENV)/installed
	$(VENV)/bin/python -m tests.simulator --gpus 1 -m compat gpu-check $(ARGS)

test-clients-simulated: $(CLIENTS)/installed
	$(CLIENTS)/bin/python -m tests.simulator -m pytest tests/clients/mmcv tests/clients/mmengine $(ARGS)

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
ifeq ($(shell command -v nvidia-smi),)
# The simulated GPU needs a CPU build, and on Linux pip's default is for CUDA. If there is none, the default follows.
	-$(VENV)/bin/python -m pip install --quiet '$(TORCH)+cpu' 2> /dev/null || { \
	$(VENV)/bin/python -m pip install --quiet uv && \
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --torch-backend cpu '$(TORCH)'; }
endif
	$(VENV)/bin/python -m pip install --quiet '$(TORCH)'
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

# conda-forge has CPU builds of both torch and torchvision.
$(CLIENTS)/installed: pyproject.toml tests/clients/mmcv/requirements.txt
	micromamba create --quiet --yes --prefix $(abspath $(CLIENTS)) --override-channels --channel conda-forge \
		python=3.12 'pytorch=2.10.*=cpu*' 'torchvision=*=cpu*' uv
	$(CLIENTS)/bin/uv pip install --quiet --python $(CLIENTS)/bin/python --build-constraints docs/mmcv-build.txt \
		--editable . --requirements tests/clients/mmcv/requirements.txt
	touch $@
