.PHONY: bench

# In a network namespace of its own, as Dynamo's indexer listens on every interface.
bench: setup build/dynamo/.installed
	NATS_SERVER=$$(cd tests && ../$(BIN)/python -c "from harness.nats import *; print(find_nats_server())") \
	  unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python -m benchmarks.peer $(TRACE) $(ARGS)'

# The peer, apart from our own dependencies.
build/dynamo/.installed:
	$(INSTALL) --target build/dynamo ai-dynamo-runtime==1.6.1
	touch $@
