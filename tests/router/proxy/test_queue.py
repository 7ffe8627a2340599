"""Tenants and priorities in the real router's queue."""

from harness.waiting import until
from support.rig import MODEL
from support.router import finish


def test_the_queue_is_fair_by_key_and_its_report_says_who_waited(front, server, tmp_path):
    engine = server()
    (keys := tmp_path / "keys").write_text("f tenant=flood\no tenant=other\nu tenant=urgent priority=2\n")
    limits = ("--set", "queue=first_come", "--set", "busy_requests=1", "--set", "queue_limit=5")
    router = front([engine], "--api-keys", keys, *limits)

    def send(key, waiting, **fields):
        body = {"model": MODEL, "prompt": key, **fields}
        connection = router.send("POST", "/v1/completions", body, Authorization=f"Bearer {key}")
        until(lambda: engine.seen and router.metric("waiting") == waiting)
        return connection

    engine.fault = "hold"
    flood = [send("f", waiting, priority=-9) for waiting in range(6)]
    others = []
    for key, fields in (("o", {}), ("u", {"priority": -9})):
        others.append(send(key, 5, **fields))
        displaced = finish(flood.pop())
        assert (displaced.status, displaced.headers["Retry-After"]) == (429, "1")
    engine.fault = None
    assert {finish(each).status for each in flood + others} == {200}

    seen = [(each.body["prompt"], each.body.get("priority")) for each in engine.seen]
    assert seen[:2] == [("f", 0), ("u", -2)]
    assert ("o", None) in seen[2:4]
    until(lambda: router.get("/report").json["queue"]["reasons"] == {"busy": 7})
    assert router.get("/report").json["queue"]["tenants"]["other"]["requests"] == 1


def test_a_follow_up_waits_for_its_worker_and_a_low_tenant_is_low_unasked(front, api_server, tmp_path):
    engine = api_server()
    (keys := tmp_path / "keys").write_text("batch priority=-1\n")
    router = front([engine], "--api-keys", keys, "--set", "queue=first_come", "--set", "busy_requests=1")
    router.headers = {"Authorization": "Bearer batch"}
    assert router.complete().status == 200
    assert engine.seen[-1].body["priority"] == 1

    earlier = router.post("/v1/responses", model=MODEL, input="hello").json["id"]
    body = {"model": MODEL, "input": "more", "previous_response_id": earlier}
    held = router.post("/reservations", model=MODEL, token_ids=[1]).json["id"]
    follow_up = router.send("POST", "/v1/responses", body)
    until(lambda: router.metric("waiting") == 1)
    router.call("DELETE", f"/reservations/{held}")
    assert finish(follow_up).status == 200
