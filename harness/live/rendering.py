"""Checks the tokens that a tap renders against those that its engine serves, directly and through a router."""

from typing import Any
from urllib.error import HTTPError

import pytest

from harness.client import Body, Reply, complete, fetch, metric
from harness.engines.server import Server
from harness.live.agent_shapes import SHAPES
from harness.processes import Processes
from harness.router import PATIENT, ROUTER, start_router
from harness.traffic import MODEL
from harness.waiting import until
from kvbus.upstream.apis import APIS
from kvbus.upstream.tokenizer.long_prompts import SHORTEST_KEPT

_CHAT = "/v1/chat/completions"
_PATHS = (_CHAT, "/v1/responses", "/v1/messages")
_TENANT = {"Authorization": "Bearer first-key"}


def request_to(path: str, turns: list[Body]) -> Body:
    if path == "/v1/responses":
        return {"model": MODEL, "input": turns, "max_output_tokens": 16, "store": False}
    return {"model": MODEL, "messages": turns, "max_tokens": 1}


def usage_of(path: str, reply: Reply) -> Any:
    """In the shape of a chat's."""
    return APIS[path].usage(reply.raw.encode(), reply.raw.encode())


def hit_of(path: str, reply: Reply) -> int:
    return (usage_of(path, reply).get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def is_cached_whole(url: str, tokens: list[int], salt: str, block_size: int = 1) -> bool:
    """A longer prompt hits all the whole blocks of one that it starts with."""
    reply = complete(url, {"model": MODEL, "prompt": [*tokens, 0], "max_tokens": 1, "cache_salt": salt})
    return reply.cached_tokens >= len(tokens) // block_size * block_size


def check_shapes(server: Server, block_size: int) -> list[tuple[str, Body]]:
    """Each request that the engine serves was cached with the rendered tokens. Return those requests."""
    chat = request_to(_CHAT, [{"role": "user", "content": "What is in the log? " * 9}])
    served, wrong = [], []
    for name, (path, body) in {"chat": (_CHAT, chat), **SHAPES}.items():
        try:
            length = usage_of(path, fetch(server.url + path, {**body, "cache_salt": name}))["prompt_tokens"]
        except HTTPError as error:
            assert error.code != 404
            continue
        served.append((path, body))
        tokens = fetch(f"{server.url}{path}/render", {**body, "stream": True}).json["token_ids"]
        if len(tokens) != length or not is_cached_whole(server.url, tokens, name, block_size):
            wrong.append(name)
    print(f"\nthe engine serves {len(served)} of {len(SHAPES) + 1} shapes")
    assert not wrong
    assert len(served) > len(SHAPES) * 2 / 3
    return served


def check_rendering_has_no_effect(server: Server) -> None:
    for path in _PATHS:
        body = request_to(path, [{"role": "user", "content": "Only render this. " * 30}])
        body = {**body, "cache_salt": f"unused {path.rpartition('/')[2]}"}
        fetch(f"{server.url}{path}/render", body)
        assert hit_of(path, fetch(server.url + path, body)) == 0
        with pytest.raises(HTTPError, match="400"):
            fetch(f"{server.url}{path}/render", {"model": MODEL, "input": 7, "messages": 7})
    follow_up = {"model": MODEL, "input": "More?", "previous_response_id": "resp_1"}
    with pytest.raises(HTTPError, match="400"):
        fetch(f"{server.url}/v1/responses/render", follow_up)


def check_router(
    processes: Processes, server: Server, engine: str, requests: list[tuple[str, Body]], *, long_turns: bool
) -> None:
    """A tenant's hits are predicted, and the engine is never asked to tokenize an imitation."""
    keys = processes.folder / "keys"
    keys.write_text("first-key\n")
    start_router(
        processes, f"{engine}={server.url}", "--api-keys", keys, *PATIENT, serving=1, quick_heartbeats=True
    )
    server.follow()
    for path, body in requests:
        _wait_for_predicted_hit(server, path, body)
    for path in _PATHS if long_turns else ():
        _check_long_conversation(server, path)
    assert metric(ROUTER, "kvbus_router_comparisons_total", verdict="template") == 0
    assert _posts(server, "/tokenize") == 0


def _wait_for_predicted_hit(server: Server, path: str, body: Body) -> None:
    """Repeat the request once its events have reached the router, which tokenizes again after a wrong prediction."""

    def is_predicted() -> bool:
        server.wait_for_router()
        reply = fetch(ROUTER + path, body, _TENANT)
        return reply.predicted_tokens == hit_of(path, reply)

    fetch(ROUTER + path, body, _TENANT)
    until(is_predicted, f"the hit of {str(body)[:300]} to be predicted", 30)


def _check_long_conversation(server: Server, path: str) -> None:
    turns = [{"role": "user", "content": f"{path} has a log." + " the" * SHORTEST_KEPT}]
    _wait_for_predicted_hit(server, path, request_to(path, turns))
    for number in range(2):
        turns += [
            {"role": "assistant", "content": f"Part {number} is read."},
            {"role": "user", "content": "Now read this. " * 30},
        ]
        before = _posts(server, f"{path}/render")
        _wait_for_predicted_hit(server, path, request_to(path, turns))
        # Two excerpts, whose join serves the repeats too. A whole prompt would be one call, or a third.
        assert _posts(server, f"{path}/render") == before + 2


def _posts(server: Server, path: str) -> int:
    return server.process.log.count(f'"POST {path} ')
