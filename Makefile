ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif

.PHONY: demo test test-accelerator lint peers benchmarks

demo: .venv/installed
	$(BIN)/defend train quickstart

test: .venv/installed
	$(BIN)/pytest

# The attacks, objectives and certificates again, on a simulated GPU or on a real one.
ACCELERATOR ?= sim
test-accelerator: .venv/installed
	$(BIN)/pytest --accelerator $(ACCELERATOR)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The libraries that benchmarks/ compares with. Some pin old dependencies, hence --no-deps.
peers: .venv/installed
	$(BIN)/pip install scipy foolbox adversarial-robustness-toolbox
	$(BIN)/pip install --no-deps torchattacks adv-lib pyautoattack

# The tests and then every benchmark, on a GPU when there is one.
benchmarks: test peers
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	$(PYTHON) -c "open('$@', 'w')"
