.PHONY: live-doctor check-alerts

VLLM_CPU ?= build/vllm-cpu

# `kvbus doctor --probe` against a real vLLM server. Needs Linux with user namespaces, and `ip`.
live-doctor: setup $(VLLM_CPU)/bin/vllm
	weights=$$($(BIN)/python -c "from huggingface_hub import snapshot_download as get; \
	print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.txt', '*.safetensors']))") && \
	PYTHONPATH=tests unshare --map-root-user --net $(BIN)/python tests/tools/live_vllm.py $(VLLM_CPU) "$$weights"

# It uses the promtool on PATH, or else unpacks Debian's.
PROMTOOL := $(or $(shell command -v promtool),build/prometheus/usr/bin/promtool)

check-alerts: $(PROMTOOL)
	$(PROMTOOL) check rules deploy/prometheus/alerts.yml
	$(PROMTOOL) test rules deploy/prometheus/alerts.test.yml

build/prometheus/usr/bin/promtool:
	mkdir -p build/prometheus
	cd build/prometheus && apt-get download --quiet prometheus && dpkg-deb --extract prometheus_*.deb .
