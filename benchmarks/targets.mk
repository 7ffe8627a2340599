.PHONY: bench

bench: setup build/dynamo/.installed
	$(BIN)/python -m benchmarks.match $(TRACE)

# The peer, apart from our own dependencies.
build/dynamo/.installed:
	$(INSTALL) --target build/dynamo ai-dynamo-runtime==1.6.1
	touch $@
