"""`python -m sglang.launch_server` on a plain CPU. Each process that SGLang spawns imports this file again."""

import importlib
import multiprocessing
import os
import runpy

import absent_packages
import kernel_stand_ins

absent_packages.install()
importlib.import_module("sglang.srt.managers.scheduler")  # SGLang's modules must be imported in its own order
kernel_stand_ins.install()

if __name__ == "__main__":
    if os.environ.get("LIVE_SGLANG_FORK"):  # most of a start goes on importing SGLang in each new process
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
