# `make demo` and `make test` do their own set-up, under build/.
# TORCH=2.16.0 selects another release; ARGS is passed to the command that runs.

PYTHON ?= python3
TORCH ?= 2.13.0
DEVICE ?= cuda
CSV ?= build/check-$(DEVICE).csv
DEVICE_TESTS ?= $(wildcard test/*/test_*device_*.py) test/tools/test_mock_gpu.py
INSTANCES := $(abspath ../shared/knapsack_instances)
TIMES := $(abspath ../shared/gpu_times)

OLDEST := 2.11.0
NEWEST := $(shell sed -n 's/^torch==//p' requirements.txt)

VENV := build/venv-$(TORCH)
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
WORKERS := -n 2 --dist worksteal
# pip compiles nothing, so without bytecode every process of a test would compile torch.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest $(WORKERS)
LINT := PATH="$(BIN):$$PATH" lintrunner --all-files
SERIES := PYTHONPATH=tools $(PYTHON) -m series

ifneq ($(wildcard $(INSTANCES)),)
export KNAPSACK_INSTANCES ?= $(INSTANCES)
endif
ifneq ($(wildcard $(TIMES)),)
export GPU_TIMES ?= $(TIMES)
endif

.PHONY: demo test test-slow test-mock-gpu lint format typecheck patched edit patches \
	check-patches check-applies check-series check-release check-cuda clean
# The targets share one environment, which some patch and some revert.
.NOTPARALLEL:

demo: patched
	$(BIN)/torch-knapsack demo $(ARGS)

test: $(VENV)/.test patched
	$(PYTEST) $(ARGS)

# @slowTest sets this attribute, and -k matches attributes.
test-slow: $(VENV)/.test patched
	PYTORCH_TEST_WITH_SLOW=1 $(PYTEST) -k slow_test $(ARGS)

# The mock needs a CUDA build, which the default release is not. SLOW=1 adds the slow
# tests, and MOCK is passed to the mock.
ifeq ($(origin TORCH),file)
test-mock-gpu:
	$(MAKE) $@ TORCH=$(NEWEST)
else
test-mock-gpu: $(VENV)/.test patched
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 PYTHONPATH=tools \
	MOCK_GPU_CACHE=$(abspath build/mock-gpu) PYTORCH_TESTING_DEVICE_ONLY_FOR=cuda \
	PYTORCH_TEST_WITH_SLOW=$(SLOW) $(BIN)/python -m mock_gpu --devices 2 $(MOCK) \
		-m pytest $(WORKERS) $(DEVICE_TESTS) $(ARGS)
endif

lint: $(VENV)/.lint patched
	$(LINT) $(ARGS)

format: $(VENV)/.lint
	$(LINT) --take RUFF,PYFMT,NEWLINE --apply-patches $(ARGS)

typecheck: $(VENV)/.lint patched
	$(LINT) --take PYREFLY

patched: $(VENV)/.tool
	$(BIN)/torch-knapsack apply

edit:
	@$(SERIES) edit

patches:
	@$(SERIES) export $(if $(FORCE),--force)

check-patches:
	$(SERIES) check-current

check-applies:
	$(SERIES) check-applies

check-series: check-patches check-applies $(VENV)/.test
	PYTHONDONTWRITEBYTECODE= $(SERIES) check-tests $(BIN)/python $(ARGS)

# All that is too slow for .ci/run. It takes hours on two cores.
check-release: check-series
	$(MAKE) test TORCH=$(OLDEST)
	$(MAKE) test TORCH=$(NEWEST)
	$(MAKE) test-slow TORCH=$(NEWEST)
	$(MAKE) test-mock-gpu TORCH=$(OLDEST)
	$(MAKE) test-mock-gpu TORCH=$(NEWEST) SLOW=1 MOCK=--skip-triton ARGS="-k slow_test"
	$(MAKE) check-cuda DEVICE=cpu PYTHON=build/venv-$(OLDEST)/bin/python ARGS="--only gpt2 --minutes 30"

# Uses the PyTorch of $(PYTHON) as it is installed, and sets nothing up.
check-cuda:
	$(PYTHON) tools/check_cuda.py --device $(DEVICE) --output $(CSV) $(ARGS)

clean:
	rm -rf build/venv-* build/upstream build/mock-gpu

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch $(TORCH) into $(VENV)"
	$(PIP) torch==$(TORCH) numpy
	touch $@

$(VENV)/.tool: $(VENV)/.torch setup.py
	$(PIP) --editable .
	touch $@

$(VENV)/.test: $(VENV)/.tool requirements/test.txt
	$(PIP) --editable '.[hf,plot,peers]' --requirement requirements/test.txt
	touch $@

$(VENV)/.lint: $(VENV)/.test requirements/lint.txt
	$(PIP) --requirement requirements/lint.txt
	touch $@
