"""SGLang with only the plugin, and a router that has only its URL. The models are tiny and random."""

import msgspec
import pytest

from harness.client import complete
from harness.engines.server import MODELS
from harness.engines.sglang import Sglang
from harness.live.sglang.configurations import EXTRA_BUFFER, LORA, PAGED, WINDOW
from harness.live.taps import check_a_late_start_and_a_loss, is_exact, total
from harness.processes import kvbus
from harness.router import ROUTER, start_router
from harness.traffic import MODEL
from harness.waiting import until

SIZES = "--max-total-tokens 3072 --context-length 2560 "
SETUPS = {
    "plain": ("llama", ""),
    "recurrent": ("qwen3-next", EXTRA_BUFFER + PAGED),
    "window": ("gemma3", WINDOW + PAGED),
}
PROMPT = {"model": MODEL, "prompt": list(range(1000, 1100)), "max_tokens": 1}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_late_start_and_a_loss_both_end_exact(processes, tmp_path, setup):
    model, flags = SETUPS[setup]
    server = Sglang(processes, model, flags=(SIZES + flags).split(), tap=True, own_events=False).wait()
    recording = tmp_path / f"sglang-live-snapshot-{setup}.jsonl.gz"
    check_a_late_start_and_a_loss(processes, server, "sglang", recording, whole_blocks=False)


def test_keys_reloads_and_flushes_beside_the_operators_own_events(processes):
    server = Sglang(processes, "llama", flags=(SIZES + PAGED + LORA).split(), tap=True).wait()
    adapter = {"lora_name": "sql", "lora_path": str(MODELS / "adapter")}
    with_adapter = PROMPT | {"model": f"{MODEL}:sql"}

    def check(body, hit):
        reply = complete(ROUTER, body)
        assert (reply.predicted_tokens, reply.cached_tokens) == (hit, hit)

    # SGLang's own events announce this prompt as plain text.
    complete(server.url, PROMPT | {"extra_key": "hidden"})
    server.read_events()
    events = [event for frames in server.batches for event in msgspec.msgpack.decode(frames[-1])[1]]
    assert [event["type"] for event in events] == ["AllBlocksCleared", "BlockStored"]
    assert events[1]["token_ids"] == PROMPT["prompt"][:96]

    server.administer("/load_lora_adapter", adapter)
    complete(server.url, with_adapter)
    start_router(processes, server.argument, serving=1, quick_heartbeats=True)
    until(is_exact)
    check(PROMPT, 0)
    check(with_adapter, 96)

    losses = total("losses")
    server.administer("/unload_lora_adapter", {"lora_name": "sql"})
    server.administer("/load_lora_adapter", adapter)
    until(lambda: total("losses") > losses and is_exact())
    server.follow()
    check(with_adapter, 0)
    server.wait_for_router()
    check(with_adapter, 96)
    check(PROMPT, 96)

    examined = kvbus("doctor", server.argument, "--probe").stdout
    assert "faults: 0" in examined and "warnings: 0" in examined, examined
    server.administer("/flush_cache", {})
    until(lambda: not total("gpu") and is_exact())
