# Every target sets up .venv for itself.
# TORCH is a requirement to install before the rest, as in `make test TORCH=torch==2.13.0`.
# Without an NVIDIA GPU it defaults to that release; `make test TORCH=` leaves the choice to pip.

PYTHON ?= python3
TORCH ?= $(if $(shell command -v nvidia-smi),,torch==2.13.0)
BIN := .venv/bin
# Each lower bound in pyproject.toml, as an exact version.
WANTED_oldest = $(shell grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/')
WANTED_newest = --upgrade --upgrade-strategy eager
QUANTIZED_TESTS = tests/formats/test_pickled.py tests/integrations/test_formats.py $(wildcard tests/quantization/test_triton*.py)

.PHONY: demo test test-quantized test-oldest test-newest lint
.PHONY: install-transformers install-dev install-oldest install-newest

demo: install-transformers
	$(BIN)/headrace run HuggingFaceTB/SmolLM2-1.7B-Instruct "Explain how a water mill works." --ram 1GB

test: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 tests --ignore tests/gpu
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 tests/gpu

# Apart from the rest, since peft and transformers behave differently once these are installed.
test-quantized: install-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/quantized torchao optimum-quanto bitsandbytes ninja triton
	PYTHONPATH=.venv/quantized HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(QUANTIZED_TESTS)

# The two ends of what pyproject.toml admits. Each has an environment of its own, and ignores TORCH.
test-oldest test-newest: test-%: install-%
	OMP_NUM_THREADS=1 .venv/$*/bin/pytest -n 2 tests --ignore tests/gpu
	OMP_NUM_THREADS=1 .venv/$*/bin/pytest -n 2 tests/gpu

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These run every time, so that a new TORCH or pyproject.toml takes effect. pip is quick when it has nothing to do.
install-transformers install-dev: install-%: $(BIN)/pip
	$(if $(TORCH),$(BIN)/pip install --quiet '$(TORCH)')
	$(BIN)/pip install --quiet -e '.[$*]'

install-oldest install-newest: install-%:
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet $(WANTED_$*) -e '.[dev]'

$(BIN)/pip:
	$(PYTHON) -m venv .venv
