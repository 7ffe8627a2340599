.PHONY: bench-trtllm

bench-trtllm: setup
	$(BIN)/python -m benchmarks.trtllm_ingest
