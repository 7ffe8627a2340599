"""Records a tapped cache's messages, from SGLang's own publisher, with its answers to probes."""

import itertools
import json
from collections import Counter

import msgspec
import sglang
import zmq
from sglang.srt.disaggregation import kv_events

from harness.recordings import message_line, probe_line, write_recording

from .cases import NEVER_CACHED, next_request

_endpoints = (f"inproc://kv-events-{n}" for n in itertools.count())


class Subscription:
    """SGLang's ZMQ publisher, and a consumer that takes nothing but the stock types."""

    def __init__(self, cache):
        endpoint = next(_endpoints)
        config = json.dumps({"publisher": "zmq", "endpoint": endpoint})
        self._cache, self._publisher = cache, kv_events.EventPublisherFactory.create(config, 0)
        self._subscriber = zmq.Context.instance().socket(zmq.SUB)
        self._subscriber.rcvtimeo = 30_000
        self._subscriber.subscribe(b"")
        self._subscriber.connect(endpoint)
        self._clock = itertools.count(1_700_000_000.0, 0.25)  # keeps files repeatable
        self.reports = []

    def messages(self):
        if not (events := self._cache.take_events()):
            return
        self._publisher.publish(kv_events.KVEventBatch(ts=next(self._clock), events=events))
        frames = self._subscriber.recv_multipart()
        self.reports.append(events[-1].kvbus)
        if not any(isinstance(token, tuple) for e in events for token in getattr(e, "token_ids", ())[:1]):
            msgspec.msgpack.decode(frames[2], type=kv_events.KVEventBatch)  # which refuses EAGLE's own pairs
        yield message_line(frames)

    def close(self):
        self._subscriber.close(linger=0)
        self._publisher.shutdown()


def _records(engine, subscription):
    case = engine.case
    traffic = case.traffic()
    stretch = case.requests // (case.flushes + 1)

    def probe():
        prompt = traffic.variation()
        tokens = [*prompt.tokens, NEVER_CACHED]
        cached, _ = engine.match(tokens, *prompt.scope)
        yield from subscription.messages()
        yield probe_line(tokens, prompt.scope, cached)

    yield from subscription.messages()
    for number in range(case.requests):
        if number % stretch == 0 and 0 < number // stretch <= case.flushes:
            engine.flush()
            for _ in range(8):
                yield from probe()
        for _ in engine.serve(*next_request(traffic)):
            yield from probe()


def record(engine, path):
    case, subscription = engine.case, Subscription(engine.cache)
    records = list(_records(engine, subscription))
    subscription.close()
    engine.close()
    if off := subscription.reports[-1].get("off"):
        raise SystemExit(f"{path.name}: the tap switched itself off: {off}")
    config = {"page_size": case.page_size, "sliding_window_size": case.window, "enable_lora": case.scoped}
    config |= {"max_mamba_cache_size": case.states, "enable_hierarchical_cache": bool(case.hicache)}
    config |= {"kv_events_config": {"publisher": "zmq", "format": case.event_format}}
    config |= {"speculative_algorithm": "EAGLE" if case.eagle else None}
    header = {
        "engine": "sglang",
        "version": sglang.__version__,
        "model": "example/hybrid-swa-20b",
        "block_size": case.page_size,
        "about": f"{'Recurrent' if case.states else 'Sliding-window'} model under memory pressure, with the cache tap.",
        "origin": f"SGLang's own {engine.origin} and ZMQ publisher, run on a CPU. No model or server ran: "
        f"a driver schedules one request at a time and makes up the tokens. {case}",
        "config": config,
    }
    write_recording(path, header, records)
    pools = [pool for report in subscription.reports for pool in report.get("pools", [report])]
    counts = (
        f"{sum(len(pool.get(key, ())) for pool in pools)} {key}" for key in ("dead", "host_live", "host_dead")
    )
    print(
        f"{path}: {Counter(r['type'] for r in records)['probe']} probes; pages reported: {', '.join(counts)}"
    )
