"""Records what the tap's own socket gives a reader that starts late, with the cache's answers to probes."""

import sglang

from harness.recordings import message_line, probe_line, write_recording
from harness.tap import TapClient
from kvbus_sglang.tap.serving.rank import RankTap

from .cases import ADAPTERS, NEVER_CACHED, lora_id, next_request


def tap_of(engine, *, is_shared):
    sizes = {"window": engine.case.window, "state": engine.case.states}
    return RankTap(engine.cache, 0, is_shared=is_shared, pools={kind for kind in sizes if sizes[kind]})


def _records(engine):
    case = engine.case
    # The cases with scopes stand for a server whose operator has turned on SGLang's own events too.
    tap = tap_of(engine, is_shared=case.scoped)
    tap.set_adapters({name: lora_id(name) for name in ADAPTERS})
    traffic = case.traffic()
    reader = None
    for number in range(case.requests):
        if number == case.requests // 2:
            reader = TapClient(tap.describe())
            yield from map(message_line, reader.snapshot())
        if case.flushes and number in (case.requests // 8, 7 * case.requests // 8):
            engine.flush()
        prompt, output, *scope = next_request(traffic)
        # No probe has the key, so these pages must not match, nor take the equal pages of others with them.
        extra_key = "hidden" if case.scoped and number % 5 == 0 else None
        for _ in engine.serve(prompt, output, *scope, extra_key):
            probe = traffic.variation()
            tokens = [*probe.tokens, NEVER_CACHED]
            cached, _ = engine.match(tokens, *probe.scope)
            if tap.is_shared:
                engine.cache.take_events()
            tap.publish()
            if reader:
                yield from map(message_line, reader.new_messages())
                yield probe_line(tokens, probe.scope, cached)
    reader.close()


def record(engine_class, case, path):
    engine = engine_class(case, lambda params: setattr(params, "kvbus_events_are_private", not case.scoped))
    header = {
        "engine": "sglang",
        "version": sglang.__version__,
        "model": "example/hybrid-swa-20b",
        "about": "A late start on the tap's socket, under memory pressure.",
        "origin": f"SGLang's own {engine.origin}, run on a CPU. No model or server ran: "
        f"a driver schedules one request at a time and makes up the tokens. {engine.case}",
        "options": {"tap": True},
    }
    write_recording(path, header, _records(engine))
    engine.close()
