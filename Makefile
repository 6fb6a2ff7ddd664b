# Each target sets up what it needs in .venv, with the CUDA back end if the machine has an NVIDIA GPU.
PYTHON ?= python3
BIN := .venv/bin
EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake src python -type f -not -name '*.pyc')

export ORTMLX_CUDA ?= $(if $(filter cuda,$(EXTRA)),ON,OFF)
export ORT_DISABLE_TELEMETRY := 1

# The hub client's connection code overflows on a timeout of more than 24 days.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell echo $$(($(HF_HUB_ETAG_TIMEOUT) < 86400 ? $(HF_HUB_ETAG_TIMEOUT) : 86400)))
endif

.PHONY: demo test test-full bench lint
.SECONDARY:

demo: .venv/provider .venv/group-demo
	$(BIN)/python examples/rank_sentences.py

test: .venv/provider .venv/group-test
	$(BIN)/pytest -q -n auto

test-full: .venv/provider .venv/group-test
	$(BIN)/pytest -q -m ''

bench: .venv/provider .venv/group-test
	$(BIN)/python benchmarks/compare.py

lint: .venv/provider .venv/group-lint
	PATH="$(CURDIR)/$(BIN):$$PATH" tools/lint.sh

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.venv/group-%: pyproject.toml .venv/ready
	$(BIN)/pip install --quiet --group $*
	touch $@

.venv/provider: $(SOURCES) .venv/ready
	$(BIN)/pip install '.[$(EXTRA)]'
	touch $@
