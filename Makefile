PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES := $(shell find csrc tests tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# Idle threads must sleep, or parallel test processes spin against each other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q

.PHONY: demo test build lint format sanitize coverage mutations kernel-report tables gpu-check \
	install-check arm-check clean

demo: .venv/installed
	$(BIN)/python -m tools.native
	$(BIN)/python -m fracconv
	$(BIN)/python -m benchmarks --quick
	rm -rf results/demo
	$(BIN)/python -m detectors train demo --model saf-yolox-nano --minutes 1.5 --out results/demo
	$(BIN)/python -m detectors predict results/demo/best.safetensors demo --out results/demo/found

test: lint build
	$(BIN)/python -m tests.emulator.build
	$(BIN)/python -m tools.kernel_report --show summary
	$(PYTEST) -n auto --maxprocesses 8 --dist loadgroup

# Warnings and register spills are errors here, but never in a user's install.
build: .venv/installed
	$(BIN)/python -m tools.native --strict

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

# The package is used from the checkout, so the environment only needs a pointer to it.
.venv/installed: pyproject.toml detectors/requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --group dev -r detectors/requirements.txt
	$(BIN)/python -m pip install --no-deps --group peers
	$(BIN)/python -c "import os, pathlib, site; pathlib.Path(site.getsitepackages()[0], 'fracconv.pth').write_text(os.getcwd())"
	touch $@

clean:
	rm -rf build dist fracconv/*.so
