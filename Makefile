PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OUT ?= bench/out
# Those that torch 2.11 and later pin.
TRITONS ?= 3.6.0 3.7.0 3.7.1 3.8.0 3.9.0

.PHONY: demo test lint tritons card

demo: $(VENV)/.installed
	$(BIN)/kvboost-triton demo

test: $(VENV)/.ready
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Register use differs between releases, so each compiles the kernels for sm_86 and sm_90.
tritons: $(TRITONS:%=$(VENV)/triton-%)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal tests/test_machine_code.py -k "sm_86 or sm_90" $(addprefix --triton=,$(abspath $^))

# With the system's Python and no network, as in `make card PARTS="chat ttft"` or `make card TOY=1`.
card:
	$(PYTHON) -m bench card --out "$(OUT)" $(if $(PARTS),--parts $(PARTS)) $(if $(TOY),--toy)

$(VENV)/triton-%: | $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==$*

# TORCH picks a release, as in `make test TORCH=torch==2.11.0`.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.ready: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".[test]"
	touch $@
