"""Which workers of a disaggregated fleet are long enough for a request."""

import pytest

from kvbus.router.context import RequestContext
from kvbus.router.eligibility.context_lengths import long_enough
from kvbus.router.fleet.worker import FleetWorker
from kvbus.stream.messages import Description
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer.routes import Tokens


def worker(engine, role, length):
    description = Description(
        engine=engine,
        model="m",
        fingerprint="",
        state="live",
        accuracy="exact",
        block_size=16,
        context_length=length,
    )
    return FleetWorker(
        name=f"{role} {length}",
        url="http://w",
        engine=engine,
        model="m",
        role=role,
        context_length=length,
        description=description,
        bridge="",
        alive_at=0.0,
    )


@pytest.mark.parametrize(
    ("engine", "prompt", "kept"),
    [
        ("vllm", 90, {"decode 400", "prefill 100", "prefill 200"}),  # a prefill makes only one token
        ("vllm", 150, {"decode 400", "prefill 200"}),
        ("vllm", 300, {"decode 400"}),  # it can serve the request alone
        ("sglang", 300, {"decode 400", "prefill 200"}),  # it cannot, so the longest prefill worker refuses
    ],
)
def test_each_leg_goes_where_it_fits(engine, prompt, kept):
    sizes = ("prefill", 100), ("prefill", 200), ("decode", 100), ("decode", 400)
    workers = [worker(engine, role, length) for role, length in sizes]
    request = RequestContext(method="POST", route="/v1/completions")
    request.body = RequestBody.from_json({"prompt": "text", "max_tokens": 20}, workers[0])
    request.tokens[engine] = Tokens([7] * prompt)
    assert {each.name for each in long_enough(request, workers)} == kept
