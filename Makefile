PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= build/lowest
WITHOUT := $(if $(shell command -v chromium),,-m "not browser")

.PHONY: demo test test-lowest lint benchmark

demo: $(VENV)/.has-gym
	$(BIN)/replaystore demo

test: $(VENV)/.has-test
	$(if $(WITHOUT),@echo "Chromium is not on PATH: leaving out the tests that need a browser.")
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(WITHOUT) $(ARGS)

# The same tests, in a second environment that has every user-facing requirement at its lower bound.
test-lowest: $(LOWEST)/.has-test
	$(MAKE) test VENV=$(LOWEST)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# d3rlpy pins an old Gymnasium, so it comes without its requirements, which the extra lists instead.
benchmark: $(VENV)/.has-benchmark
	$(BIN)/pip install -q --no-deps d3rlpy
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# The bounds are overrides, so that no test tool can raise one. torch has no bound, and is left to pip.
$(LOWEST)/.has-test: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	echo torch > $(LOWEST)/excluded.txt
	$(LOWEST)/bin/uv pip compile -q --system-certs --python $(LOWEST) --excludes $(LOWEST)/excluded.txt \
		--resolution lowest-direct --no-deps --extra all pyproject.toml > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/uv pip install -q --system-certs --python $(LOWEST) --excludes $(LOWEST)/excluded.txt \
		--overrides $(LOWEST)/bounds.txt -e ".[test]"
	$(LOWEST)/bin/pip install -q $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	touch $@
