.PHONY: fuzz chaos

ROUNDS ?= 300
MINUTES ?= 10

fuzz: setup
	ROUNDS=$(ROUNDS) scripts/sanitized -m pytest -q -p no:cacheprovider --capture=sys tests/fuzz

chaos: setup
	cd tests && ../$(BIN)/python -m chaos $(MINUTES)
