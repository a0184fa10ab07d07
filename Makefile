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

.PHONY: run test test-slow lint format clean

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
