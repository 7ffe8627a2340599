PYTHON ?= python3
BIN := .venv/bin
PLUGINS := $(wildcard plugins/*)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
NATIVE := CMakeLists.txt $(shell find kvbus/native -type f)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test lint format schemas sanitize clean

setup: .venv/.core .venv/.plugins

demo: setup
	$(BIN)/kvbus demo

# Many tests wait on real processes, so two run at once.
test: setup
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy --strict kvbus $(wildcard plugins/*/kvbus_*) examples/toy-plugin/kvbus_toy.py

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schemas: setup
	$(BIN)/python -m kvbus.stream.schemas schemas

# The tests of the native code, and a little fuzzing, under AddressSanitizer and UBSan.
sanitize: setup
	scripts/sanitized -m pytest -q -p no:cacheprovider --capture=sys tests/native tests/fuzz

clean:
	rm -rf .venv build dist

.venv/.requirements: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -r requirements-dev.txt
	touch $@

.venv/.core: .venv/.requirements pyproject.toml $(NATIVE)
	$(INSTALL) --no-build-isolation --no-deps --config-settings=build-dir=build/native -e .
	touch $@

.venv/.plugins: .venv/.requirements $(PLUGINS:%=%/pyproject.toml)
	$(INSTALL) --no-build-isolation --no-deps $(PLUGINS:%=-e %)
	touch $@

# Targets that need more than .venv: benchmarks, and runs against real engines.
-include $(wildcard */*.mk tests/*/*.mk plugins/*/*.mk)
