# The cache tap in SGLang's real cache classes, on a CPU. The Python tree core needs g++ and OpenSSL's headers.
# SGLANG_ENV may name an environment that has SGLang 1.0.1 already, and SGLANG_OLD_PREFIX, with a release
# added, a folder that has that release. Nothing is installed into either.
SGLANG_ENV ?= build/sglang/env
SGLANG_OLD_PREFIX ?= build/sglang/release-
SGLANG_OLD ?= 0.5.9 0.5.15
SGLANG_OUT ?= build/sglang/recordings
SGLANG_SEED ?= 1

SGLANG_NEEDS := setup $(SGLANG_ENV)/bin/ninja $(SGLANG_OLD:%=$(SGLANG_OLD_PREFIX)%/sglang)
SGLANG_DRIVE = $(INSTALL) --no-build-isolation --upgrade --target build/sglang/tap ./plugins/sglang && \
	for release in "" $(SGLANG_OLD:%=$(SGLANG_OLD_PREFIX)%:); do \
	PATH="$(abspath $(SGLANG_ENV))/bin:$$PATH" PYTHONPATH="$${release}build/sglang/tap:plugins/sglang" \
	$(SGLANG_ENV)/bin/python -m driver --seed $(SGLANG_SEED) $(1) || exit; done

.PHONY: sglang-tap sglang-tap-time bench-page-size

sglang-tap: $(SGLANG_NEEDS)
	$(call SGLANG_DRIVE,--out $(SGLANG_OUT))
	$(BIN)/kvbus verify $(SGLANG_OUT)/*.jsonl.gz

sglang-tap-time: $(SGLANG_NEEDS)
	$(call SGLANG_DRIVE,--time)

bench-page-size: setup
	$(BIN)/python -m benchmarks.page_size

build/sglang/env/bin/ninja:
	$(PYTHON) -m venv build/sglang/env
	build/sglang/env/bin/pip install --quiet --no-deps sglang==1.0.1
	build/sglang/env/bin/pip install --quiet --no-warn-conflicts torch==2.13.0 numpy msgspec pyzmq pydantic \
		orjson "meteorjson<4" psutil pillow requests aiohttp pybase64 blake3 jsonschema ninja \
		transformers==5.19.0 openai==2.8.0

build/sglang/release-%/sglang:
	$(INSTALL) --no-deps --target $(@D) sglang==$*
