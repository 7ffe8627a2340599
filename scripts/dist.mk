# The core's wheel holds for one version of Python, so it is built for each python3.N on PATH from 3.11.
# One that does not start, like a pyenv shim of a version that is off, is passed over.
PYTHONS ?= $(sort $(notdir $(wildcard $(addsuffix /python3.1[1-9],$(subst :, ,$(PATH))))))
DIST_BIN := build/dist-tools/bin

.PHONY: dist check-install

# Each wheel is built from its sdist, which proves that the sdist is whole.
dist: $(DIST_BIN)/pyproject-build
	rm -rf dist
	for package in . $(PLUGINS); do $(DIST_BIN)/pyproject-build --quiet --sdist --outdir dist $$package || exit; done
	$(DIST_BIN)/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir dist dist/kvbus_*.tar.gz
	for python in $(PYTHONS); do \
		$$python -V || continue; \
		$$python -m venv --clear build/dist-python && \
		build/dist-python/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir dist dist/kvbus-*.tar.gz \
		|| exit; done
	ls dist/kvbus-*.whl dist/kvbus_*.whl dist/*.tar.gz

# It compiles the core twice more, and fetches from PyPI. The git URL gives the last commit.
check-install: setup dist
	$(BIN)/pytest -v tests/install/check_install.py

$(DIST_BIN)/pyproject-build:
	$(PYTHON) -m venv build/dist-tools
	$(DIST_BIN)/pip install --quiet --disable-pip-version-check "build>=1.4"
