# `make run` and `make test` set up everything they need, in .venv and build/.
PYTHON ?= python3
WERROR ?= OFF
OCTOMOE_CUDA ?= AUTO
WHEEL_PYTHONS ?= python3.11 python3.12
BIN := .venv/bin
BUILD := build/dev
PYPI_CUDA := .venv/cuda/nvidia/cu13
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/$(PYPI_CUDA)/bin:$(PATH)

SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.h' '*.c' '*.cpp' '*.cu' '*.cuh')
OPTIONS = --quiet --no-build-isolation -Cbuild-dir=$(BUILD) -Ccmake.define.OCTOMOE_WERROR=$(WERROR)
INSTALL = $(BIN)/pip install $(OPTIONS) -Ccmake.define.OCTOMOE_CUDA=$(OCTOMOE_CUDA)

ENGINES := vllm sglang flashinfer
PACKAGES_vllm := vllm==0.35.0
PACKAGES_sglang := sglang==1.0.1
PACKAGES_flashinfer := flashinfer-python==0.7.8 flashinfer-bench==0.1.2

.PHONY: run for-tests test test-slow test-models test-gpu $(ENGINES:%=test-%) wheel lint format clean

run: .venv/ready
	$(INSTALL) -Ccmake.define.OCTOMOE_TESTS=OFF --editable .
	$(BIN)/octomoe run

for-tests: .venv/ready
	$(INSTALL) -Ccmake.define.OCTOMOE_TESTS=ON --editable '.[test]'

test: for-tests
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/pytest

test-slow test-models: test-%: for-tests
	$(BIN)/pytest -m $*

test-gpu: for-tests
	tests/gpu.sh $(BUILD)/tests/cpp/octomoe_tests

# Each engine pins its own PyTorch, and so gets its own environment. To test in one that already has
# the engine, octomoe and pytest, name it: `make test-vllm ENGINE_PYTHON=/path/to/python`.
$(ENGINES:%=test-%): test-%:
ifndef ENGINE_PYTHON
	$(PYTHON) -m venv build/$*/venv
	build/$*/venv/bin/pip install --quiet --no-deps $(PACKAGES_$*)
	build/$*/venv/bin/python tests/engines/requirements.py $(PACKAGES_$*) >build/$*/requirements.txt
	build/$*/venv/bin/pip install --quiet --no-warn-conflicts -Cbuild-dir=build/$*/octomoe \
		-Ccmake.define.OCTOMOE_CUDA=$(OCTOMOE_CUDA) . pytest -r build/$*/requirements.txt
endif
	$(or $(ENGINE_PYTHON),build/$*/venv/bin/python) -m pytest tests/engines/test_$**.py

# Every Python borrows .venv's build tools, so that the library is compiled once for all of them.
# libgomp stays outside, for the one that PyTorch has loaded must serve both.
wheel: .venv/ready
	$(BIN)/pip install --quiet auditwheel patchelf abi3audit
	rm -rf build/wheels dist
	for python in $(WHEEL_PYTHONS); do \
		PYTHONPATH=$$(echo $(CURDIR)/.venv/lib/python3*/site-packages) $(BIN)/pip --python "$$($$python -c 'import sys; print(sys.executable)')" \
			wheel $(OPTIONS) -Ccmake.define.OCTOMOE_CUDA=ON --no-deps --wheel-dir build/wheels . || exit; \
	done
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheels/*.whl
	find dist -name '*-abi3-*' -exec $(BIN)/abi3audit --strict {} +
	! find dist -size +30000000c | grep .

lint: .venv/ready
	$(INSTALL) -Ccmake.define.OCTOMOE_TESTS=ON --editable '.[test,lint]'
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter-out examples/%,$(filter %.cpp,$(SOURCES))) | xargs -P "$$(nproc)" -n 1 $(BIN)/clang-tidy --quiet -p $(BUILD) \
		--extra-arg=-idirafter$$($(CXX) -print-file-name=include)  # For the compiler's omp.h.
	$(BIN)/clang-tidy --quiet examples/cpp/example.cpp -- -std=c++20 -Iinclude
	$(BIN)/clang-tidy --quiet examples/c/example.c -- -Iinclude

format:
	$(BIN)/clang-format -i $(SOURCES)
	$(BIN)/ruff check --quiet --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build

# Any nvcc from PyPI gets a folder of its own, since PyTorch pins other versions of its packages.
.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core nanobind 'cmake<4.5' ninja
	nvcc=$$($(BIN)/python cmake/backend.py); [ -z "$$nvcc" ] || \
		{ $(BIN)/pip install --quiet --target .venv/cuda "$$nvcc" && ln -s lib $(PYPI_CUDA)/lib64; }
	touch $@
