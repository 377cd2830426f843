PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow lint bench test-gpu bench-gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m slow

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict opgraph

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/quantized.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/jit.py

# These two install nothing, so that they work offline: PYTHON must have the packages. See docs/gpu.md.
test-gpu bench-gpu: export PYTHONPATH = $(CURDIR)
test-gpu: export OPGRAPH_TEST_GPU = 1
test-gpu: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
test-gpu: export PYTEST_PLUGINS = opgraph.testing.pytest_plugin
test-gpu:
	$(PYTHON) -m pytest -q
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(PYTHON) -m pytest -q tests/gpu/test_tuned_kernels.py || exit 1; \
	done

bench-gpu:
	$(PYTHON) benchmarks/gpu.py
