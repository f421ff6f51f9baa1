PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
DEMO_VENV ?= .venv-demo
# Tests and benchmarks compare with it. Without --no-deps, it could replace the build of torch.
TORCHVISION = torchvision==0.28.0

.PHONY: demo test lint bench dali clean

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
