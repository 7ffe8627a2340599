"""Stand-ins for the kernels that SGLang lacks on a plain CPU. None of them touches the cache's bookkeeping."""

import sys
from functools import cache

import torch
import torch._dynamo


def install():
    torch._dynamo.config.disable = True  # compiling takes minutes, and gains nothing here
    skip_window_attention()
    skip_recurrent_layers()
    if "--disaggregation-mode" in sys.argv:
        transfer_from_main_memory()
    install_for_hicache()


@cache
def install_for_hicache():
    """The part that a cache needs even if no model runs."""
    never_pin_memory()
    skip_host_copies()


def never_pin_memory():
    """Adapters and HiCache ask for pinned memory, which needs a GPU."""

    def unpinned(real):
        return lambda *args, pin_memory=False, **kwargs: real(*args, **kwargs)

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda self, *args: self


def transfer_from_main_memory():
    """SGLang tells NIXL that its KV cache is in a GPU's memory. The transfer itself is real."""
    from sglang.srt.disaggregation.nixl import conn

    conn.normalize_kv_mem_kinds = lambda kinds, count: ["DRAM"] * count


def skip_window_attention():
    """The `torch_native` backend reads the window pool with the full pool's slots, and runs off its end."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    def unless_windowed(real):
        def forward(self, q, k, v, layer, *args, **kwargs):
            if (layer.sliding_window_size or 0) > 0:
                return q.reshape(-1, layer.tp_q_head_num * layer.qk_head_dim)
            return real(self, q, k, v, layer, *args, **kwargs)

        return forward

    for name in ("forward_extend", "forward_decode"):
        setattr(TorchNativeAttnBackend, name, unless_windowed(getattr(TorchNativeAttnBackend, name)))


def skip_recurrent_layers():
    """Qwen3-Next's linear attention has no plain PyTorch form, so that model becomes its embeddings alone."""
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup
    from sglang.srt.models.qwen3_next import Qwen3NextModel

    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True  # GPUs default to this strategy
    attention_backend_setup.attn_backend_wrapper = lambda runner, backend: backend
    Qwen3NextModel.forward = lambda self, input_ids, *args, **kwargs: self.embed_tokens(input_ids)


def skip_host_copies():
    """HiCache's copies between tiers need CUDA. They do nothing here, so a reply after a load is nonsense."""
    from sglang.srt.mem_cache.pool_host import common, mamba, mha

    common._cuda_host_register = lambda *args, **kwargs: None
    for pool in (mha.MHATokenToKVPoolHost, mamba.MambaPoolHost):
        for name in ("load_to_device_per_layer", "backup_from_device_all_layer"):
            setattr(pool, name, lambda *args, **kwargs: None)
