PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES := $(shell find csrc tests tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Idle threads must sleep, or parallel test processes spin against each other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q

.PHONY: demo test pytest budgets build cpu-kernels emulator lint format sanitize coverage \
	mutations kernel-report tables gpu-check install-check arm-check clean

demo: .venv/installed
	$(BIN)/python -m tools.native
	$(BIN)/python -m fracconv
	$(BIN)/python -m benchmarks --quick
	rm -rf results/demo
	$(BIN)/python -m detectors train demo --model saf-yolox-nano --minutes 1.5 --out results/demo
	$(BIN)/python -m detectors predict results/demo/best.safetensors demo --out results/demo/found

# pip, mypy and the budgets use one core each, so every step starts as soon as it can.
test:
	$(MAKE) --no-print-directory --jobs lint budgets pytest

pytest: build emulator
	$(PYTEST) -n auto --maxprocesses 8 --dist loadgroup

budgets: build emulator
	$(BIN)/python -m tools.kernel_report --show summary

# Warnings and register spills are errors here, but never in a user's install.
build: .venv/installed cpu-kernels
	$(BIN)/python -m tools.native --strict

# These need no torch, so they compile while pip installs it.
cpu-kernels: | $(BIN)/ninja
	$(BIN)/python -m tools.native --strict --only-cpu-kernels

# At a low priority, its short files fill the cores that the build's last, long ones leave idle.
emulator: .venv/installed
	nice $(BIN)/python -m tests.emulator.build

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(CXX_SOURCES)

sanitize coverage mutations: .venv/installed
	$(BIN)/python -m tools.native
	$(BIN)/python -m tools.$@

kernel-report: build
	$(BIN)/python -m tools.kernel_report $(ARGS)

tables: .venv/installed
	$(BIN)/python -m benchmarks.tables

install-check: .venv/installed
	$(BIN)/python -m tools.install_check $(ARGS)

arm-check: .venv/installed
	$(BIN)/python -m tools.arm_check $(ARGS)

# Uses the machine's own torch: no network and no .venv.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

$(BIN)/ninja:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1' ninja

# The package is used from the checkout, so the environment only needs a pointer to it.
.venv/installed: pyproject.toml detectors/requirements.txt | $(BIN)/ninja
	$(BIN)/python -m pip install --group dev -r detectors/requirements.txt
	$(BIN)/python -m pip install --no-deps --group peers
	$(BIN)/python -c "import os, pathlib, site; pathlib.Path(site.getsitepackages()[0], 'fracconv.pth').write_text(os.getcwd())"
	touch $@

clean:
	rm -rf build dist fracconv/*.so
