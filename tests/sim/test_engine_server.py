"""The shipped engine, with no test wrapper, before real clients and the real bridge."""

import asyncio
import sys
from random import Random

import aiohttp
import anthropic
import openai
import pytest
from msgspec.structs import replace

import kvbus
from harness.ports import free_endpoint, free_ports
from harness.waiting import PATIENCE, listening, until, until_async
from kvbus.base.errors import KvbusError
from kvbus.sim.model import SimulatedModel
from kvbus.sim.publisher import EventPublisher
from kvbus.sim.server import EngineServer
from kvbus.sim.spec import EngineSpec
from support.serving import QUICK

MODEL = "simulated"
SMALL = EngineSpec(block_size=4, blocks=60, batch_tokens=32)
TEXT = "a turn that fills several blocks"


def run(check, engine=SMALL, timing=QUICK, **settings):
    """Await `check(server, post)` with a new server. `post` gives a request's status and JSON."""

    async def main():
        server = EngineServer("vllm", SimulatedModel(engine=engine, timing=timing, **settings))
        async with server.running(), aiohttp.ClientSession(server.url) as session:

            async def post(path, headers=None, **body):
                async with session.post(path, json=body, headers=headers) as response:
                    return response.status, await response.json()

            await check(server, post)

    asyncio.run(main())


async def completion(url, stream):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
        if not stream:
            whole = await client.completions.create(model=MODEL, prompt=TEXT)
            return whole.choices[0].text, whole.usage.prompt_tokens_details.cached_tokens
        chunks = await client.completions.create(
            model=MODEL, prompt=TEXT, stream=True, stream_options={"include_usage": True}
        )
        *words, last = [chunk async for chunk in chunks]
        return "".join(word.choices[0].text for word in words), last.usage.prompt_tokens_details.cached_tokens


async def chat(url, stream):
    asked = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}]}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
        if stream:
            async with client.chat.completions.stream(
                **asked, stream_options={"include_usage": True}
            ) as events:
                whole = await events.get_final_completion()
        else:
            whole = await client.chat.completions.create(**asked)
    return whole.choices[0].message.content, whole.usage.prompt_tokens_details.cached_tokens


async def response(url, stream):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key") as client:
        if stream:
            async with client.responses.stream(model=MODEL, input=TEXT) as events:
                whole = await events.get_final_response()
        else:
            whole = await client.responses.create(model=MODEL, input=TEXT)
    return whole.output_text, whole.usage.input_tokens_details.cached_tokens


