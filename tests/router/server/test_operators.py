"""Who may use the operators' routes, and what a web page may do."""

from contextlib import nullcontext

import pytest
from multidict import CIMultiDict

from kvbus.http.errors import Forbidden
from kvbus.router.server.callers import check_operator
from support.rig import MODEL
from support.router import Router

PAGE = {"Origin": "https://elsewhere.example", "Content-Type": "text/plain"}


@pytest.mark.parametrize(
    ("peer", "headers", "on_main_port", "on_admin_port"),
    [
        ("127.0.0.1", {"Host": "localhost:8090"}, True, True),
        ("127.0.0.1", {}, True, True),
        ("::1", {"Host": "[::1]:8090"}, True, True),
        ("::ffff:127.0.0.1", {"Host": "127.0.0.1"}, True, True),
        ("127.0.0.1", {"Host": "Gpu-1.example:8090"}, True, True),
        ("192.0.2.1", {"Host": "localhost"}, False, True),
        ("::ffff:192.0.2.1", {"Host": "router.kvbus.svc"}, False, True),
        ("", {}, False, True),
        ("127.0.0.1", {"X-Forwarded-For": "127.0.0.1"}, False, True),
        ("127.0.0.1", {"forwarded": "for=192.0.2.1"}, False, True),
        ("127.0.0.1", {"X-Real-IP": "192.0.2.1"}, False, True),
        ("127.0.0.1", {"Via": "1.1 proxy"}, False, True),
        ("127.0.0.1", {"Host": "rebound.example:8090"}, False, False),
        ("127.0.0.1", {"Host": "127.0.0.1.rebound.example"}, False, False),
        ("127.0.0.1", {"Host": "rebound.example", "X-Forwarded-For": "192.0.2.1"}, False, False),
        ("127.0.0.1", {"Host": "[broken"}, False, False),
        ("127.0.0.1", {"Origin": "null"}, False, False),
        ("192.0.2.1", PAGE, False, False),
    ],
)
def test_who_is_an_operator_while_there_is_no_token(peer, headers, on_main_port, on_admin_port):
    for is_admin_port, is_allowed in ((False, on_main_port), (True, on_admin_port)):
        with nullcontext() if is_allowed else pytest.raises(Forbidden, match="KVBUS_ROUTER_TOKEN"):
            check_operator(peer, CIMultiDict(headers), is_admin_port=is_admin_port, own_name="gpu-1.example")


def test_with_no_flag_neither_a_page_nor_a_proxys_client_is_an_operator(front, server):
    engine = server()
    router = front([engine])
    paths = router.get("/openapi.json").json["paths"]
    own_paths = (
        "/match /query /explain /select /reservations /reservations/{id} /drain /workers /openapi.json"
    )
    proxied = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1"}
    for router.headers in (PAGE, {"X-Forwarded-For": "192.0.2.1"}, {"Host": "rebound.example"}):
        for path in own_paths.split():
            method = next(iter(paths[path])).upper()
            assert router.call(method, path.replace("{id}", "1"), {"worker": engine.name}).status == 403
        assert [router.get(path).status for path in ("/health", "/metrics")] == [200, 200]

    for router.headers in (proxied, {"Host": "llm.example"}):
        assert router.complete().status == 200
        assert router.get("/v1/models").status == 200
    router.headers = {"Host": "rebound.example", "User-Agent": "Mozilla/5.0"}
    assert [router.get(path).status for path in ("/v1/models", "/v1/responses/resp_1")] == [403, 403]
    router.headers = PAGE
    for refused in (router.complete(), router.call("OPTIONS", "/v1/completions"), router.get("/v1/models")):
        assert (refused.status, "Access-Control-Allow-Origin" in refused.headers) == (403, False)
        assert "--cors-origin" in refused.json["error"]["message"]
    router.headers = {}
    assert (len(engine.seen), router.workers()[engine.name]["drained"]) == (2, False)


def test_the_token_is_taken_as_a_bearer_token_from_anywhere_and_reaches_no_engine(processes, server):
    engine = server()
    router = Router(
        processes, f"vllm={engine.url}", "--cors-origin", "*", env={"KVBUS_ROUTER_TOKEN": "sesame"}
    )
    assert router.get("/metrics").status == 401
    router.headers = {"Authorization": "bearer sesame", "Host": "llm.example", "X-Forwarded-For": "192.0.2.1"}
    router.wait_for(1)
    assert router.get("/metrics").status == router.post("/match", model=MODEL, token_ids=[1]).status == 200
    assert router.complete().status == 200
    assert all("sesame" not in str(seen.headers) for seen in (*engine.seen, *engine.tokenized))
