"""Measures the memory that the report takes, after ten million distinct blocks have been stored and evicted."""

import os
from array import array
from pathlib import Path

from kvbus.analytics.causes.explainer import Explainer, RoutedPrompt
from kvbus.analytics.causes.history import BlockHistory
from kvbus.analytics.tally import Tally
from kvbus.base.hashing import canonical_hash
from kvbus.base.terms import EngineLoad
from kvbus.consumer.prompts import TokenPrompt
from kvbus.native import _native
from kvbus.stream.messages import Description, Heartbeat, Update
from kvbus.upstream.turns import read_turns

BLOCK, PROMPT_BLOCKS, PROMPTS = 16, 100, 100_000
CAPACITY_TOKENS = 8_000_000


def megabytes(field):
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024 / 1e6


def main():
    before = megabytes("VmRSS")
    canonical, history, tally = canonical_hash(), BlockHistory(), Tally(start=0)
    explainer = Explainer(canonical, _native.Index(canonical.native), history)
    worker = Description(
        engine="e", model="m", fingerprint="", state="live", accuracy="exact", block_size=BLOCK
    )
    history.take(Heartbeat("w", 1, 0, 0, b"", worker, 3, load=EngineLoad(capacity_tokens=CAPACITY_TOKENS)))
    for number in range(PROMPTS):
        tokens = array("I", [number]) * (BLOCK * PROMPT_BLOCKS)
        routed = RoutedPrompt(
            prompt=TokenPrompt(tokens, "m"),
            length=len(tokens),
            worker="w",
            description=worker,
            predicted=0,
            matches={},
            turns=read_turns(
                {"messages": [{"role": "user", "content": os.urandom(8).hex()} for _ in range(5)]}
            ),
        )
        lookup = explainer.look_up(routed)
        hashes = canonical.native.block_hashes(tokens, BLOCK, canonical.first_state("m", None, None), ())
        for mark in (b"\x01", b"\x00"):
            history.take(Update("w", 1, 0, hashes, mark * PROMPT_BLOCKS))
        tally.add(lookup.account(0), at=number, model="m", worker="w", tenant=f"tenant {number % 5000}")
    peak = megabytes("VmHWM") - before
    print(f"{PROMPTS * PROMPT_BLOCKS:,} blocks in {PROMPTS:,} conversations: {peak:.0f} MB at the most")


if __name__ == "__main__":
    main()
