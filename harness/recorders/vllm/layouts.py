"""The cache layouts to record. Pools are tight and windows short, so that blocks are evicted all the time."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Any

from harness.traffic import PLAIN, Scope

ADAPTER = "sql-lora"
SCOPED = (PLAIN, PLAIN, Scope(adapter=ADAPTER), Scope(salt="tenant-a"), Scope(salt="tenant-b"))


@dataclass(frozen=True)
class Group:
    """One of vLLM's KV cache groups."""

    kind: str  # full, mla, window, window_mla, replayed, mamba, chunked, dflash, rswa or ring
    block_size: int = 16
    reach: int = 0  # the window or the chunk, in tokens


@dataclass(frozen=True)
class Layout:
    """A model's cache groups, the engine's settings, and the traffic to send."""

    about: str
    groups: tuple[Group, ...]
    blocks: int  # in the GPU's pool
    length_unit: int = 16  # prompts are a few of these long
    retention: int | None = 0  # --prefix-cache-retention-interval
    match_unit: int | None = None  # --prefix-match-unit
    drafts: int = 0  # EAGLE's tokens for each step
    connector: str | None = None
    connector_config: dict[str, Any] = field(default_factory=dict)
    cpu_blocks: int = 160
    hash_algo: str = "sha256"
    scopes: tuple[Scope, ...] = (PLAIN,)
    requests: int = 100
    most_running: int = 4
    mamba_settings: dict[str, int] = field(default_factory=dict)
    is_turbulent: bool = (
        False  # whether requests are aborted and, with the tap, the cache is reset and adapters replaced
    )
    since: int = 30  # the minor number of the first release in which it can be recorded


_FULL, _MAMBA, _WINDOW = Group("full"), Group("mamba"), Group("window", 16, 64)
_GEMMA = (_WINDOW, _WINDOW, Group("full", 32))
_QWEN = (Group("mamba", 64),) * 3 + (Group("full", 64),)
_DEEPSEEK = (Group("mla", 64), *(Group("window_mla", *sizes) for sizes in ((16, 32), (2, 4), (4, 32))))
_DEEPSEEK_REAL = (
    Group("mla", 256),
    *(Group("window_mla", *sizes) for sizes in ((64, 128), (4, 8), (8, 128))),
)


_CHECKPOINTS = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 16}


def _offload(about: str, groups: tuple[Group, ...], blocks: int, **config: Any) -> Layout:
    return Layout(
        about, groups, blocks, connector="OffloadingConnector", connector_config=config, scopes=SCOPED
    )


def _simple_offload(about: str, groups: tuple[Group, ...], blocks: int) -> Layout:
    return Layout(about, groups, blocks, connector="SimpleCPUOffloadConnector", scopes=SCOPED)


