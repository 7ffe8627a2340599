"""Adapters that come and go while the router runs."""

import time
from concurrent.futures import ThreadPoolExecutor

from support.rig import MODEL

TEXT = "a prompt that is long enough to fill several blocks of sixteen"


def test_the_first_request_after_a_load_or_an_unload_is_served(front, api_server):
    first, second = api_server(), api_server()
    router = front([first, second])
    first.adapters.append("sql")
    assert router.complete(TEXT, model="sql").headers["X-Kvbus-Worker"] == first.name
    router.wait_until_cached({"prompt": TEXT}, lora_name="sql")

    # The router knows of the adapter only on the worker that has just lost it.
    first.adapters.clear()
    second.adapters.append("sql")
    reply = router.complete(TEXT, model="sql")
    assert (reply.status, reply.headers["X-Kvbus-Worker"]) == (200, second.name)
    second.adapters.clear()
    assert [router.complete(TEXT, model="sql").status for _ in range(2)] == [404, 404]
    assert router.booked() == 0


def test_unknown_names_cost_an_engine_at_most_one_listing_a_second(front, api_server):
    engine = api_server()
    router = front([engine])
    started, before = time.monotonic(), engine.listings
    with ThreadPoolExecutor(40) as pool:
        statuses = set(pool.map(lambda number: router.complete(model=f"guess-{number}").status, range(40)))
    # The bridge also reads the listing, every 10 seconds. A slower machine only raises this bound.
    assert (statuses, engine.listings - before <= 2 + 1.1 * (time.monotonic() - started)) == ({404}, True)


def test_an_adapter_with_the_models_own_name_is_predicted(front, api_server):
    router = front([api_server(adapters=[MODEL])])
    router.complete(TEXT)
    router.wait_until_cached({"prompt": TEXT}, lora_name=MODEL)
    assert router.complete(TEXT).headers["X-Kvbus-Predicted-Tokens"] == "48"
