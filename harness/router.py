"""`kvbus router` on its default port, as it is run inside a network namespace."""

from typing import Any

from harness.client import fetch
from harness.processes import Process, Processes

ROUTER = "http://127.0.0.1:8090"
PATIENT = ("--tokenize-timeout", 60)  # an engine that shares a CPU can be slow to tokenize


def workers() -> dict[str, Any]:
    return fetch(f"{ROUTER}/workers").json


def serving_workers() -> int:
    return sum(each["state"] == "live" and each["healthy"] for each in workers().values())


def start_router(
    processes: Processes, *arguments: object, serving: int, quick_heartbeats: bool = False
) -> Process:
    """Return when `serving` workers can be routed to.

    Heartbeats carry the count of batches for which a comparison waits, so quick ones make it quick.
    """
    if quick_heartbeats:
        config = processes.folder / "router.toml"
        config.write_text("heartbeat = 0.02\n")
        arguments += ("--config", config)
    router = processes.start("router", *arguments)
    router.wait_until(lambda: serving_workers() >= serving)
    return router
