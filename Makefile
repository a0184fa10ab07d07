# `make run` and `make test` set up everything they need, in .venv and build/.
PYTHON ?= python3
WERROR ?= OFF
OCTOMOE_CUDA ?= AUTO
BIN := .venv/bin
BUILD := build/dev
export PATH := $(CURDIR)/$(BIN):$(PATH)

SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.h' '*.c' '*.cpp' '*.cu' '*.cuh')
INSTALL = $(BIN)/pip install --quiet --no-build-isolation -Cbuild-dir=$(BUILD) \
	-Ccmake.define.OCTOMOE_WERROR=$(WERROR) -Ccmake.define.OCTOMOE_CUDA=$(OCTOMOE_CUDA)

ENGINES := vllm sglang flashinfer
PACKAGES_vllm := vllm==0.35.0
PACKAGES_sglang := sglang==1.0.1
PACKAGES_flashinfer := flashinfer-python==0.7.8 flashinfer-bench==0.1.2

.PHONY: run test test-slow $(ENGINES:%=test-%) lint format clean

run: .venv/ready
	$(INSTALL) -Ccmake.define.OCTOMOE_TESTS=OFF --editable .
	$(BIN)/octomoe run

test: .venv/ready
	$(INSTALL) -Ccmake.define.OCTOMOE_TESTS=ON --editable '.[test]'
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/pytest

test-slow: .venv/ready
	$(INSTALL) -Ccmake.define.OCTOMOE_TESTS=ON --editable '.[test]'
	$(BIN)/pytest -m slow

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

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip scikit-build-core nanobind 'cmake<4.5' ninja
	touch $@
