.PHONY: bench-proxy

PROXY_PEER_vllm-router := vllm-router==0.1.17
PROXY_PEER_smg := smg==1.13.0

# In a network namespace of its own, so that its fixed ports are free and no peer can be reached from outside.
bench-proxy: setup build/vllm-router/.installed build/smg/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec $(BIN)/python -m benchmarks.proxy $(ARGS)'

# Each peer has an environment of its own.
build/vllm-router/.installed build/smg/.installed: build/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check $(PROXY_PEER_$*)
	touch $@
