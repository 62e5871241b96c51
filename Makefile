PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= build/lowest
LEROBOT ?= build/lerobot
LEROBOT21 ?= build/lerobot-v2.1
CORE := $(addprefix tests/,dataset recording sampling stats storage views test_format_1.py test_format_2.py test_returns.py) \
	--ignore tests/storage/durability --ignore tests/storage/sources/remote
WITHOUT := $(if $(shell command -v chromium),,-m "not browser")

.PHONY: demo test test-core test-lowest test-lerobot lint benchmark

demo: $(VENV)/.has-gym
	$(BIN)/replaystore demo

test: $(VENV)/.has-d3rlpy
	$(if $(WITHOUT),@echo "Chromium is not on PATH: leaving out the tests that need a browser.")
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(WITHOUT) $(ARGS)

# Storing, sampling and statistics. It leaves out formats, servers, crashes, torch and the docs.
test-core: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(CORE) $(ARGS)

# All the tests, in a second environment that has every user-facing requirement at its lower bound.
test-lowest: $(LOWEST)/.has-test
	$(MAKE) test VENV=$(LOWEST)

# LeRobot itself loads our exports. Set LEROBOT and LEROBOT21 to use environments that you already have.
test-lerobot: $(VENV)/.has-test | $(LEROBOT)/bin/lerobot-train $(LEROBOT21)/bin/lerobot-train
	LEROBOT=$(abspath $(LEROBOT)) LEROBOT21=$(abspath $(LEROBOT21)) $(BIN)/pytest -q tests/lerobot/check.py $(ARGS)

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.has-benchmark $(VENV)/.has-d3rlpy | $(LEROBOT)/bin/lerobot-train
	LEROBOT_PYTHON=$(abspath $(LEROBOT))/bin/python $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# d3rlpy pins an old Gymnasium, so it comes without its requirements, which the test extra lists instead.
$(VENV)/.has-d3rlpy: $(VENV)/.has-test
	$(BIN)/pip install -q --no-deps 'd3rlpy>=2.8'
	touch $@

# From conda-forge, whose torchcodec comes with FFmpeg, and whose torch needs no CUDA.
$(LEROBOT)/bin/lerobot-train:
	micromamba create -q -y -p $(abspath $(LEROBOT)) -c conda-forge \
		python=3.12 pytorch-cpu 'torchcodec=*=cpu*' 'torchvision=*=cpu*' pip
	$(LEROBOT)/bin/pip install -q 'lerobot[dataset]==0.7.1'

# The last release that reads v2.1. It borrows torch from the other environment.
$(LEROBOT21)/bin/lerobot-train: | $(LEROBOT)/bin/lerobot-train
	$(LEROBOT)/bin/python -m venv --system-site-packages $(LEROBOT21)
	$(LEROBOT21)/bin/pip install -q datasets==3.6.0 'huggingface_hub<1' jsonlines deepdiff
	$(LEROBOT21)/bin/pip install -q --no-deps lerobot==0.3.3

# The bounds are overrides, so that no test tool can raise one. torch has no bound, and is left to pip.
# Minari writes test files, and from 0.6 on it needs a newer pyarrow than we do.
$(LOWEST)/.has-test: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install -q uv
	echo torch > $(LOWEST)/excluded.txt
	$(LOWEST)/bin/uv pip compile -q --system-certs --python $(LOWEST) --excludes $(LOWEST)/excluded.txt \
		--resolution lowest-direct --no-deps --extra all pyproject.toml > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/uv pip install -q --system-certs --python $(LOWEST) --excludes $(LOWEST)/excluded.txt \
		--overrides $(LOWEST)/bounds.txt -e ".[test]" 'minari<0.6'
	$(LOWEST)/bin/pip install -q $$(grep -o 'torch==[0-9.]*' pyproject.toml)
	touch $@
