"""The settings and the traffic of each run."""

import dataclasses
import hashlib
import itertools

from harness.traffic import PLAIN, Scope, Traffic

VOCAB = 32000
NEVER_CACHED = VOCAB  # the traffic draws its tokens below this one
ADAPTERS = ("sql-lora", "chat-lora")
SALTS = ("tenant-a", "tenant-b")


@dataclasses.dataclass(frozen=True)
class Case:
    """The cache settings and the amount of traffic for one run."""

    page_size: int = 16
    window: int = 64  # 0 for none
    states: int = 0  # slots in the pool of recurrent state
    hicache: str | None = None  # its write policy
    pool: int = 4096  # tokens in the full-attention pool
    swa_pool: int = 1280  # tokens in the window pool
    chunk: int = 128  # tokens in one chunk of a prefill
    unit: int = 32  # prompts are a few of these long
    requests: int = 160
    flushes: int = 0
    eagle: bool = False
    scoped: bool = False
    event_format: str = "default"
    tree_core: str = "rust"  # of UnifiedRadixCache
    seed: int = 1

    def seeded(self, seed):
        return dataclasses.replace(self, seed=seed)

    def traffic(self):
        scopes = [Scope(*each) for each in itertools.product((None, *ADAPTERS), (None, *SALTS))]
        return Traffic(self.seed, range(VOCAB), unit=self.unit, scopes=scopes if self.scoped else [PLAIN])


def next_request(traffic):
    """The prompt, output, adapter and salt of a request that later ones may build on."""
    prompt = traffic.next_prompt(variations=0.2)
    output = traffic.text(0, 2.5)
    traffic.finish(prompt, output)
    return list(prompt.tokens), list(output), *prompt.scope


def lora_id(adapter):
    """SGLang gives every loaded adapter an id of 32 hex digits; ours is repeatable."""
    return adapter and hashlib.sha256(adapter.encode()).hexdigest()[:32]


_SMALL = {"page_size": 1, "window": 31, "pool": 1200, "swa_pool": 420, "unit": 8, "chunk": 48}
_SCOPED = {"scoped": True, "flushes": 1}
_STATE = _SMALL | {"window": 0, "states": 16, "requests": 80}
_TIERED = {"pool": 2048, "requests": 120}
UNIFIED = {
    "rust": Case(flushes=1),
    "rust-page1": Case(**_SMALL, **_SCOPED, requests=80, event_format="dynamo"),
    "rust-page1-default": Case(**_SMALL, **_SCOPED, requests=80),
    "rust-eagle": Case(**_SCOPED, eagle=True, window=63, requests=80),
    "python": Case(**_SCOPED, tree_core="python", window=65, requests=80),
    "python-page1": Case(**_SMALL, tree_core="python", eagle=True, requests=80),
    "rust-state": Case(**_STATE, flushes=1),
    "rust-state-scopes": Case(**_STATE, **_SCOPED, event_format="dynamo"),
    "python-state": Case(**_STATE, **_SCOPED, tree_core="python"),
    "rust-window-state": Case(**_SMALL, **_SCOPED, states=24, requests=80),
    "rust-window-state-hicache": Case(**_SMALL, states=16, requests=80, hicache="write_through"),
    "rust-hicache": Case(**_TIERED, hicache="write_through", flushes=1),
    "rust-hicache-page1": Case(**_SMALL, **_SCOPED, hicache="write_back", event_format="dynamo"),
    "python-hicache": Case(**_TIERED, **_SCOPED, tree_core="python", hicache="write_through_selective"),
    "rust-state-hicache": Case(**_STATE, **_SCOPED, hicache="write_through"),
    "python-state-hicache": Case(**_STATE, tree_core="python", hicache="write_back"),
}
SWA = {"paged": Case(flushes=1, requests=50), "page1": Case(**_SMALL, eagle=True, requests=50)}
SILENT_SWA = SWA | {"scopes": Case(**_SCOPED, eagle=True, window=65, requests=80)}
