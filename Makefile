PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Builds libllama alone, in a third of the time. CMAKE_ARGS of your own (CUDA, Metal) are kept.
LIBRARY_ONLY := -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/libllama-only.cmake'
# An editable install comes uncompiled, and the tests start hundreds of processes from it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo example test lint wheel-check

install: .venv/engine-installed

demo: .venv/serve-installed
	$(BIN)/ttft fix

example: install
	@$(INSTALL) --editable '.[example]'
	$(BIN)/python -m examples.rag_chat

# Most tests wait on sockets, and so run side by side. These need every core: they run a model, or
# many doctors at once, which would rightly report a starved server's delays.
ALONE := tests/engine tests/cluster tests/runs/test_doctor_field.py
test: lint
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(addprefix --ignore ,$(ALONE))
	$(BIN)/pytest $(ALONE)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/dev-installed
	$(BIN)/python -m scripts.check_wheel

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "ttft needs Python 3.11 or later. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/serve-installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing ttft and its Python dependencies into .venv."
	@$(INSTALL) --editable '.[serve]'
	@$(BIN)/python -m compileall -q src
	@touch $@

.venv/engine-installed: .venv/serve-installed
	@$(BIN)/python -c 'import llama_cpp' 2>/dev/null || command -v $(firstword $(CXX)) >/dev/null || { \
		echo "llama.cpp needs a C++ compiler, and '$(CXX)' was not found. Install one:"; \
		echo "  Debian, Ubuntu: sudo apt install build-essential"; \
		echo "  Fedora: sudo dnf install gcc-c++      macOS: xcode-select --install"; \
		echo "Without it, $(BIN)/ttft still works, and serves Llama and Qwen models on a CPU."; exit 1; }
	@echo "Compiling llama.cpp for this machine, unless pip has it cached: about 3 minutes on 2 cores."
	@CMAKE_ARGS="$(LIBRARY_ONLY) $(CMAKE_ARGS)" $(BIN)/python scripts/with_heartbeat.py $(INSTALL) --editable '.[engine]'
	@touch $@
	@echo "Installed: $(BIN)/ttft"

.venv/dev-installed: .venv/engine-installed
	@echo "Installing the test tools."
	@$(INSTALL) --editable '.[example,otel,ray,tokenizer,dev]'
	@touch $@
