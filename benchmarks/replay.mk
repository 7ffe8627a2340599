.PHONY: bench-replay bench-policies bench-hand-off

bench-replay: setup build/dynamo/.replay
	$(BIN)/python -m benchmarks.replay $(TRACE)

bench-policies: setup
	$(BIN)/python -m benchmarks.policies $(TRACE) $(OTHER_TRACE)

bench-hand-off: setup
	$(BIN)/python -m benchmarks.policies.hand_off $(TRACE)

# Its replay needs none of the package's many dependencies.
build/dynamo/.replay: build/dynamo/.installed
	$(INSTALL) --target build/dynamo-replay --no-deps ai-dynamo==1.6.1
	touch $@
