"""Runs the tap in SGLang's real cache classes, on a CPU. See `make sglang-tap`."""
