"""Lets SGLang be imported with no GPU. The cache logic uses none of the packages that this replaces."""

import importlib.metadata
import importlib.util
import os
import sys
import types
from unittest.mock import MagicMock

from harness.engines.sglang_on_cpu import absent_packages

STAND_INS = (
    "triton", "sgl_kernel", "tvm_ffi", "compressed_tensors", "gguf", "torchvision", "soundfile",
    "sentencepiece", "partial_json_parser", "zstandard", "dill", "IPython", "starlette", "fastapi",
)  # fmt: skip
# With SWARadixCache no pool is used, and in those releases these import most of the engine.
_UNUSED_PARTS = (
    "configs", "layers", "distributed", "server_args", "metrics", "observability", "model_executor",
    "model_loader", "managers", "mem_cache.memory_pool", "mem_cache.memory_pool_host", "lora.backend",
    "lora.layers", "lora.lora", "lora.mem_pool", "utils.hf_transformers_utils",
    "utils.hf_transformers_patches",
)  # fmt: skip
_SUBCLASSED = ("Object", "KVCache")


class InertModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = type(name, (), {}) if name in _SUBCLASSED else MagicMock(name=name)
        setattr(self, name, value)
        return value


def install_stand_ins():
    """Call once, before the first `import sglang`."""
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # makes torch.compile a no-op
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tensors are tiny, and idle threads spin
    # These look for optional packages and must find the truth, so they go first.
    import torch._dynamo
    import torch.utils.flop_counter  # noqa: F401
    import transformers.utils  # noqa: F401

    missing = {name for name in STAND_INS if importlib.util.find_spec(name) is None}
    sys.meta_path.append(absent_packages.Finder(missing, InertModule))
    absent_packages.install()
    if importlib.metadata.version("sglang").startswith("0."):
        unused = [f"sglang.srt.{part}" for part in _UNUSED_PARTS]
        sys.meta_path.insert(0, absent_packages.Finder(unused, InertModule))
