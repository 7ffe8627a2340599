# A real SGLang server on a CPU, behind `kvbus router`. SGLANG_CPU may name an environment that live/install-sglang
# has made already, and nothing is installed into it. SGLANG_LIVE takes arguments, such as the configurations to run.
SGLANG_CPU ?= build/sglang-cpu
SGLANG_LIVE ?=

# The cache tap in SGLang's real cache classes, on a CPU. The Python tree core needs g++ and OpenSSL's headers.
# SGLANG_ENV may name an environment that has SGLang 1.0.1 already, and SGLANG_OLD_PREFIX, with a release
# added, a folder that has that release. Nothing is installed into either.
SGLANG_ENV ?= $(SGLANG_CPU)
SGLANG_OLD_PREFIX ?= build/sglang/release-
SGLANG_OLD ?= 0.5.9 0.5.15
SGLANG_OUT ?= build/sglang/recordings
SGLANG_SEED ?= 1
# A commit of kvbus whose tap sglang-tap-time measures too, on the same requests.
SGLANG_BESIDE ?=

SGLANG_NEEDS := setup $(SGLANG_ENV)/bin/sglang $(SGLANG_OLD:%=$(SGLANG_OLD_PREFIX)%/sglang)
SGLANG_DRIVE = $(INSTALL) --no-build-isolation --upgrade --target build/sglang/tap ./plugins/sglang && \
	for release in "" $(SGLANG_OLD:%=$(SGLANG_OLD_PREFIX)%:); do \
	PATH="$(abspath $(SGLANG_ENV))/bin:$$PATH" PYTHONPATH="$${release}build/sglang/tap:plugins/sglang" \
	$(SGLANG_ENV)/bin/python -m driver --seed $(SGLANG_SEED) $(1) || exit; done

.PHONY: live-sglang sglang-tap sglang-tap-time bench-page-size

# SGLang publishes its events on every interface, so the server runs with no network.
live-sglang: setup $(SGLANG_CPU)/bin/sglang build/live-sglang/models/.made
	$(INSTALL) --no-build-isolation --upgrade --target build/live-sglang/tap ./plugins/sglang
	PYTHONPATH=plugins/sglang unshare --map-root-user --net $(BIN)/python -m live $(SGLANG_CPU) $(SGLANG_LIVE)

sglang-tap: $(SGLANG_NEEDS)
	$(call SGLANG_DRIVE,--out $(SGLANG_OUT))
	$(BIN)/kvbus verify $(SGLANG_OUT)/*.jsonl.gz

sglang-tap-time: $(SGLANG_NEEDS) $(SGLANG_BESIDE:%=build/sglang/kvbus-%/kvbus_sglang)
	$(call SGLANG_DRIVE,--time $(SGLANG_BESIDE:%=--beside build/sglang/kvbus-%))

bench-page-size: setup
	$(BIN)/python -m benchmarks.page_size

build/sglang-cpu/bin/sglang:
	PYTHON=$(PYTHON) plugins/sglang/live/install-sglang build/sglang-cpu

build/live-sglang/models/.made: plugins/sglang/live/engine/make_models.py | $(SGLANG_CPU)/bin/sglang
	$(SGLANG_CPU)/bin/python $< $(@D)
	touch $@

build/sglang/release-%/sglang:
	$(INSTALL) --no-deps --target $(@D) sglang==$*

build/sglang/kvbus-%/kvbus_sglang:
	mkdir -p $(@D)
	git archive $*:plugins/sglang kvbus_sglang | tar -x -C $(@D)
