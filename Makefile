# Every target sets up .venv for itself.
# TORCH is a requirement to install with the rest, as in `make test TORCH=torch==2.13.0`.
# Without an NVIDIA GPU it defaults to that release; `make test TORCH=` leaves the choice to pip.

PYTHON ?= python3
TORCH ?= $(if $(shell command -v nvidia-smi),,torch==2.13.0)
BIN := .venv/bin
# Each lower bound in pyproject.toml, as an exact version.
WANTED_oldest = $(shell grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/')
WANTED_newest = --upgrade --upgrade-strategy eager
QUANTIZED_TESTS = tests/formats/test_pickled.py tests/integrations/test_formats.py tests/integrations/test_loader.py
QUANTIZED_TESTS += $(wildcard tests/quantization/test_triton*.py)
WRITERS = compressed-tensors comfy-kitchen autoawq==0.2.7.post3 'auto-gptq; python_version < "3.12"' nvidia-modelopt optimum-quanto
WRITERS += loguru omegaconf antlr4-python3-runtime==4.9.3 'pulp<4' scipy nvidia-ml-py ninja
WINDOWS_TESTS ?= @tests/windows/tests.txt

.PHONY: demo test test-quantized test-random test-writers test-gguf test-windows test-oldest test-newest lint
.PHONY: install-transformers install-dev install-oldest install-newest

demo: install-transformers
	$(BIN)/headrace run HuggingFaceTB/SmolLM2-1.7B-Instruct "Explain how a water mill works." --ram 1GB

# The small machine's tests count the whole process's memory, so they get a process that no other test has used.
SMALL_MACHINE = tests/runtime/test_small_machine.py
define run-tests
OMP_NUM_THREADS=1 $(1)/pytest -n 2 tests --ignore tests/gpu --ignore $(SMALL_MACHINE)
OMP_NUM_THREADS=1 $(1)/pytest $(SMALL_MACHINE)
OMP_NUM_THREADS=1 $(1)/pytest -n 2 tests/gpu
endef

test: install-dev
	$(call run-tests,$(BIN))

# Apart from the rest, since peft and transformers behave differently once these are installed.
test-quantized: install-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/quantized torchao optimum-quanto bitsandbytes ninja triton
	PYTHONPATH=.venv/quantized HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(QUANTIZED_TESTS)

test-random: install-dev
	HEADRACE_SEQUENCES=2000 OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 tests/runtime/test_random_use.py

# Each quantization scheme against the program that writes it. peft fails to import beside some of these.
test-writers: install-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/writers $(WRITERS)
	PYTHONPATH=.venv/writers HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest tests/quantization/test_writers.py

# llama.cpp's converter on models of streaming size, and its tokenizers' test vectors. LLAMA_CPP is its source folder.
test-gguf: install-dev
	$(BIN)/python tests/gguf_files/make.py $(LLAMA_CPP) --wide --out .venv/gguf
	HEADRACE_WIDE_GGUF=.venv/gguf LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest tests/integrations/test_gguf_*.py

# The Windows builds of Python and torch, under Wine. WINDOWS_TESTS=FILE chooses other tests.
test-windows:
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 tests/windows/wine.sh -u -m pytest -rfEs $(WINDOWS_TESTS)

# The two ends of what pyproject.toml admits. Each has an environment of its own, and ignores TORCH.
test-oldest test-newest: test-%: install-%
	$(call run-tests,.venv/$*/bin)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These run every time, so that a new TORCH or pyproject.toml takes effect. pip is quick when it has nothing to do.
install-transformers install-dev: install-%: $(BIN)/pip
	$(BIN)/pip install --quiet $(if $(TORCH),'$(TORCH)') -e '.[$*]'

install-oldest install-newest: install-%:
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet $(WANTED_$*) -e '.[dev]'

$(BIN)/pip:
	$(PYTHON) -m venv .venv
