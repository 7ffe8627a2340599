PYTHON ?= python3
BIN := .venv/bin
PLUGINS := $(wildcard plugins/*)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
NATIVE := CMakeLists.txt $(shell find kvbus/native -type f)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup help demo test lint format generate sanitize fuzz clean

setup: .venv/.core .venv/.plugins ## Install kvbus, its plugins and the tools into .venv

help: ## List these targets. PART picks a part of one, and ARGS is passed on to its program
	@awk -F ':.* ## ' '/^[a-z-]+:.* ## / { printf "%-20s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: setup ## Play recorded engine traffic through a real bridge
	$(BIN)/kvbus demo

# Many tests wait on real processes, so two run at once. Each process would compile the source again wherever
# PYTHONDONTWRITEBYTECODE is set, which doubles the time that it takes to start.
test: setup ## Run the tests, which need no GPU and no engine
	$(BIN)/python -m compileall -q kvbus harness $(wildcard plugins/*/kvbus_*)
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: setup ## Check the style, the layers and the types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy --strict kvbus $(wildcard plugins/*/kvbus_*) examples/toy-plugin/kvbus_toy.py

format: setup ## Format the code
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: setup ## Write the reference and the stream's schemas from the code, and the plain manifests from the Helm chart
	$(BIN)/python -m scripts.reference docs/reference/generated
	$(BIN)/python -m kvbus.stream.schemas schemas
	$(MAKE) $(MANIFESTS)
	cp $(MANIFESTS) deploy/kubernetes/

sanitize: setup ## Test the native code, and fuzz a little, under AddressSanitizer and UBSan
	scripts/sanitized -m pytest -q -p no:cacheprovider --capture=sys tests/native tests/fuzz

ROUNDS ?= 300
fuzz: setup ## Feed mutated input to everything that parses, for ROUNDS, under the sanitizers
	ROUNDS=$(ROUNDS) scripts/sanitized -m pytest -q -p no:cacheprovider --capture=sys tests/fuzz

clean: ## Remove .venv, build and dist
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

include deploy/targets.mk harness/targets.mk benchmarks/targets.mk
