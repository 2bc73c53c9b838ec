# Each target sets up what it needs. `make help` lists them.

PYTHON ?= $(shell scripts/find-python 3.11+)
# What to install JAX as, for example jax==0.10.2.
JAX ?= jax
WORKERS ?= $(shell cores=$$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN); echo $$((cores < 16 ? cores : 16)))

# CUDA 13 needs driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
CUDA_EXTRA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
# With no GPU the tests still compile the CUDA kernels.
NVRTC ?= 13.*
CUDA_COMPILER := $(if $(CUDA_EXTRA),,$(if $(filter Linux,$(shell uname)),"cuda-bindings==13.*" "nvidia-cuda-nvrtc==$(NVRTC)"))

# Packages are installed without bytecode, which every test process would otherwise compile again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/pytest -q -n $(WORKERS)
RUN_NOTEBOOKS := PATH="$(CURDIR)/$(BIN):$$PATH" jupyter nbconvert notebooks/*.ipynb --to notebook --execute \
  --ExecutePreprocessor.record_timing=False --ExecutePreprocessor.timeout=600
MODEL_TESTS := examples/test_smollm2.py examples/test_t5.py
WHEEL := build/package/*-cp312-abi3-*.whl
# CUDA kernels are compiled at run time. Their .h files are shared with the launcher.
NATIVE_SOURCES := pyproject.toml $(shell find xla_ffi -type f ! -name '*.cu' ! -name '*.cuh')
SOURCES := $(NATIVE_SOURCES) $(shell find xla_ffi jaxflash jax_plugins -name __pycache__ -prune -o -type f -print)
C_SOURCES = $(shell git ls-files '*.cc' '*.h' '*.cu' '*.cuh')

.PHONY: help demo test bench lint test-slow test-cuda-compile test-amd test-newest-jax test-package test-models test-notebooks notebooks test-gpu-memory clean
.DELETE_ON_ERROR:

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 20

demo: .venv/installed ## gpt-oss attention, forward and backward, on the best device here
	$(BIN)/jaxflash demo

test: .venv/extra-test ## the quick tests, on every backend that runs here
	$(PYTEST)

bench: .venv/installed ## timings beside the other attention libraries that are installed
	$(BIN)/jaxflash bench

lint: .venv/extra-test .venv/extra-lint ## ruff, mypy, the direction of imports and clang-format
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

test-slow: .venv/extra-test ## the whole suite on interpreted Pallas and the CANN stand-in, and other slow tests
	$(PYTEST) -m slow --backends cpu,pallas,ascend $(addprefix --ignore tests/,backends/cuda backends/pallas $(MODEL_TESTS))

test-cuda-compile: .venv/extra-test ## compile many more CUDA kernels, and fail on a spill; needs Linux, but no GPU
	$(PYTEST) -m slow tests/backends/cuda

test-amd: .venv/extra-test ## compile the Pallas kernels for Instinct and Radeon cards; needs Linux, but no GPU
	$(PIP) "triton==3.9.*"
	$(PYTEST) -m slow -rP tests/backends/pallas

# From inside tests/, so that the wheel is imported and not the checkout.
test-newest-jax: .venv-newest/installed ## the tests that touch JAX's internals, under its newest release
	cd tests && ../.venv-newest/bin/pytest -q -n $(WORKERS) --backends cpu -k 'essential or not contract' \
	  $(addprefix --ignore ,arguments cli test_docs.py $(addprefix backends/,ascend cpu cuda test_backend_table.py)) .

# Python 3.11 has no stable ABI that nanobind can use, so it builds a wheel of its own.
test-package: build/package ## the abi3 wheel on Python 3.12 and a git URL on 3.11, each installed afresh to run the demo
	scripts/try-install "$$(scripts/find-python 3.12)" file://$$(ls $(CURDIR)/$(WHEEL)) $(CUDA_EXTRA)
	scripts/try-install "$$(scripts/find-python 3.11)" git+file://$(CURDIR) $(CUDA_EXTRA)

test-models: .venv/extra-test .venv/extra-examples ## SmolLM2 and T5 with real weights from the Hugging Face hub, against transformers
	$(PIP) torch==2.13.0 transformers
	$(BIN)/pytest -q -m slow $(addprefix tests/,$(MODEL_TESTS))

test-notebooks: .venv/extra-notebooks ## run the tutorials, and leave the results in build/notebooks
	$(RUN_NOTEBOOKS) --output-dir build/notebooks

notebooks: .venv/extra-notebooks ## run the tutorials, and save them with their outputs
	$(RUN_NOTEBOOKS) --inplace

# In one process: pytest-xdist's workers stall under the sanitizer.
test-gpu-memory: .venv/extra-test ## a sample of the suite under compute-sanitizer; needs an NVIDIA GPU
	compute-sanitizer --error-exitcode 1 $(BIN)/pytest -q -m memcheck --backends cuda,cuda_sm80 tests/contract tests/backends/cuda

clean: ## remove environments and build outputs
	rm -rf .venv .venv-newest build dist

$(BIN)/pip:
	$(or $(PYTHON),$(error jaxflash needs Python 3.11 or later)) -m venv .venv

.venv/installed: $(NATIVE_SOURCES) | $(BIN)/pip
	@echo "Installing JAX and compiling jaxflash into .venv, which takes a few minutes the first time"
	$(PIP) "$(JAX)" --editable ".$(CUDA_EXTRA:%=[%])"
	@touch $@

# Naming the installed package adds an extra without compiling anything again.
.venv/extra-%: .venv/installed
	$(PIP) "$(JAX)" "jaxflash[$*]" $(if $(filter test,$*),$(CUDA_COMPILER))
	@touch $@

# An sdist, and the wheel that is built from it.
build/package: $(SOURCES)
	rm -rf $@
	"$$(scripts/find-python 3.12)" -m venv --clear $@-env
	$@-env/bin/pip install --quiet --no-compile build
	$@-env/bin/python -m build --quiet --outdir $@ || { rm -rf $@; exit 1; }

# On a later Python than the one that built the wheel.
.venv-newest/installed: build/package
	"$$(scripts/find-python 3.13)" -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet --no-compile "$$(ls $(WHEEL))[test$(CUDA_EXTRA:%=,%)]" $(CUDA_COMPILER)
	@touch $@
