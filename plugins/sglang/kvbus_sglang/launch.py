"""`python -m sglang.launch_server` with the cache tap, for releases that cannot load plugins."""

import runpy

from kvbus_sglang.tap import install

if __name__ in ("__main__", "__mp_main__"):  # a spawned scheduler imports its parent's main module again
    install()

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
