import json

import openai
import pytest
from tokenizers import Tokenizer, models

from harness.client import STREAMED
from harness.processes import toml
from support.engines import ZmqEngine
from support.rig import MODEL
from support.router import Router
from support.serving import tokenize
from support.vllm import batch, stored, worker

TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
TEXT = "a prompt that is long enough to fill several blocks of sixteen"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_client_works_and_each_turn_goes_where_its_cache_is(front, server):
    router = front([server(), server(adapters=["sql"])])
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="key", max_retries=0)
    assert [card.id for card in client.models.list()] == [MODEL, "sql"]
    assert [client.models.retrieve(name).parent for name in (MODEL, "sql")] == [None, MODEL]
    assert router.get("/v1/models/org/other").status == 404
    assert client.completions.create(model=MODEL, prompt="hi").choices[0].text == "one two"
    chunks = client.completions.create(model=MODEL, prompt=[1, 2], stream=True)
    assert [chunk.choices[0].text for chunk in chunks if chunk.choices] == ["one", " two"]
    with pytest.raises(openai.NotFoundError, match=f"the models are: {MODEL}"):
        client.completions.create(model="other", prompt="hi")

    total = 0
    for scope in ({}, {"cache_salt": "hush-hush"}, {"lora_name": "sql"}):
        messages, workers, salt = [], set(), scope.get("cache_salt")
        for turn in range(4):
            messages.append({"role": "user", "content": f"{turn}: {TEXT}"})
            body = {"model": scope.get("lora_name", MODEL), "messages": messages, "tools": TOOLS}
            raw = client.chat.completions.with_raw_response.create(
                **body, **(STREAMED if turn % 2 else {}), extra_body={"cache_salt": salt}
            )
            usage = (list(raw.parse())[-1] if turn % 2 else raw.parse()).usage
            cached = usage.prompt_tokens_details.cached_tokens
            assert (int(raw.headers["X-Kvbus-Predicted-Tokens"]), cached > 0) == (cached, turn > 0)
            workers.add(raw.headers["X-Kvbus-Worker"])
            total += cached
            router.wait_until_cached(body, **scope)
        assert len(workers) == 1
    assert router.metric("predicted_tokens_total") == router.metric("reported_tokens_total") == total
    assert router.metric("comparisons_total", verdict="agrees") == 14
    assert "hush-hush" not in router.process.log + router.get("/metrics").raw.decode()


def test_all_but_the_routers_token_passes_through_untouched(processes, server):
    engine = server()
    router = Router(processes, f"vllm={engine.url}", env={"KVBUS_ROUTER_TOKEN": "sesame"})
    router.headers = {"x-kvbus-token": "sesame", "Authorization": "Bearer key", "X-Request-Id": "7"}
    router.wait_for(1)
    engine.fault = 401
    raw = b'{ "prompt":"caf\\u00e9",  "model": "org/model", "novel": 1.50}'
    reply = router.call("POST", "/v1/completions", raw)
    assert (reply.status, reply.raw, reply.headers["Retry-After"]) == (401, b"the engine's own words", "7")
    assert engine.seen[0].raw == raw
    for seen in (engine.seen[0], engine.tokenized[0]):
        assert (seen.headers["Authorization"], seen.headers["X-Request-Id"]) == ("Bearer key", "7")
        assert "sesame" not in str(seen.headers)


def test_a_request_goes_to_the_rank_that_holds_it(front, server):
    engine = server(ranks=2)
    router = front([engine])
    for number in range(2):
        prompt = f"{number}: {TEXT}"
        first = router.complete(prompt)
        router.wait_until_cached({"prompt": prompt})
        router.headers = {"x-data-parallel-rank": "9"}
        again = router.complete(prompt)
        assert again.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        assert first.headers["X-Kvbus-Worker"] == again.headers["X-Kvbus-Worker"]
    assert {seen.headers["X-data-parallel-rank"] for seen in engine.seen} == {"0", "1"}


def test_an_instance_whose_rank_cannot_be_chosen_gets_no_credit_for_its_best(processes, server, tmp_path):
    engine = server()
    with ZmqEngine() as first, ZmqEngine(f"tcp://127.0.0.1:{int(first.events.rpartition(':')[2]) + 1}"):
        (tmp_path / "c.toml").write_text(toml({}, [worker(first, ranks=2, advertise_url=engine.url)]))
        router = Router(processes, "--config", tmp_path / "c.toml").wait_for(2)
        first.wait_for_subscriber()
        first.publish(batch(stored([1], [7] * 16)))
        router.wait_until_cached({"prompt": [7] * 17})
        assert router.complete([7] * 17).headers["X-Kvbus-Predicted-Tokens"] == "0"


