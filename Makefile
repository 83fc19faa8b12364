PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: serve test install lint bench proto reference constraints

# Pass server flags with ARGS, as in: make serve ARGS="--models my-models"
serve: .venv/.server
	@exec $(BIN)/tensorpier-server --example $(ARGS)

# The tests of single ops run kernels that check their bounds.
test: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/tensorpier-server compile
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

install: .venv/.tests
	$(BIN)/tensorpier-server compile

lint: .venv/.tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install .venv-triton/.installed .venv-mlserver/.installed
	$(BIN)/python -m benchmarks $(ARGS)

proto: .venv/.tests
	$(BIN)/python proto/generate.py

reference: .venv/.tests
	$(BIN)/python -m tensorpier_server.ops.reference > docs/op-reference.md

# Records the versions that are installed now.
constraints: .venv/.tests
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the server into .venv ..."
	@$(PIP) --editable .
	@touch $@

.venv/.tests: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing the server and the test tools into .venv ..."
	@$(PIP) --editable '.[test]'
	@touch $@ .venv/.server

# Each peer runs its models on the same onnxruntime as we do.
.venv-%/.installed: benchmarks/%-requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement $< \
		$$(grep '^onnxruntime==' constraints.txt)
	@touch $@
