.PHONY: bench-picker

# In a network namespace of its own, so that the stand-in engines' fixed ports are free.
bench-picker: setup build/envoy/envoy
	unshare --map-root-user --net sh -c 'ip link set lo up && PYTHONPATH=tests exec $(BIN)/python -m benchmarks.picker $(ARGS)'
