# Each target first installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m 1 '^GPU')
COMMA := ,
ADAPTER := build/pirate
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint

demo: $(VENV)/installed-demo $(ADAPTER)/adapter_config.json
	$(VENV)/bin/python examples/demo.py $(ADAPTER)

test: $(VENV)/installed-test
	.ci/system-packages
	$(VENV)/bin/python -m pytest $(if $(GPU),,--numprocesses 2 --dist worksteal) $(ARGS)

lint: $(VENV)/installed-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/installed-demo $(VENV)/installed-test: $(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet torch==2.13.0
	$(VENV)/bin/pip install --quiet --editable '.[$*$(if $(GPU),$(COMMA)cuda)]'
	touch $@

$(ADAPTER)/adapter_config.json: examples/train_adapter.py | $(VENV)/installed-demo
	$(VENV)/bin/python examples/train_adapter.py $(ADAPTER)
