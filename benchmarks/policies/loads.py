"""The loads. The weights of `kv` were tuned on `TUNING` alone, and `HELD_OUT` shows whether they carry over."""

import json
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

CHUNK = 512
Row = dict[str, Any]


class Load(NamedTuple):
    """A trace, which is a public one's name or a generator of rows, and the settings of the fleet."""

    trace: str | Callable[[], Iterator[Row]]
    settings: dict[str, Any]

    def write(self, path: Path) -> Path:
        assert callable(self.trace)
        path.write_text("".join(json.dumps(row) + "\n" for row in self.trace()))
        return path


def sessions(
    seed: int,
    *,
    number: int,
    per_second: float,
    prompts: int,
    system: int,
    first: int,
    turns: int,
    pause_s: float,
) -> Callable[[], Iterator[Row]]:
    """Sessions that each begin with one of some system prompts. `system` and `first` are lengths in chunks."""

    def rows() -> Iterator[Row]:
        random, ids, start_ms = Random(seed), count(), 0.0
        systems = [[next(ids) for _ in range(system)] for _ in range(prompts)]
        popularity = [1 / (rank + 1) for rank in range(prompts)]
        for _ in range(number):
            at_ms = start_ms = start_ms + random.expovariate(per_second) * 1000
            history, more = (
                random.choices(systems, popularity)[0],
                random.randint(first // 2 + 1, first * 3 // 2),
            )
            for _ in range(random.randint(turns // 2, turns * 3 // 2)):
                history, output = [*history, *(next(ids) for _ in range(more))], random.randint(20, 300)
                yield _row(at_ms, history, output)
                at_ms, more = (
                    at_ms + 20 * output + random.expovariate(1 / pause_s) * 1000,
                    random.randint(1, 2),
                )

    return rows


def hot_prefix() -> Iterator[Row]:
    """Twenty requests a second, nine in ten of which begin with the same 16,384 tokens."""
    random, at_ms = Random(1), 0.0
    for n in range(4000):
        at_ms += random.expovariate(20) * 1000
        own = [100 * (n + 1) + chunk for chunk in range(random.randint(1, 4))]
        yield _row(at_ms, [*range(32), *own] if random.random() < 0.9 else own, random.randint(20, 400))


def _row(at_ms: float, ids: list[int], output: int) -> Row:
    return {
        "timestamp": round(at_ms),
        "input_length": CHUNK * len(ids),
        "output_length": output,
        "hash_ids": ids,
    }


def _fleet(*blocks: int, **settings: Any) -> dict[str, Any]:
    layout = [{"id": n, "engine": n, "blocks": size} for n, size in enumerate(blocks)]
    return {"workers": len(blocks), "layout": layout, **settings}


_LIGHT_AGENTS = sessions(1, number=120, per_second=0.04, prompts=1, system=4, first=24, turns=10, pause_s=90)
_LONG_SYSTEM = sessions(2, number=200, per_second=0.06, prompts=1, system=40, first=4, turns=8, pause_s=120)
_MANY_SYSTEMS = sessions(3, number=500, per_second=0.8, prompts=40, system=12, first=3, turns=5, pause_s=20)
_HEAVY_AGENTS = sessions(4, number=250, per_second=1.0, prompts=1, system=16, first=16, turns=12, pause_s=5)
_LIGHT_CHATS = sessions(5, number=300, per_second=0.08, prompts=1, system=2, first=2, turns=6, pause_s=200)
_FEW_SYSTEMS = sessions(6, number=160, per_second=0.1, prompts=3, system=24, first=12, turns=12, pause_s=45)
_BUSY_CHATS = sessions(7, number=700, per_second=3.0, prompts=6, system=6, first=4, turns=5, pause_s=12)

TUNING = {
    "conversation trace": Load("conversation", {}),
    "light agents, one prompt": Load(_LIGHT_AGENTS, _fleet(*[3400] * 4)),
    "light agents, a long prompt": Load(_LONG_SYSTEM, _fleet(*[2000] * 6)),
    "chats, 40 prompts": Load(_MANY_SYSTEMS, _fleet(*[2500] * 8)),
    "heavy agents, unequal workers": Load(_HEAVY_AGENTS, _fleet(*[3000, 9000] * 4)),
    "one hot prefix": Load(hot_prefix, {}),
}
HELD_OUT = {
    "synthetic trace": Load("synthetic", {}),
    "conversation trace, times spread": Load("spread", {}),
    "conversation trace at 3x": Load("conversation", {"traffic": {"speedup": 3}}),
    "4 prefill + 4 decode": Load("conversation", {"prefill_workers": 4, "decode_workers": 4}),
    "light chats, one prompt": Load(_LIGHT_CHATS, _fleet(*[1500] * 4)),
    "agents, 3 prompts, unequal workers": Load(_FEW_SYSTEMS, _fleet(2000, 2000, 4000, 8000)),
    "heavy chats, 2% of events lost": Load(_BUSY_CHATS, _fleet(*[3000] * 8, faults={"event_loss": 0.02})),
}
