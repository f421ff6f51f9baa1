PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
DEMO_VENV ?= .venv-demo
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
# Tests and benchmarks compare with it. Without --no-deps, it could replace the build of torch.
TORCHVISION = torchvision==0.28.0

.PHONY: demo test lint bench gpu wheels dali clean

demo: $(DEMO_VENV)/.ready
	$(DEMO_VENV)/bin/infeed demo

test: $(VENV)/.ready
	$(VENV)/bin/pytest -q -n 2 --dist loadgroup

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(BENCH_VENV)/.ready
	$(BENCH_VENV)/bin/python -m benchmarks
	$(BENCH_VENV)/bin/python -m benchmarks.report

# The GPU tests, the GPU benchmarks and a curve over cores. It needs no network, and installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_OPTIONS)

# What `make gpu` needs beside torch, Numba and Pillow. Fetch it where there is a network, and copy .wheels.
wheels:
	$(PYTHON) -m pip download -q -d .wheels --only-binary=:all: --python-version $(GPU_PYTHON) \
		$(foreach libc,2014 _2_28,--platform manylinux$(libc)_$(GPU_MACHINE)) \
		cloudpickle hypothesis isal psutil pytest pytest-timeout simplejpeg
	rm .wheels/numpy-*

# A peer of the image benchmarks. Its builds that run without a GPU are conda-forge's.
dali:
	micromamba create -y -p ./.venv-dali -c conda-forge nvidia-dali-python psutil

clean:
	rm -rf $(VENV) $(BENCH_VENV) $(DEMO_VENV)

$(DEMO_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install -q -e .
	touch $@

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q torch==2.13.0 -e '.[test]'
	$(VENV)/bin/pip install -q --no-deps $(TORCHVISION)
	touch $@

$(BENCH_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q torch==2.13.0 -e '.[bench]'
	$(BENCH_VENV)/bin/pip install -q --no-deps $(TORCHVISION)
	touch $@
