PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# GPU_PYTHON may name an interpreter that already has the CUDA builds and the test tools. Then nothing is installed.
GPU ?= nvidia:0
GPU_PYTHON ?= .venv-gpu/bin/python
ON_GPU := PYTHONPATH=$(CURDIR)/service:$(CURDIR)/clients/python$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON)
GPU_PIP := .venv-gpu/bin/python -m pip --quiet --disable-pip-version-check
IMAGE_STORAGE ?= $(CURDIR)/build/containers
pinned = $(shell sed -n 's/^$(1)==//p' constraints.txt)

.PHONY: serve test test-slow test-frontends test-deploy test-image test-install test-gpu fuzz soak install lint bench bench-gpu gpu proto reference constraints

# Pass server flags with ARGS, as in: make serve ARGS="--models my-models"
# An NVIDIA card gets the CUDA builds, unless CUDA=no. They have an environment of their own, as any later install into
# .venv would put onnxruntime back over onnxruntime-gpu. The SDK is in .venv either way.
CUDA := $(if $(filter serve,$(or $(MAKECMDGOALS),serve)),$(shell sh deploy/cuda-fits.sh && echo yes))
ifeq ($(CUDA),yes)
serve: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv/.server .venv-gpu/.server)
	@exec env $(ON_GPU) -P -m tensorpier_server --example $(ARGS)
else
serve: .venv/.server
	@exec $(BIN)/tensorpier-server --example $(ARGS)
endif

# The tests of single ops run kernels that check their bounds.
test: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/tensorpier-server compile
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not (slow or deploy or image or install)" $(ARGS)

test-slow: install
	NUMBA_BOUNDSCHECK=1 $(BIN)/tensorpier-server compile
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

# The tests of what callers see, again, with three front-end processes.
BEHAVIOUR := $(addprefix tests/,abuse api computations engine sdk telemetry test_tenants.py executor/test_resident_tensors.py \
	executor/test_shutdown.py registry/test_load_parameters.py registry/test_uploads.py)
test-frontends: install
	TENSORPIER_FRONTENDS=3 $(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/api/test_frontends.py $(BEHAVIOUR) $(ARGS)

# FUZZ_SEED picks other inputs.
fuzz: install
	FUZZ_INPUTS=$${FUZZ_INPUTS:-100000} $(BIN)/pytest --numprocesses 2 --timeout 3600 -rP tests/fuzz $(ARGS)

# It needs npm, the Debian packages that .ci/run names, and micromamba, which fetches the other programs.
test-deploy: install .venv-tools/.fetched
	PATH=$(CURDIR)/.venv-tools/bin:$$PATH $(BIN)/pytest -m deploy tests/deploy $(ARGS)

# It needs micromamba.
test-install: .venv/.tests
	$(BIN)/pytest -m install tests/project/test_environments.py $(ARGS)

# It needs root, buildah and debootstrap, but no Docker engine and no image registry.
test-image: .venv/.tests
	deploy/build-with-buildah.sh $(IMAGE_STORAGE) localhost/tensorpier
	IMAGE_STORAGE=$(IMAGE_STORAGE) $(BIN)/pytest -m image tests/deploy/test_image.py -rP $(ARGS)

# An editable install leaves the source uncompiled, which each process pays for where Python may not write bytecode.
install: .venv/.tests
	$(BIN)/python -m compileall -q service clients/python
	$(BIN)/tensorpier-server compile

lint: .venv/.tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install .venv-triton/.installed .venv-mlserver/.installed .venv-text-peers/.fetched .venv-llama/.fetched
	$(BIN)/python -m benchmarks $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

test-gpu: gpu
	NUMBA_BOUNDSCHECK=1 $(ON_GPU) -m tensorpier_server compile
	TEST_DEVICES=$(GPU) $(ON_GPU) -m pytest -rs tests/gpu tests/ops/nn tests/devices/test_residents*.py $(ARGS)

bench-gpu: gpu
	$(ON_GPU) -m benchmarks.gpu --device $(GPU) $(ARGS)

# It looks for a GPU before it downloads gigabytes for one.
gpu:
	@nvidia-smi --list-gpus || { echo "This needs an NVIDIA GPU and its driver, and nvidia-smi finds none." >&2; exit 1; }
	@$(if $(filter .venv-gpu/%,$(GPU_PYTHON)),$(MAKE) --no-print-directory .venv-gpu/.installed)
	@$(ON_GPU) tests/gpu/check_setup.py $(GPU)

proto: .venv/.tests
	$(BIN)/python proto/generate.py

reference: .venv/.tests
	$(BIN)/python -m tensorpier_server.ops.reference > docs/op-reference.md

# Records the versions that are installed now. triton's must be the one that torch's CUDA build requires.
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

# Three equals signs rule out torch's +cpu build. onnxruntime and onnxruntime-gpu write the same files.
.venv-gpu/.installed: EXTRAS := [test]
.venv-gpu/.server .venv-gpu/.installed: pyproject.toml constraints.txt
	@echo "Installing the server$(if $(EXTRAS), with the test tools) and the CUDA builds, some gigabytes, into .venv-gpu ..."
	@rm -f .venv-gpu/.server .venv-gpu/.installed
	$(PYTHON) -m venv .venv-gpu
	$(GPU_PIP) install --constraint constraints.txt 'torch===$(call pinned,torch)' --editable '.$(EXTRAS)'
	$(GPU_PIP) uninstall --yes onnxruntime onnxruntime-gpu
	$(GPU_PIP) install --no-deps onnxruntime-gpu==$(call pinned,onnxruntime)
	@touch $@ .venv-gpu/.server

.venv-tools/.fetched:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge \
		docker-compose etcd grpcurl kubernetes-client kubernetes-helm kubernetes-server otel-tui
	@touch $@

.venv-llama/.fetched:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge 'llama.cpp=9222=cpu*'
	@touch $@

.venv-text-peers/.fetched: benchmarks/text-peers-requirements.txt | $(BIN)/python
	$(PIP) --upgrade --no-deps --target $(@D) --requirement $<
	@touch $@

# Each peer runs its models on the same onnxruntime as we do.
.venv-%/.installed: benchmarks/%-requirements.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement $< \
		$$(grep '^onnxruntime==' constraints.txt)
	@touch $@
