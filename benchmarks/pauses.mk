.PHONY: bench-pauses

MILLIONS ?= 10

bench-pauses: setup
	PYTHONPATH=tests $(BIN)/python -m benchmarks.pauses $(MILLIONS)
