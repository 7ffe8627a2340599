"""Recordings of an engine's events, with probes: prompts and the cached tokens that the engine reported.

`record` makes one. `verify` plays one through the bridge's logic in memory, and `demo` through real sockets.
"""
