"""The kvbus tap. It runs inside vLLM, and tells bridges what the cache holds and how the engine finds a hit.

vLLM calls `install` in each of its processes. The tap needs nothing of kvbus, and nothing that vLLM lacks.

    hooks.py      attaches the tap to vLLM's classes
    listing.py    the HTTP route that says where each rank's tap listens
    rendering.py  the HTTP routes that give a router the tokens of a request
    tap.py        one scheduler's tap: what it publishes and when, and how it switches itself off
    watching.py   runs the tap's code after the engine's, and catches its errors
    rules.py      reads the engine's hit rule
    pools.py      watches the GPU's blocks
    offload.py    watches the offload connectors
    mirror.py     the tap's own record of the cache, from which batches and snapshots are made
    prompts.py    the tokens that the cached blocks stand for
    messages.py   what is sent, which the bridge's half of the plugin decodes
    common/       the socket and its protocol, which every engine's tap shares
"""

import logging
from functools import cache


@cache
def install() -> None:
    try:
        from kvbus_vllm_tap import hooks

        hooks.install()
    except Exception as error:  # vLLM would not start
        logging.getLogger("vllm").warning("The kvbus tap is off, as it could not be loaded: %r", error)
