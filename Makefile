PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test gpu format

demo: .venv/demo-ready
	$(BIN)/stitchrl demo

test: .venv/test-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q -n 2

gpu: .venv/test-ready
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(BIN)/pytest -q tests/test_capture.py
	$(BIN)/python benchmarks/speed.py $(if $(PEER),--peer $(PEER)) --device cuda --only iql dt edt-paper edt-action

format: .venv/test-ready
	$(BIN)/ruff check --fix --exit-zero
	$(BIN)/ruff format

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/test-ready: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/demo-ready
