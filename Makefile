PYTHON ?= python$(shell cat .python-version)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
RUNTIMES := .peers/runtimes
CLIENTS := .peers/clients
WRITERS := .peers/writers
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE  # uv leaves compiling to the first import, and every later one would repeat it
INSTALL := $(BIN)/uv pip install --quiet --constraint constraints.txt --python

.PHONY: demo test test-slow test-wheel test-runtimes test-clients test-writers lint benchmark gpu-check

demo: .venv/installed
	$(BIN)/llama-export export $(MODEL) -o artifacts/demo-cpu --target cpu
	$(BIN)/llama-export verify artifacts/demo-cpu
	$(BIN)/llama-export run artifacts/demo-cpu "Why is the sky blue?" --max-new-tokens 64
	$(BIN)/llama-export profile artifacts/demo-cpu
	$(BIN)/llama-export export $(MODEL) -o artifacts/demo-tensorrt --target tensorrt
	$(BIN)/llama-export verify artifacts/demo-tensorrt

test: .venv/installed
	$(PYTEST) -m "not slow"

test-slow: .venv/installed
	$(PYTEST) -m slow

test-wheel: .venv/installed
	MODEL=$(MODEL) tests/plain_install.sh

test-runtimes: .venv/installed $(RUNTIMES)/installed
	LLAMA_EXPORT_RUNTIMES=$(RUNTIMES) $(BIN)/pytest tests/package/other_runtimes.py

test-clients: .venv/installed $(CLIENTS)/installed
	CLIENTS_PYTHON=$(CLIENTS)/bin/python $(BIN)/pytest tests/serve/check_clients.py

test-writers: .venv/installed $(WRITERS)/installed
	WRITERS_PYTHON=$(WRITERS)/bin/python $(BIN)/pytest tests/writers/check_writers.py

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.compare

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check

# GenAI asks for onnxruntime, which would overwrite onnxruntime-gpu. It runs on either.
.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) .venv --editable ".[dev]"
	$(INSTALL) .venv --no-deps onnxruntime-genai
	touch $@

# optimum needs transformers 4. The install scripts under transformers.js only fetch GPU libraries.
$(RUNTIMES)/installed: .venv/installed
	$(BIN)/python -m venv --clear $(RUNTIMES)/venv
	$(INSTALL) $(RUNTIMES)/venv "optimum-onnx[onnxruntime]"
	npm install --prefix $(RUNTIMES) --ignore-scripts --no-audit --no-fund @huggingface/transformers@4.4.0
	touch $@

$(CLIENTS)/installed: tests/serve/clients/requirements.txt .venv/installed
	$(BIN)/python -m venv --clear $(CLIENTS)
	$(INSTALL) $(CLIENTS) --requirement $<
	touch $@

# llm-compressor needs an earlier PyTorch than ours.
$(WRITERS)/installed: tests/writers/requirements.txt .venv/installed
	$(BIN)/python -m venv --clear $(WRITERS)
	$(BIN)/uv pip install --quiet --python $(WRITERS) --requirement $<
	touch $@
