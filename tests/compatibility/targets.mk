.PHONY: check-compatibility record-release

# Each folder is named after its release's commit.
RELEASES := $(notdir $(wildcard tests/compatibility/releases/*))

# Each release's real programs beside today's. It needs git history, compiles each once, and fetches from PyPI.
check-compatibility: setup $(RELEASES:%=build/releases/%/.installed)
	$(BIN)/pytest -v tests/compatibility/check_mixed.py

# Writes the data files of the release RELEASE. The release's own tests/support comes first on the path, as
# today's may import modules that the release lacks.
record-release: $(RELEASE:%=build/releases/%/.installed)
	$(if $(RELEASE),,$(error give the release's commit, as in: make record-release RELEASE=5c3beaf))
	cd build/releases/$(RELEASE) && PYTHONPATH=$$PWD/source/tests:$(CURDIR)/tests \
		venv/bin/python -m compatibility.generate $(RELEASE)

# The release's own pins are the constraints, so that a newer dependency cannot change what it does.
build/releases/%/.installed:
	rm -rf $(@D)
	mkdir -p $(@D)/source
	git archive --output $(@D)/source.tar $*
	tar -xf $(@D)/source.tar -C $(@D)/source --exclude tests/compatibility
	$(PYTHON) -m venv $(@D)/venv
	cd $(@D)/source && ../venv/bin/pip install --quiet --disable-pip-version-check \
		--constraint requirements-dev.txt . ./plugins/* pytest
	touch $@
