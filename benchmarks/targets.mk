.PHONY: bench bench-proxy bench-policies gpu gpu-wheels

PEER_ROUTERS := build/vllm-router/.installed build/smg/.installed
# Each runs in a network namespace, so that its fixed ports are free and no peer can be reached from outside.
BENCH := PYTHONPATH=tests $(ISOLATED) $(BIN)/python -m

# What each PART of `make bench` needs. A part is a module of this folder, unless it is SGLang's tap.
BENCH_PART := $(or $(PART),peer)
BENCH_NEEDS_peer := build/dynamo/.installed build/nats/.found
BENCH_NEEDS_picker := $(ENVOY)
BENCH_NEEDS_replay := build/dynamo/.replay
BENCH_NEEDS_routers := $(PEER_ROUTERS) build/dynamo-mocker/.installed
BENCH_NEEDS_vllm_tap := $(VLLM_CPU)/bin/vllm build/vllm-$(RELEASE)/vllm $(VLLM_TAP)
BENCH_NEEDS_sglang_tap := $(SGLANG_RECORDER_NEEDS)

bench: setup $(BENCH_NEEDS_$(BENCH_PART))
bench: ## The index beside Dynamo's, or PART: curve, report_memory, proxy.report_cost, proxy.large_fleet, routers, picker, replay, hand_off, pauses, page_size, vllm_tap, sglang_tap, trtllm_ingest
ifeq ($(PART),sglang_tap)
	$(call sglang_recorder,--time)
else ifeq ($(PART),vllm_tap)
	VLLM_PLUGINS= PYTHONPATH=build/vllm-$(RELEASE):$(dir $(VLLM_TAP)) $(ISOLATED) $(VLLM_CPU)/bin/python -m benchmarks.vllm_tap
else
	$(BENCH) benchmarks.$(BENCH_PART) $(TRACE) $(OTHER_TRACE) $(ARGS)
endif

bench-proxy: setup $(PEER_ROUTERS) $(call for_parts,vllm,$(VLLM)) ## The router's cost as a proxy, beside vllm-router's and smg's. PART: simulated, vllm
	$(call for_parts,simulated,$(BENCH) benchmarks.proxy $(ARGS))
	$(call for_parts,vllm,$(BENCH) benchmarks.proxy.long_chat $(ARGS))

bench-policies: setup ## The routing policies in simulation, on TRACE and OTHER_TRACE
	$(BIN)/python -m benchmarks.policies $(TRACE) $(OTHER_TRACE)

# The version of the GPU machine's Python. That one has CuPy and NumPy, and the machine a C++ compiler and CMake.
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS := build/gpu-wheels
# Whatever the core and the plugins need, to build and to run.
GPU_NEEDS = pytest pytest-timeout anyio hypothesis $(filter-out kvbus% numpy,$(shell $(PYTHON) -c 'import re, sys, tomllib; \
	files = [tomllib.load(open(path, "rb")) for path in sys.argv[1:]]; \
	needs = sum((file["project"]["dependencies"] + file["project"]["optional-dependencies"].get("bridge", []) + file["build-system"]["requires"] for file in files), []); \
	print(*{re.match("[A-Za-z0-9_-]+", need)[0] for need in needs})' pyproject.toml $(PLUGINS:%=%/pyproject.toml)))
GPU_TESTS := tests/consumer/cuda tests/native/test_index.py tests/consumer/test_batch.py
GPU_PLATFORMS := manylinux2014 manylinux_2_26 manylinux_2_27 manylinux_2_28
# A safe path, so that every process imports the built package and not its source.
GPU_RUN := PYTHONUNBUFFERED=1 PYTHONSAFEPATH=1 PYTHONPATH=$(CURDIR)/build/gpu/kvbus:$(CURDIR)/build/gpu/needs:$(CURDIR) $(PYTHON)
GPU_INSTALL := $(GPU_RUN) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile

# The check fails where the tests would only skip.
gpu: build/gpu/.built ## Test and measure the CUDA index, offline. With STAND_IN=1 it needs no GPU
ifdef STAND_IN
	$(GPU_RUN) -m pytest -q -k stand-in $(GPU_TESTS)
	$(GPU_RUN) -m benchmarks.gpu --stand-in $(TRACE)
else
	$(GPU_RUN) -m benchmarks.gpu --check
	$(GPU_RUN) -m pytest -q -rs -m gpu $(GPU_TESTS)
	$(GPU_RUN) -m benchmarks.gpu $(TRACE)
endif

gpu-wheels: ## Download what `make gpu` needs, before the tree is copied to the GPU's machine
	rm -rf $(GPU_WHEELS)
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --dest $(GPU_WHEELS) -c requirements-dev.txt \
		--only-binary=:all: --python-version $(GPU_PYTHON_VERSION) $(GPU_PLATFORMS:%=--platform %_x86_64) $(GPU_NEEDS)

# The rest installs what those need.

build/gpu/.built: $(wildcard $(GPU_WHEELS)/*) $(NATIVE) pyproject.toml $(shell find kvbus plugins -name '*.py' -o -name '*.cu')
	@test -d $(GPU_WHEELS) || { echo "$(GPU_WHEELS) is missing; run 'make gpu-wheels' where there is a network"; exit 1; }
	rm -rf build/gpu
	$(GPU_INSTALL) --target build/gpu/needs $(GPU_WHEELS)/*.whl
	$(GPU_INSTALL) --target build/gpu/kvbus --no-build-isolation . $(PLUGINS:%=./%)
	touch $@

# Each peer is apart from our own dependencies.
PEER_vllm-router := vllm-router==0.1.17
PEER_smg := smg==1.13.0
$(PEER_ROUTERS): build/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check $(PEER_$*)
	touch $@

# Its mock engines and its frontend. A plain install of ai-dynamo fails on aisimulate, which PyPI has only as a stub.
build/dynamo-mocker/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check ai-dynamo-runtime==1.6.1 aiohttp 'kubernetes<33' msgspec numpy \
		prometheus-client pyzmq 'redis<9' tqdm transformers uvloop zstandard
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-deps ai-dynamo==1.6.1
	touch $@

build/dynamo/.installed: | setup
	$(INSTALL) --target $(@D) ai-dynamo-runtime==1.6.1
	touch $@

# Its replay needs none of the package's many dependencies.
build/dynamo/.replay: build/dynamo/.installed
	$(INSTALL) --target build/dynamo-replay --no-deps ai-dynamo==1.6.1
	touch $@

# It may have to be fetched, which cannot be done in the namespace.
build/nats/.found: | setup
	$(BIN)/python -c "from harness.nats import find_nats_server; find_nats_server()"
	touch $@
