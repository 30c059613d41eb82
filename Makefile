# Each target sets up what it needs, in .venv. Choose the interpreter with: make test PYTHON=python3.12
# By default one that has a training wheel comes first, so that both engines are there.
PYTHON ?= $(shell for limit in 13 99; do for python in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$python -c "import sys; sys.exit(not (3, 11) <= sys.version_info < (3, $$limit))" 2>/dev/null \
	&& echo $$python && exit; done; done)
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests start hundreds of processes, which should not each compile the package.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --dist worksteal
INSTALLED := pyproject.toml constraints.txt $(wildcard kernels/*.*)
PROTOC := .venv-stubs/bin/python -m grpc_tools.protoc --proto_path=proto proto/fedort/wire/federation.proto
WITH_NODE := PATH="$(abspath $(BIN)):$(abspath client/web/node_modules/.bin):$$PATH"
NPM := $(WITH_NODE) npm --prefix client/web
NODE_MODULES := client/web/node_modules/.package-lock.json
PROTOC_ES := $(WITH_NODE) .venv-stubs/bin/python -m grpc_tools.protoc --proto_path=proto/fedort/wire federation.proto \
	--es_opt=target=ts,erasable_syntax=true

.PHONY: demo test test-gpu bench lint stubs check-stubs check-install check-arm constraints

demo: $(VENV)/base
	$(BIN)/fedort demo

test: $(VENV)/dev
	$(PYTEST) -m 'not slow and not web' $(ARGS)

# End-to-end checks that start many processes: Flower, Ray, kill trials, release 1, both wheels together,
# the manual's examples, and short forms of the benchmarks.
.PHONY: test-slow
test-slow: $(VENV)/dev
	$(PYTEST) -m 'slow and not web' $(ARGS)

# The TypeScript client, under Node and in Chromium, and the server's web port. Node comes with the `web` extra.
.PHONY: test-web test-web-all lint-web
test-web: $(NODE_MODULES)
	$(NPM) test
	$(WITH_NODE) $(PYTEST) -m 'web and not exhaustive' tests/web $(ARGS)

test-web-all: $(NODE_MODULES)
	$(WITH_NODE) $(PYTEST) tests/web $(ARGS)

lint-web: $(NODE_MODULES)
	$(NPM) run lint

# The tests of PyTorch modules as models, and of `fedort import`.
# PyTorch gets an environment of its own, so that no other test has it.
.PHONY: test-torch
test-torch: .venv-torch/ready
	.venv-torch/bin/pytest tests/pytorch $(ARGS)

# 1,000 random kills of servers and clients, which must change no weight. With -j4 it takes about 15 minutes.
SOAKS := soak-fedadam soak-scaffold soak-ditto soak-scaffold-secure
.PHONY: soak $(SOAKS)
soak: $(SOAKS)
$(SOAKS): soak-%: $(VENV)/dev
	$(BIN)/python benchmarks/deployment/crashes.py $(firstword $(subst -, ,$*)) 250 $(word 2,$(subst -, ,$*))

# Windows' Python under Wine: alone, and with Linux's.
.PHONY: test-windows
test-windows:
	bash .ci/test-windows $(ARGS)

# The tests that can use a GPU, on a real one: DEVICE=cuda, the default, or webgpu. RUNTIME=cuda-training gives both
# engines. Without TF32, a GPU is held to the CPU's tolerances.
GPU := $(or $(DEVICE),cuda)
RUNTIME ?= $(firstword $(subst :, ,$(GPU)))
GRADIENTS := tests/preparation/gradients tests/preparation/passes tests/preparation/test_random_graphs.py
.PHONY: test-webgpu check-webgpu test-cuda-standin
test-gpu: export TEST_GPU := $(GPU)
test-gpu: export FEDORT_RUNTIME := $(abspath .runtimes/$(RUNTIME))
test-gpu: .runtimes/$(RUNTIME)/fedort-runtime.txt
	NVIDIA_TF32_OVERRIDE=0 $(PYTEST) $(or $(ARGS),tests/gpu tests/engine tests/cli/test_doctor.py \
		tests/algorithms/test_engines.py $(GRADIENTS))

# The same with no GPU, on the software adapter that comes with Chromium. CI runs only the few of check-webgpu.
CHROMIUM ?= /usr/lib/chromium
test-webgpu:
	LD_LIBRARY_PATH=$(CHROMIUM) VK_ICD_FILENAMES=$(CHROMIUM)/vk_swiftshader_icd.json \
		ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 $(MAKE) test-gpu DEVICE=webgpu

check-webgpu:
	$(MAKE) test-webgpu ARGS="tests/gpu tests/engine/test_engines.py -m 'gpu and not slow' -k 'not (unet or fedprox)'"

# Where CUDA's wheels place nodes and what they copy, with a stand-in for NVIDIA's libraries. It needs no GPU.
STANDIN_training := onnxruntime-training==1.19.2
STANDIN_cuda12 := onnxruntime-gpu==1.26.0
STANDIN_cuda13 := onnxruntime-gpu==1.32.0
test-cuda-standin: standin-training standin-cuda12 standin-cuda13
standin-%: $(VENV)/dev
	test -d .runtimes/$@ || $(BIN)/python -m pip install --quiet --no-deps --target .runtimes/$@ $(STANDIN_$*)
	FEDORT_RUNTIME=.runtimes/$@ $(BIN)/python -m tests.gpu.standin.build build/$@
	FEDORT_RUNTIME=$(abspath .runtimes/$@) LD_LIBRARY_PATH=$(abspath build/$@) FEDORT_GPU_CHECKS=0 \
		$(PYTEST) tests/gpu/standin $(ARGS)

.runtimes/%/fedort-runtime.txt: constraints.txt | $(VENV)/dev
	FEDORT_RUNTIME=$(@D) PIP_QUIET=1 $(if $(filter webgpu,$*),PIP_CONSTRAINT=constraints.txt) $(BIN)/fedort install $*

.PHONY: bench-web
bench-web: $(NODE_MODULES)
	$(WITH_NODE) $(BIN)/python -m benchmarks.browser $(ARGS)

# With DEVICE=cuda or DEVICE=webgpu, it compares with PyTorch on that GPU.
bench: $(VENV)/dev $(if $(DEVICE),.runtimes/$(RUNTIME)/fedort-runtime.txt)
	$(if $(DEVICE),FEDORT_RUNTIME=$(abspath .runtimes/$(RUNTIME))) $(BIN)/python -m benchmarks.speed \
		$(if $(DEVICE),--device $(DEVICE)) $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	for set in avx2 avx512dq; do $(CC) -std=gnu11 -Wall -Werror -fsyntax-only -mfma -m$$set kernels/*.c || exit 1; done

stubs: .venv-stubs/ready $(NODE_MODULES)
	$(PROTOC) --python_out=. --pyi_out=. --grpc_python_out=.
	$(PROTOC_ES) --es_out=client/web/src/gen

check-stubs: .venv-stubs/ready $(NODE_MODULES)
	rm -rf build/stubs && mkdir -p build/stubs/client/web/src/gen
	$(PROTOC_ES) --es_out=build/stubs/client/web/src/gen
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	for stub in $$(cd build/stubs && find . -type f); do diff -u $$stub build/stubs/$$stub || exit 1; done

check-install: $(VENV)/dev
	rm -rf dist && $(BIN)/python -m build --wheel
	bash .ci/check-wheel $(PYTHON) dist/*.whl

# Unlike pip, uv reads the environment markers as the other machine would.
check-arm: $(VENV)/dev
	for version in 3.11 3.12 3.13 3.14; do \
		$(BIN)/uv pip compile --quiet --python $(BIN)/python --python-version $$version --only-binary :all: \
			--python-platform aarch64-manylinux_2_28 --constraint constraints.txt pyproject.toml \
		| grep '^onnxruntime==' || exit 1; \
	done

constraints: $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(BIN)/python -m pip list --format freeze --exclude fedort --exclude pip --exclude setuptools > constraints.txt
	printf '%s\n' onnxruntime onnxruntime-ep-webgpu | $(BIN)/uv pip compile --quiet --no-deps --no-header --no-annotate - >> constraints.txt

$(VENV)/pyvenv.cfg:
	@test -n "$(PYTHON)" || { echo "fedort needs Python 3.11 or later"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/base: $(VENV)/pyvenv.cfg $(INSTALLED)
	$(PIP) --editable .
	touch $@

$(VENV)/dev: $(VENV)/pyvenv.cfg $(INSTALLED)
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/base

$(NODE_MODULES): client/web/package-lock.json | $(VENV)/dev
	$(NPM) ci --no-audit --no-fund

.venv-torch/ready: $(INSTALLED)
	$(PYTHON) -m venv .venv-torch
	grep -v '^tokenizers' constraints.txt > .venv-torch/constraints.txt  # transformers needs one before 1.0
	.venv-torch/bin/python -m pip install --quiet --constraint .venv-torch/constraints.txt --editable '.[import]' \
		hypothesis peft==0.22.0 psutil pytest torch==2.13.0 transformers==5.27.1
	touch $@

# Stubs come from the oldest gRPC that we support, since they run only on that version and newer ones.
.venv-stubs/ready:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/python -m pip install --quiet grpcio-tools==1.70.0
	touch $@
