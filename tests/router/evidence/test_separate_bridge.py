"""What a router learns reaches every consumer of a bridge in another process."""

from harness.waiting import until
from support.rig import MODEL
from support.router import Router
from support.serving import Server


def test_the_label_follows_the_routers_reports(processes, bus, index):
    with Server() as server:
        processes.bridge(bus, {"engine": "vllm", "name": "w", "url": server.url})
        router = Router(processes, bus=bus).wait_for(1)
        bodies = [{"model": MODEL, "prompt": f"Note {number} on the weather. " * 4} for number in range(6)]
        for body in bodies:
            router.complete(**body)
            router.wait_until_cached(body)
        assert until(lambda: index.workers().get("w")).accuracy == "exact"

        server.empty_caches_silently()
        for body in bodies:
            router.complete(**body)
        until(lambda: index.workers()["w"].accuracy == "at_most")

        router.complete(vllm_xargs={"kv_cache_report_mode": "full"})
        until(lambda: "copies are not counted" in " ".join(index.workers()["w"].reasons))
