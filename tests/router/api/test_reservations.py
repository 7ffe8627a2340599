from harness.waiting import until
from support.rig import MODEL
from support.router import Router, finish
from support.serving import tokenize
from support.vllm import worker

BODY = {"prompt": "x" * 100}
PROMPT = {"model": MODEL, "token_ids": tokenize(BODY)}


def test_a_reservation_books_load_until_it_is_released(front, server):
    router = front([server(), server(adapters=["sql"])], "--set", "guess_seconds=0")
    name = router.complete(**BODY).headers["X-Kvbus-Worker"]
    router.wait_until_cached(BODY)
    chosen = {
        "worker": name,
        "url": f"http://{name}",
        "headers": {},
        "cached_tokens": 96,
        "prefill_tokens": 4,
    }
    assert router.post("/select", **PROMPT).json == chosen
    assert router.booked() == 0

    reply = router.post("/reservations", **PROMPT, id="r1")
    assert (reply.status, reply.json) == (201, chosen | {"id": "r1"})
    assert router.post("/reservations", **PROMPT, id="r1").status == 409
    assert router.workers()[name]["load"] == {"requests": 1, "prefill_tokens": 4, "decode_tokens": 100}
    assert router.post("/reservations/r1/prefill_complete").status == 200
    assert router.workers()[name]["load"]["prefill_tokens"] == 0
    assert [router.call("DELETE", "/reservations/r1").status for _ in range(2)] == [200, 404]
    assert router.booked() == 0

    (other,) = router.workers().keys() - {name}
    assert router.post("/reservations", **PROMPT, worker=other).json["cached_tokens"] == 0
    able = router.post("/select", **PROMPT, lora_name="sql").json["worker"]
    assert router.workers()[able]["adapters"] == ["sql"]
    assert router.post("/select", **PROMPT, lora_name="other").status == 404


def test_a_reservation_expires_but_the_proxys_lasts_as_long_as_its_request(front, server):
    engine = server()
    router = front([engine], "--set", "reservation_seconds=1")
    engine.fault = "hold"
    running = router.send("POST", "/v1/completions", {"model": MODEL} | BODY)
    until(lambda: engine.seen)
    router.post("/reservations", **PROMPT, id="lost")
    until(lambda: router.metric("expired_total"))
    assert (router.call("DELETE", "/reservations/lost").status, router.booked()) == (404, 1)
    engine.fault = None
    assert finish(running).status == 200


def test_requests_wait_while_every_worker_is_busy(front, server):
    engine = server()
    router = front(
        [engine], *("--set", "queue=first_come", "--set", "busy_requests=1", "--set", "queue_limit=2")
    )
    router.post("/reservations", **PROMPT, id="first")
    leaving = router.send("POST", "/reservations", PROMPT)
    until(lambda: router.metric("waiting") == 1)
    staying = router.send("POST", "/v1/completions", {"model": MODEL} | BODY)
    until(lambda: router.metric("waiting") == 2)
    assert router.complete().status == 429
    leaving.close()
    until(lambda: router.metric("waiting") == 1)
    assert not engine.seen
    router.call("DELETE", "/reservations/first")
    assert finish(staying).status == 200
    until(lambda: router.booked() == 0)

    router.post("/reservations", **PROMPT)
    stranded = router.send("POST", "/v1/completions", {"model": MODEL} | BODY)
    until(lambda: router.metric("waiting") == 1)
    router.post("/drain", worker=engine.name)
    assert finish(stranded).status == 503


def test_a_disaggregated_fleet_is_chosen_from_by_role(processes, server, bus_address):
    engines = {role: server() for role in ("prefill", "decode")}
    tables = (worker(each.ranks[0], role, role=role, url=each.url) for role, each in engines.items())
    processes.bridge(bus_address, *tables)
    router = Router(processes, bus=bus_address).wait_for(2)
    assert [router.post("/select", **PROMPT, role=role).json["worker"] for role in engines] == list(engines)


def test_a_waiting_reservation_keeps_its_id_until_it_is_released(front, server):
    router = front([server()], "--set", "queue=first_come", "--set", "busy_requests=1")
    router.post("/reservations", **PROMPT)
    waiting = router.send("POST", "/reservations", PROMPT | {"id": "mine"})
    until(lambda: router.metric("waiting") == 1)
    assert router.post("/reservations", **PROMPT, id="mine").status == 409
    assert router.call("DELETE", "/reservations/mine").status == 200
    assert "released while it waited" in finish(waiting).json["error"]
    assert (router.metric("waiting"), router.booked()) == (0, 1)
