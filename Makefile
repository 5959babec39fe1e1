UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
# uv installs no bytecode, and without a cache of it every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE
# Wheels only, so that nothing is compiled. MetaDrive's progressbar has no wheel, and is plain Python.
INSTALL := $(UV) pip install -q --python .venv --only-binary :all: --no-binary progressbar -c constraints.txt

.PHONY: demo test test-slow gpu format pins

demo: .venv/demo-ready
	$(BIN)/stitchrl demo

test: .venv/test-ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/test-ready
	$(BIN)/pytest -q -n 2 -m slow

gpu: .venv/test-ready
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(BIN)/pytest -q tests/test_capture.py
	$(BIN)/python benchmarks/speed/speed.py $(if $(PEER),--peer $(PEER)) --device cuda --only iql dt edt-paper edt-action

format: .venv/test-ready
	$(BIN)/ruff check --fix --exit-zero
	$(BIN)/ruff format

pins: | $(UV)
	$(UV) pip compile -q pyproject.toml --extra dev --upgrade --no-annotate --custom-compile-command "make pins" -o constraints.txt

# From outside the checkout, because pyenv refuses to run here until it has the Python of .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install -q --only-binary :all: uv

# uv finds that Python, or downloads it.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv -q --clear

.venv/demo-ready: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) -e .
	touch $@

.venv/test-ready: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/demo-ready
