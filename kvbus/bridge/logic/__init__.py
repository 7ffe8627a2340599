"""The bridge's state machines. They do no I/O and are given the time, so tests can drive them directly."""
