.PHONY: live-doctor check-alerts

VLLM_CPU ?= build/vllm-cpu

# `kvbus doctor --probe` against a real vLLM server. Needs Linux with user namespaces, and `ip`.
live-doctor: setup $(VLLM_CPU)/bin/vllm
	weights=$$($(BIN)/python -c "from huggingface_hub import snapshot_download as get; \
	print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.txt', '*.safetensors']))") && \
	PYTHONPATH=tests unshare --map-root-user --net $(BIN)/python tests/tools/live_vllm.py $(VLLM_CPU) "$$weights"

# Needs Prometheus's promtool.
check-alerts:
	promtool check rules deploy/prometheus/alerts.yml
