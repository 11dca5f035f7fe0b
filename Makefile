# Each target sets up .venv first, except gpu-check, which must also work with no network.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint kernel-report gpu-check wheels bench wheel-check

demo: $(INSTALLED)
	$(BIN)/fastkge train family --out runs/demo --overwrite --time-limit 75

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

kernel-report: $(INSTALLED)
	$(BIN)/python -m tests.harness.kernel_report

gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m tests.harness.gpu_check

# What gpu-check needs beside torch, Triton and numpy, for a Linux machine that has no network.
GPU_PYTHON ?= 3.12
wheels: $(INSTALLED)
	$(BIN)/pip download --dest wheels --only-binary :all: --python-version $(GPU_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -r tests/harness/gpu-check-requirements.txt

bench: $(INSTALLED)
	$(BIN)/python -m bench
	$(BIN)/python -m bench.report

wheel-check: $(INSTALLED)
	$(BIN)/python -m tests.harness.wheel_check

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
