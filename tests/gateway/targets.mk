.PHONY: check-helm live-gateway live-gateway-vllm

VLLM_CPU ?= build/vllm-cpu
CONTROL_PLANE := build/kubernetes/bin/kube-apiserver build/helm/bin/helm
# These need Linux with user namespaces, and `ip`, `openssl` and micromamba.
LIVE_PYTEST := unshare --map-root-user --net $(BIN)/pytest -p no:cacheprovider --verbose --capture=no --exitfirst

check-helm: setup $(CONTROL_PLANE)
	$(LIVE_PYTEST) tests/gateway/check_helm.py

live-gateway: setup $(CONTROL_PLANE) build/envoy/envoy
	$(LIVE_PYTEST) tests/gateway/live_stand_ins.py

live-gateway-vllm: setup $(CONTROL_PLANE) build/envoy/envoy $(VLLM_CPU)/bin/vllm
	weights=$$($(BIN)/python -c "from huggingface_hub import snapshot_download as get; \
	print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.txt', '*.safetensors']))") && \
	VLLM=$(abspath $(VLLM_CPU))/bin/vllm WEIGHTS="$$weights" $(LIVE_PYTEST) tests/gateway/live_vllm.py

build/kubernetes/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/kubernetes --channel conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