LAYOUTS = {
    "window-only": Layout("One sliding-window group, as in Mistral-7B-v0.1.", (_WINDOW,), 110),
    "window-only-short": Layout("One window that no prompt outgrows.", (Group("window", 16, 1024),), 110),
    "window-only-scopes": Layout("One window, with salts and an adapter.", (_WINDOW,), 130, scopes=SCOPED),
    "window-only-dense": Layout(
        "One window, with dense retention.", (_WINDOW,), 130, retention=None, scopes=SCOPED
    ),
    "window-only-cbor": Layout("One window, hashed with CBOR.", (_WINDOW,), 110, hash_algo="sha256_cbor"),
    "mamba-only": Layout("One Mamba group.", (_MAMBA,), 40),
    "mamba-only-dense": Layout("One Mamba group, with dense retention.", (_MAMBA,), 60, retention=None),
    "gemma4": Layout("Windows whose blocks are smaller than full attention's.", _GEMMA, 260),
    "gemma4-scopes": Layout("As gemma4, with salts and an adapter.", _GEMMA, 300, scopes=SCOPED),
    "gemma4-dense": Layout("As gemma4, with dense retention.", _GEMMA, 300, retention=None, scopes=SCOPED),
    "gemma4-drafts": Layout("As gemma4, with EAGLE.", _GEMMA, 300, drafts=2),
    "gemma4-small": Layout(
        "Windows whose blocks are larger than full attention's.",
        (Group("window", 32, 64),) * 2 + (_FULL,),
        220,
        scopes=SCOPED,
    ),
    "deepseek-v4": Layout("MLA and three windows of smaller blocks, scaled down.", _DEEPSEEK, 700, 32),
    "deepseek-v4-real": Layout("DeepSeek-V4's own sizes.", _DEEPSEEK_REAL, 1300, 80, requests=72),
    "deepseek-v4-dense": Layout("As deepseek-v4, with dense retention.", _DEEPSEEK, 900, 32, retention=None),
    "deepseek-v4-drafts": Layout("As deepseek-v4, with EAGLE.", _DEEPSEEK, 800, 32, drafts=1),
    "deepseek-v4-replay": Layout(
        "MLA, and a window that is computed again after each hit, as in DeepSeek-V4.1.",
        (Group("mla", 32), Group("replayed", 16, 32)),
        110,
        since=35,
    ),
    "qwen3-next": Layout("Three Mamba groups and full attention.", _QWEN, 130, 32, scopes=SCOPED),
    "qwen3-next-unit": Layout("As qwen3-next, with hits inside blocks.", _QWEN, 150, 32, match_unit=16),
    "qwen3-next-drafts": Layout("As qwen3-next, with EAGLE.", _QWEN, 170, 32, drafts=2),
    "llama4": Layout(
        "Chunked attention and full attention.",
        (Group("chunked", 16, 96),) * 3 + (_FULL,),
        420,
        scopes=SCOPED,
    ),
    "eagle": Layout("Full attention with EAGLE.", (_FULL,), 130, drafts=3, scopes=SCOPED),
    "eagle-window": Layout(
        "A window and full attention with EAGLE, as in gpt-oss.", (_WINDOW, _FULL), 220, drafts=3
    ),
    "offload": _offload("Full attention and OffloadingConnector.", (_FULL,), 70),
    "offload-described": _offload(
        "As offload, with tokens in its events.", (_FULL,), 70, self_describing_kv_events=True
    ),
    "offload-chunks": _offload("As offload, in chunks of several blocks.", (_FULL,), 70, blocks_per_chunk=4),
    "offload-chunks-described": _offload(
        "As offload-described, in chunks.", (_FULL,), 70, blocks_per_chunk=4, self_describing_kv_events=True
    ),
    "offload-window": _offload("A window, full attention and OffloadingConnector.", (_WINDOW, _FULL), 110),
    "offload-window-chunks": _offload(
        "As offload-window, in chunks.", (_WINDOW, _FULL), 110, blocks_per_chunk=2
    ),
    "offload-gemma4": _offload("Gemma 4's groups and OffloadingConnector.", _GEMMA, 160),
    "offload-llama4": _offload(
        "Chunked attention, full attention and OffloadingConnector.", (Group("chunked", 16, 96), _FULL), 130
    ),
    "offload-odd-window": _offload(
        "A window one token over whole blocks, and OffloadingConnector.",
        (Group("window", 16, 49), _FULL),
        110,
    ),
    "offload-mamba": _offload("A Mamba group, full attention and OffloadingConnector.", (_MAMBA, _FULL), 80),
    "offload-simple": _simple_offload("Full attention and SimpleCPUOffloadConnector.", (_FULL,), 70),
    "offload-simple-window": _simple_offload("As offload-simple, with a window.", (_WINDOW, _FULL), 110),
    "turbulent": Layout(
        "Full attention in a crowded pool, with upheavals.", (_FULL,), 60, scopes=SCOPED, is_turbulent=True
    ),
    "gemma4-turbulent": Layout("As gemma4, with upheavals.", _GEMMA, 200, scopes=SCOPED, is_turbulent=True),
    "window-interval": Layout("A window that is retained at intervals.", (_WINDOW, _FULL), 220, retention=64),
    "dflash": Layout(
        "Full attention and a DFlash drafter's window.", (_FULL, Group("dflash", 16, 64)), 200, since=35
    ),
    "rswa": Layout("R-SWA attention.", (Group("rswa", 16, 64),), 110, since=35),
    "ring": Layout("Full attention and a ring buffer.", (_FULL, Group("ring")), 130, since=35),
    "qwen3-next-checkpoints": Layout(
        "As qwen3-next, with the prefill checkpoints that it has on a GPU.",
        _QWEN,
        150,
        32,
        mamba_settings=_CHECKPOINTS,
        since=35,
    ),
    "mamba-batch-invariant": Layout(
        "Gated DeltaNet under VLLM_BATCH_INVARIANT.",
        _QWEN,
        150,
        32,
        mamba_settings=_CHECKPOINTS | {"prefill_chunk_alignment": 16},
        since=36,
    ),
    "offload-turbulent": replace(_offload("As offload, with upheavals.", (_FULL,), 70), is_turbulent=True),
    "offload-simple-turbulent": replace(
        _simple_offload("As offload-simple, with upheavals.", (_FULL,), 70), is_turbulent=True
    ),
    "offload-simple-lazy": replace(
        _simple_offload("As offload-simple, but lazy.", (_FULL,), 70), connector_config={"lazy_offload": True}
    ),
    "offload-arc": _offload("As offload, with ARC.", (_FULL,), 70, eviction_policy="arc"),
    "offload-threshold": _offload(
        "As offload, but only of blocks seen twice.", (_FULL,), 70, store_threshold=2
    ),
    "offload-eagle": replace(_offload("As offload, with EAGLE.", (_FULL,), 80), drafts=2, since=35),
    "offload-write-only": replace(
        _offload("An offload tier that is never read.", (_FULL,), 70, access_mode="write"), since=35
    ),
    "offload-files": replace(
        _offload(
            "A CPU tier, and a file tier that announces nothing.",
            (_FULL,),
            70,
            spec_name="TieringOffloadingSpec",
            secondary_tiers=[{"type": "fs", "n_read_threads": 1, "n_write_threads": 1}],
        ),
        since=35,
    ),
}


def resized(layout: Layout, seed: int) -> Layout:
    """The layout with other sizes of block, window, pool and offloaded chunk, as `seed` picks them."""
    rng = random.Random(f"{seed} {layout.about}")
    scale, stretch = rng.choice((1, 2, 3)), rng.uniform(0.6, 1.6)

    def resize(group: Group) -> Group:
        size, reach = group.block_size * scale, math.ceil(group.reach * scale * stretch)
        # vLLM needs an attention chunk to be whole blocks. A window may end anywhere.
        return Group(group.kind, size, math.ceil(reach / size) * size if group.kind == "chunked" else reach)

    config = dict(layout.connector_config)
    if "blocks_per_chunk" in config:
        config["blocks_per_chunk"] = rng.choice((2, 3, 5, 8))
    return replace(
        layout,
        groups=tuple(map(resize, layout.groups)),
        blocks=round(layout.blocks * rng.uniform(1, 1.5)),
        length_unit=layout.length_unit * scale,
        match_unit=layout.match_unit and layout.match_unit * scale,
        connector_config=config,
    )