async def message(url, stream):
    asked = {"model": MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": TEXT}]}
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key") as client:
        if stream:
            async with client.messages.stream(**asked) as events:
                whole = await events.get_final_message()
        else:
            whole = await client.messages.create(**asked)
    return whole.content[0].text, whole.usage.cache_read_input_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("ask", [completion, chat, response, message])
def test_each_apis_own_client_reads_the_answer_and_the_hit_on_the_tokenized_prompt(ask):
    async def check(server, post):
        prompt = {"prompt": TEXT} if ask is completion else {"messages": [{"role": "user", "content": TEXT}]}
        _, tokenized = await post("/tokenize", **prompt)
        reusable = (len(tokenized["tokens"]) - 1) // SMALL.block_size * SMALL.block_size
        answers = [await ask(server.url, stream) for stream in (False, True, False)]
        assert answers == [("one two three", cached) for cached in (0, reusable, reusable)]
        _, by_tokens = await post("/v1/completions", prompt=tokenized["tokens"])
        assert by_tokens["usage"]["prompt_tokens_details"]["cached_tokens"] == reusable

    run(check, answer_tokens=3)


def test_the_render_routes_give_the_tokens_of_the_same_chat_in_each_api():
    async def check(server, post):
        turns = [{"role": "user", "content": TEXT}]
        _, tokenized = await post("/tokenize", messages=[{"role": "system", "content": "Be brief."}, *turns])
        _, of_responses = await post("/v1/responses/render", instructions="Be brief.", input=TEXT)
        _, of_messages = await post("/v1/messages/render", system="Be brief.", messages=turns)
        assert of_responses["token_ids"] == of_messages["token_ids"] == tokenized["tokens"]
        assert TEXT.encode() in bytes(tokenized["tokens"])

    run(check)


@pytest.mark.parametrize(
    ("limits", "length", "reason"),
    [
        ({"max_tokens": 2}, 2, "length"),
        ({"max_tokens": 9}, 3, "stop"),
        ({"max_tokens": 9, "ignore_eos": True}, 9, "length"),
    ],
)
def test_an_answer_ends_by_itself_or_at_the_requests_limit(limits, length, reason):
    async def check(server, post):
        _, answer = await post("/v1/completions", prompt=TEXT, **limits)
        (choice,) = answer["choices"]
        assert (len(choice["text"].split()), choice["finish_reason"]) == (length, reason)

    run(check, answer_tokens=3)


def test_bad_requests_are_refused_and_leave_the_engine_serving():
    async def check(server, post):
        for prompt in (None, "", ["a", "b"], [-1], [2**32], 7, "x" * 240):
            status, answer = await post("/v1/completions", prompt=prompt)
            assert (status, ";" in answer["error"]["message"]) == (400, True)
        refused = [
            await post("/v1/completions", prompt="hi", max_tokens=0),
            await post("/v1/completions", {"X-data-parallel-rank": "1"}, prompt="hi"),
            await post("/v1/chat/completions", messages=[1]),
            await post("/v1/messages"),
            await post("/tokenize", prompt=None),
        ]
        assert {status for status, _ in refused} == {400}
        assert (await post("/v1/completions", prompt="hi", model="other"))[0] == 404
        assert (await post("/v1/responses", input="hi", previous_response_id="resp_1"))[0] == 404
        assert (await post("/v1/completions", prompt="x" * 225))[0] == 200  # it just fills the cache

    run(check)


def test_it_says_why_it_cannot_start():
    with pytest.raises(KvbusError, match="the trtllm plugin has no `imitation`"):
        EngineServer("trtllm", SimulatedModel())

    async def check(server, post):
        taken = EventPublisher(events=server.publishers[0].events, replay=free_endpoint())
        with pytest.raises(KvbusError, match="cannot bind"):
            await EngineServer("vllm", SimulatedModel(), publishers=[taken]).running().__aenter__()

    run(check)


def test_the_bridge_sees_the_load_and_closed_connections_free_it(processes):
    async def check(server, post):
        bus = free_endpoint()
        processes.bridge(bus, {"engine": "vllm", "url": server.url}, heartbeat=0.05, load_interval=0.05)
        with kvbus.connect(bus) as index:

            def loads():
                return [worker.load for worker in index.workers().values() if worker.load]

            requests = [
                asyncio.create_task(post("/v1/completions", prompt=TEXT, stream=stream))
                for stream in (True, False, True)
            ]
            await until_async(lambda: [(load.running, load.waiting) for load in loads()] == [(2, 1)])
            assert loads()[0].kv_used > 0
            for request in requests:
                request.cancel()
            await until_async(lambda: loads() == [kvbus.EngineLoad(kv_used=0, capacity_tokens=400_000)])

    run(
        check,
        engine=replace(SMALL, blocks=100_000, max_sequences=2),
        timing=replace(QUICK, decode_ms=20),
        answer_tokens=100_000,
    )


def test_the_bridge_predicts_each_ranks_hits_through_evictions(processes):
    random = Random(1)
    prompts = [[]]
    for _ in range(12):
        prompts.append(random.choice(prompts)[: random.randrange(40)] + random.choices(range(50_000), k=30))

    def new_request():
        adapter = random.choice([None, None, "sql"])
        salt = random.choice([None, None, "sql"])
        return random.randrange(2), random.choice(prompts[1:]), adapter, salt

    async def check(server, post):
        async def serve(rank, tokens, adapter, salt, output):
            header = {"X-data-parallel-rank": str(rank)}
            body = {"model": adapter, "prompt": tokens, "cache_salt": salt, "max_tokens": output}
            _, answer = await post("/v1/completions", header, **body)
            return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

        async def crowd():
            await asyncio.gather(*(serve(*new_request(), output=40) for _ in range(12)))

        await crowd()  # the bridge can learn of these only from the replay sockets
        bus = free_endpoint()
        processes.bridge(bus, {"engine": "vllm", "url": server.url}, heartbeat=0.02)
        with kvbus.connect(bus) as index:

            def caught_up():
                workers = sorted(index.workers().items())
                applied = [worker.counters.get("batches") for _, worker in workers if worker.state == "live"]
                return applied == [publisher.sequence for publisher in server.publishers] and workers

            hits = []
            for turn in range(80):
                workers = await until_async(caught_up)
                rank, tokens, adapter, salt = new_request()
                name, worker = workers[rank]
                predicted = index.match(tokens, MODEL, adapter=adapter, salt=salt).get(name, 0)
                hits.append(await serve(rank, tokens, adapter, salt, output=1))
                assert (predicted, worker.accuracy) == (hits[-1], "exact")
                if turn == 40:
                    await crowd()
        assert len(set(hits)) > 4
        assert all(
            b"BlockRemoved" in b"".join(payload for _, payload in each._kept) for each in server.publishers
        )

    run(check, engine=replace(SMALL, ranks=2), adapters=["sql"], answer_tokens=40)


def test_a_fleet_runs_as_a_process_until_it_is_signalled(processes):
    port = free_ports(2)
    program = f"""
from kvbus.cli.process import serve
from kvbus.sim.model import SimulatedModel
from kvbus.sim.server import EngineServer, serve_forever

serve(serve_forever([EngineServer("vllm", SimulatedModel(), port={port} + number) for number in range(2)]))
"""
    process = processes.launch("fleet", sys.executable, "-c", program)
    until(lambda: listening(port) and listening(port + 1))
    process.terminate()
    assert process.wait(PATIENCE) == 0
