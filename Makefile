PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
RUNTIMES := .peers/runtimes
CLIENTS := .peers/clients
WRITERS := .peers/writers

.PHONY: demo test test-wheel test-runtimes test-clients test-writers lint benchmark gpu-check

demo: .venv/installed
	$(BIN)/llama-export export $(MODEL) -o artifacts/demo-cpu --target cpu
	$(BIN)/llama-export verify artifacts/demo-cpu
	$(BIN)/llama-export run artifacts/demo-cpu "Why is the sky blue?" --max-new-tokens 64
	$(BIN)/llama-export profile artifacts/demo-cpu
	$(BIN)/llama-export export $(MODEL) -o artifacts/demo-tensorrt --target tensorrt
	$(BIN)/llama-export verify artifacts/demo-tensorrt

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-wheel:
	PYTHON=$(PYTHON) MODEL=$(MODEL) tests/plain_install.sh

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
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps onnxruntime-genai
	touch $@

# optimum needs transformers 4. The install scripts under transformers.js only fetch GPU libraries.
$(RUNTIMES)/installed: constraints.txt
	$(PYTHON) -m venv $(RUNTIMES)/venv
	$(RUNTIMES)/venv/bin/pip install --quiet --constraint constraints.txt "optimum-onnx[onnxruntime]"
	npm install --prefix $(RUNTIMES) --ignore-scripts --no-audit --no-fund @huggingface/transformers@4.3.2
	touch $@

$(CLIENTS)/installed: tests/serve/clients/requirements.txt constraints.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

$(WRITERS)/installed: tests/writers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(WRITERS)
	$(WRITERS)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@
