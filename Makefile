# Each target first sets up .venv with the package, its extras and its native libraries.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
OLD_TRITON := .venv/triton-3.6

.PHONY: bench test test-old-triton lint

bench: $(READY)
	$(BIN)/fastcrop bench --quick

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The oldest Triton that we support, beside the one that torch brought.
test-old-triton: $(READY) $(OLD_TRITON)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m triton

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml setup.py $(wildcard csrc/*/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[train,dev]"
	touch $@

$(OLD_TRITON): | $(READY)
	$(BIN)/pip install --no-deps --target $@ "triton==3.6.*"
