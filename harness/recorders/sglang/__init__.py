"""Runs the tap in SGLang's real cache classes, on a CPU. See `make record PART=sglang`."""
