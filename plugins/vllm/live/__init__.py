"""Checks `kvbus router` against real vLLM servers on a CPU. `make live-vllm-layouts` runs it."""
