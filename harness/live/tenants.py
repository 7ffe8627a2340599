"""Two tenants send one prompt on each API, through two routers that have only the keys file in common."""

import re
from dataclasses import dataclass
from urllib.error import HTTPError

import pytest

from harness.client import Reply, fetch
from harness.engines.server import Server
from harness.processes import Processes
from harness.router import PATIENT
from harness.traffic import MODEL
from harness.waiting import until

APIS = ("completions", "chat/completions", "responses", "messages")
_BUS = "tcp://127.0.0.1:7650"
_ROUTERS = ("http://127.0.0.1:8092", "http://127.0.0.1:8093")


@dataclass(frozen=True)
class Client:
    key: str
    router: str = _ROUTERS[0]

    def send(self, path: str, body: dict[str, object] | None = None) -> Reply:
        body = body and {"model": MODEL} | body
        return fetch(f"{self.router}/v1/{path}", body, {"Authorization": f"Bearer {self.key}"})


def start_routers(processes: Processes, server: Server) -> None:
    keys = processes.folder / "keys"
    keys.write_text("first-key\nsecond-key\n")
    for url, engines in zip(_ROUTERS, ([server.argument], []), strict=True):
        port = url.rpartition(":")[2]
        router = processes.start(
            "router", *engines, "--bus", _BUS, "--port", port, "--api-keys", keys, *PATIENT
        )
        router.wait_until(lambda url=url: '"state":"live"' in fetch(f"{url}/workers").raw)


def check_caches_are_apart(api: str) -> None:
    """The hits are those that the engine reports."""
    body = _request_for(api, f"{api} has the minutes of the board. " + "The orchard will be sold. " * 30)
    first, second = Client("first-key"), Client("second-key")
    hits = [_hit(client.send(api, body)) for client in (first, first, second)]
    until(lambda: first.send(api, body).predicted_tokens == hits[1])
    hits.append(_hit(Client("first-key", _ROUTERS[1]).send(api, body)))
    print(f"{api}: first key {hits[0]} and {hits[1]}, second key {hits[2]}, first key again {hits[3]}")
    assert hits[2] == 0
    assert hits[3] == hits[1] > hits[0]


def check_stored_responses_are_apart() -> None:
    stored = Client("first-key").send("responses", _request_for("responses", "Hello") | {"store": True}).json
    follow_up = _request_for("responses", "More?") | {"previous_response_id": stored["id"]}
    for router in _ROUTERS:
        for path, body in ((f"responses/{stored['id']}", None), ("responses", follow_up)):
            assert Client("first-key", router).send(path, body).json["output"]
            with pytest.raises(HTTPError, match="404"):
                Client("second-key", router).send(path, body)


def _request_for(api: str, text: str) -> dict[str, object]:
    if api == "responses":
        return {"input": text, "max_output_tokens": 50}
    if api == "completions":
        return {"prompt": text, "max_tokens": 2}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2}


def _hit(reply: Reply) -> int:
    found = re.search(r'"(?:cached|cache_read_input)_tokens": ?(\d+)', reply.raw)
    return int(found[1]) if found else 0
