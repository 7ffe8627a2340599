"""Checks `kvbus router` against a real SGLang server on a CPU. See `make live-sglang`.

The modules here run in kvbus's environment. The scripts in `engine/` run in SGLang's.
"""
