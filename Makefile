# Each target first sets up .venv with the package, its extras and its native libraries.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
OLD_TRITON := .venv/triton-3.6
FLOORS := .venv/floors
PYTEST := -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: bench test test-old-triton test-floors test-aarch64 lint

bench: $(READY)
	$(BIN)/fastcrop bench --quick

test: $(READY)
	$(BIN)/python $(PYTEST)

# The oldest Triton that we support, beside the one that torch brought.
test-old-triton: $(READY) $(OLD_TRITON)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(BIN)/python $(PYTEST) -m triton

# The oldest release of every dependency that pyproject.toml admits, in an environment of their own.
test-floors: $(FLOORS)/ready
	PYTHONPATH=$(CURDIR) $(FLOORS)/bin/python $(PYTEST)

# The C++ operators under qemu. It needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(READY)
	$(BIN)/python -m pytest -p tests.aarch64 tests/ops -k "cpu and not cuda and not triton"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(READY): pyproject.toml setup.py $(wildcard csrc/*/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[train,dev]"
	touch $@

$(OLD_TRITON): | $(READY)
	$(BIN)/pip install --no-deps --target $@ "triton==3.6.*"

$(FLOORS)/ready: pyproject.toml | $(READY)
	$(BIN)/pip install uv
	$(BIN)/uv venv --clear --seed --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip compile pyproject.toml --extra train --extra heic --extra onnx --python $(FLOORS) \
		--resolution lowest-direct --quiet --output-file $(FLOORS)/versions.txt
	$(BIN)/uv pip install --requirement pyproject.toml --extra train --extra test --python $(FLOORS) \
		--constraint $(FLOORS)/versions.txt
	touch $@