def test_what_cannot_be_tokenized_is_routed_by_load_and_counted(front, server):
    engine = server()
    router = front([engine], "--tokenize-timeout", "0.5")
    for engine.tokenize, reason in ((None, "no_route"), ("hold", "timeout"), (lambda _: "junk", "failed")):
        reply = router.complete()
        assert (reply.status, reply.headers["X-Kvbus-Predicted-Tokens"]) == (200, None)
        assert router.metric("untokenized_total", reason=reason) == 1
    engine.fault = 400
    for fields, reason in (({"prompt": ["a", "b"]}, "batch"), ({"prompt_logprobs": 1}, "unpredictable")):
        assert router.complete(**fields).raw == b"the engine's own words"
        assert router.metric("untokenized_total", reason=reason) == 1
    for odd in (
        {"messages": 1},
        {"messages": [1], "chat_template_kwargs": 1},
        {"prompt": None},
        {"prompt": []},
    ):
        assert router.complete(**odd).raw == b"the engine's own words"
    assert router.complete([1, 2, 3]).headers["X-Kvbus-Predicted-Tokens"] == "0"


def test_drift_is_put_down_to_the_template_or_to_the_index(front, server):
    engine = server()
    router = front([engine])
    router.complete(TEXT)
    router.wait_until_cached({"prompt": TEXT})
    engine.tokenize = lambda body: [1, *tokenize(body)]
    router.complete(TEXT)
    router.process.wait_for_log("the engine's prompt has 62 tokens and the router's has 63")
    engine.tokenize = tokenize
    engine.empty_caches_silently()
    router.complete(TEXT)
    router.process.wait_for_log(
        "48 cached tokens were predicted and 0 reported: the prompts are of one length"
    )
    verdicts = ("agrees", "template", "too_high")
    assert [router.metric("comparisons_total", worker=engine.name, verdict=v) for v in verdicts] == [1, 1, 1]


@pytest.fixture
def tokenizer(tmp_path):
    Tokenizer(models.BPE({chr(byte): byte for byte in range(128)}, [])).save(str(tmp_path / "tokenizer.json"))
    turns = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    effort = "{{ reasoning_effort }}"
    template = (
        effort + "{{ tools | tojson }}" + turns + "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_a_preferred_local_tokenizer_leaves_the_engine_only_what_it_cannot_render(front, server, tokenizer):
    engine = server()
    router = front([engine], "--tokenizer", tokenizer, "--prefer-local", "--tokenize-timeout", "20")
    chat = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}]}

    def predicted(**fields):
        return router.post("/v1/chat/completions", **chat, **fields).headers["X-Kvbus-Predicted-Tokens"]

    predicted()
    router.wait_until_cached(chat)
    assert (predicted(), predicted(reasoning_effort="low"), engine.tokenized) == ("80", "0", [])
    assert (predicted(chat_template="{{ 1 }}"), len(engine.tokenized)) == ("80", 1)


def test_a_local_tokenizer_stands_in_where_the_engine_has_no_route(front, server, tokenizer):
    engine = server()
    engine.tokenize = None
    router = front([engine], "--tokenizer", f"{MODEL}={tokenizer}", "--tokenize-timeout", "20")
    chat = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}], "tools": TOOLS}
    for path, body in (("/v1/chat/completions", chat), ("/v1/completions", {"model": MODEL, "prompt": TEXT})):
        router.post(path, **body)
        router.wait_until_cached(body)
        reply = router.post(path, **body)
        cached = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert int(reply.headers["X-Kvbus-Predicted-Tokens"]) == cached > 0
    reply = router.post("/v1/chat/completions", **chat, chat_template="{{ 1 }}")
    assert "X-Kvbus-Predicted-Tokens" not in reply.headers


def test_the_path_and_not_the_fields_says_which_api_a_request_uses(front, server):
    engine = server()
    router = front([engine])
    both = {"model": MODEL, "prompt": TEXT, "messages": [{"role": "user", "content": "hi"}]}
    router.post("/v1/completions", **both)
    router.post("/v1/chat/completions", **both)
    assert [set(seen.body) for seen in engine.tokenized] == [{"model", "prompt"}, {"model", "messages"}]
