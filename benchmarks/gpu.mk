.PHONY: gpu gpu-wheels gpu-rehearsal

# The version of the GPU machine's Python. That one has CuPy and NumPy, and the machine a C++ compiler and CMake.
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS := build/gpu-wheels
# Whatever the core and the plugins need, to build and to run.
GPU_NEEDS = pytest pytest-timeout hypothesis $(filter-out kvbus% numpy,$(shell $(PYTHON) -c 'import re, sys, tomllib; \
	files = [tomllib.load(open(path, "rb")) for path in sys.argv[1:]]; \
	needs = sum((file["project"]["dependencies"] + file["build-system"]["requires"] for file in files), []); \
	print(*{re.match("[A-Za-z0-9_-]+", need)[0] for need in needs})' pyproject.toml $(PLUGINS:%=%/pyproject.toml)))
GPU_TESTS := tests/consumer/cuda tests/native/test_index.py tests/consumer/test_batch.py
GPU_PLATFORMS := manylinux2014 manylinux_2_26 manylinux_2_27 manylinux_2_28
# A safe path, so that every process imports the built package and not its source.
GPU_RUN := PYTHONUNBUFFERED=1 PYTHONSAFEPATH=1 PYTHONPATH=$(CURDIR)/build/gpu/kvbus:$(CURDIR)/build/gpu/needs:$(CURDIR) $(PYTHON)
GPU_INSTALL := $(GPU_RUN) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile

# Needs the network, so it is run before the tree is copied to the GPU machine.
gpu-wheels:
	rm -rf $(GPU_WHEELS)
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --dest $(GPU_WHEELS) -c requirements-dev.txt \
		--only-binary=:all: --python-version $(GPU_PYTHON_VERSION) $(GPU_PLATFORMS:%=--platform %_x86_64) $(GPU_NEEDS)

build/gpu/.built: $(wildcard $(GPU_WHEELS)/*) $(NATIVE) pyproject.toml $(shell find kvbus plugins -name '*.py' -o -name '*.cu')
	@test -d $(GPU_WHEELS) || { echo "$(GPU_WHEELS) is missing; run 'make gpu-wheels' where there is a network"; exit 1; }
	rm -rf build/gpu
	$(GPU_INSTALL) --target build/gpu/needs $(GPU_WHEELS)/*.whl
	$(GPU_INSTALL) --target build/gpu/kvbus --no-build-isolation . $(PLUGINS:%=./%)
	touch $@

# The first line fails where the tests would only skip.
gpu: build/gpu/.built
	$(GPU_RUN) -m benchmarks.gpu --check
	$(GPU_RUN) -m pytest -q -rs -m gpu $(GPU_TESTS)
	$(GPU_RUN) -m benchmarks.gpu $(TRACE)

gpu-rehearsal: build/gpu/.built
	$(GPU_RUN) -m pytest -q -k stand-in $(GPU_TESTS)
	$(GPU_RUN) -m benchmarks.gpu --stand-in $(TRACE)
