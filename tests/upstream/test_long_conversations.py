"""A long conversation's later turns get the engine's tokens, though only their ends are tokenized."""

import json
import math
import re
import zlib
from contextlib import asynccontextmanager
from functools import partial

import pytest

from harness.waiting import PATIENCE, until_async
from kvbus.http.client.pool import HttpClient
from kvbus.sim.tokenizer import ByteTokenizer, prompt_tokens
from kvbus.upstream.apis import APIS
from kvbus.upstream.client import EngineClient
from kvbus.upstream.offload import Offloader
from kvbus.upstream.request_body import RequestBody
from kvbus.upstream.tokenizer.tokenizer import Tokenizer
from kvbus.upstream.turns import keyed
from kvbus.upstream.worker import EngineWorker
from support.rig import MODEL
from support.serving import Server, tokenize

pytestmark = pytest.mark.anyio

FILE = "".join(f"line {number} of the file\n" for number in range(2500))
CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {}}


class WordTokenizer(ByteTokenizer):
    """Its tokens span several characters, so a text's last token can change when the text goes on."""

    def encode(self, text):
        return [zlib.crc32(word.encode()) for word in re.findall(r" ?\w{1,5}|\W", text)]


class Session:
    """Asks one tokenizer for tokens, and counts the bytes that the engine is sent for them."""

    def __init__(self, engine, tokenizer):
        self.engine = engine
        self.tokenizer = tokenizer
        self.worker = EngineWorker(name="w", url=engine.url, engine="vllm", model=MODEL, release="0.30.0")

    async def body_of(self, path, fields):
        raw = json.dumps({"model": MODEL} | fields).encode()
        body = RequestBody(APIS[path], raw, path)
        await body.read("application/json", Offloader(large=math.inf))
        body.resolve([MODEL], {})
        return body

    async def tokens(self, path, fields, *, whole=False, timeout=PATIENCE):
        body = await self.body_of(path, fields)
        turns = () if whole else keyed(body.turns.digests, b"", body.salt)
        self.engine.tokenized.clear()
        found = await self.tokenizer.tokens_by_engine(body, [self.worker], {}, timeout, turns)
        self.was_whole = sum(len(seen.raw) for seen in self.engine.tokenized) > len(FILE) / 2
        return found["vllm"]

    async def turn(self, fields, path=CHAT):
        """Give a turn's tokens the engine's verdict, and return whether they were right and were joined."""
        tokens = await self.tokens(path, fields)
        is_joined = not self.was_whole
        truth = (await self.tokens(path, fields, whole=True)).ids
        for guess in tokens.guesses:
            guess.learn_from(len(truth), hit_agrees=list(tokens.ids) == list(truth))
        return list(tokens.ids) == list(truth), is_joined


@pytest.fixture(scope="module")
def engine():
    with Server() as started:
        yield started


@asynccontextmanager
async def session_with(engine, template=None, **options):
    engine.tokenize = template or (lambda body: tokenize(body, WordTokenizer()))
    http = HttpClient()
    tokenizer = Tokenizer(EngineClient(http), **options)
    try:
        yield Session(engine, tokenizer)
    finally:
        tokenizer.close()
        http.close()


def chat(turns, first=FILE, **fields):
    messages = [{"role": "system", "content": "Be brief. " * 90}, {"role": "user", "content": first}]
    for turn in range(turns):
        messages.append({"role": "assistant", "content": f"Done with step {turn}."})
        messages.append({"role": "user", "content": f"Now do step {turn + 1}. " * 30})
    return {"messages": messages, "max_tokens": 100 - turns} | fields


def completion(turns):
    return {"prompt": FILE + "and so onwards" + "andonandon " * 31 * turns}


def responses(turns):
    items = [{"role": "developer", "content": "Use tools."}, {"role": "user", "content": FILE}]
    for turn in range(turns):
        items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": f"Try {turn}."}]})
        items.append({"type": "function_call", "call_id": f"c{turn}", "name": "read", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"c{turn}", "output": f"Page {turn}. " * 99})
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("write", "read")]
    return {
        "instructions": "Be brief. " * 90,
        "input": items,
        "tools": tools,
        "client_metadata": {"turn": turns},
    }


def messages(turns):
    """As Claude Code sends them: with a line that changes in each turn, and a mark on the last block."""
    given = [{"role": "user", "content": [{"type": "text", "text": FILE}]}]
    for turn in range(turns):
        call = {"type": "tool_use", "id": f"c{turn}", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": f"c{turn}", "content": f"Page {turn}. " * 99}
        given += {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
    given[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    system = [
        {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {turns}", "Be brief.")
    ]
    return {"system": system, "messages": given, "tools": [{"name": "read", "input_schema": SCHEMA}]}


@pytest.mark.parametrize(
    ("path", "request_with"),
    [(CHAT, chat), ("/v1/completions", completion), ("/v1/responses", responses), ("/v1/messages", messages)],
)
async def test_later_turns_are_joined_and_right(engine, path, request_with):
    async with session_with(engine) as session:
        results = [await session.turn(request_with(turns), path) for turns in (0, 1, 2, 2, 5)]
    assert results == [(True, False), *[(True, True)] * 4]


async def test_a_body_too_large_to_keep_parsed_is_joined_too(engine):
    async with session_with(engine) as session:
        results = [await session.turn(chat(turns, first=FILE * 20)) for turns in range(3)]
    assert results == [(True, False), (True, True), (True, True)]


async def test_another_question_about_one_text_is_joined(engine):
    async with session_with(engine) as session:
        questions = ("Who wrote it, and when?", "How long is it?")
        results = [await session.turn({"prompt": FILE + each}, "/v1/completions") for each in questions]
    assert results == [(True, False), (True, True)]


@pytest.mark.parametrize(
    "changed",
    [
        chat(2, first=FILE.replace("line 7 ", "row 7 ")),
        chat(2, tools=[{"type": "function", "function": {"name": "read"}}]),
        chat(2, chat_template_kwargs={"enable_thinking": False}),
        chat(2, cache_salt="another"),
    ],
    ids=["an old turn", "the tools", "an option", "the salt"],
)
async def test_what_a_client_changes_is_tokenized_whole(engine, changed):
    async with session_with(engine) as session:
        await session.turn(chat(1))
        assert await session.turn(changed) == (True, False)


async def test_a_short_prompt_is_always_tokenized_whole(engine):
    async with session_with(engine) as session:
        for turns in range(3):
            tokens = await session.tokens(CHAT, chat(turns, first=FILE[:9000]))
    assert (tokens.origin, len(engine.tokenized)) == ("tokenized_chat", 1)


def template_of(change):
    return lambda body: prompt_tokens(WordTokenizer(), "chat", body | {"messages": change(body["messages"])})


async def test_a_template_that_moves_the_system_prompt_to_the_last_turn_is_never_joined(engine):
    async with session_with(
        engine, template_of(lambda turns: [*turns[1:-1], turns[0], turns[-1]])
    ) as session:
        assert [await session.turn(chat(turns)) for turns in range(3)] == [(True, False)] * 3


async def test_a_template_that_drops_turns_outside_the_excerpt_is_noticed_from_responses(engine):
    def without_old_answers(turns):
        return [turn for at, turn in enumerate(turns) if turn["role"] != "assistant" or at > len(turns) - 7]

    async with session_with(engine, template_of(without_old_answers)) as session:
        results = [await session.turn(chat(turns)) for turns in range(3, 20)]
    assert [at for at, (is_right, _) in enumerate(results) if not is_right] == [1, 3, 6, 11]


async def test_a_new_date_of_the_same_length_costs_one_turn(engine):
    date = {"role": "system", "content": "Monday"}
    async with session_with(engine, template_of(lambda turns: [date, *turns])) as session:
        await session.turn(chat(0))
        date["content"] = "Friday"
        results = [await session.turn(chat(turns)) for turns in (1, 2, 3)]
    assert results == [(False, True), (True, False), (True, True)]


async def test_joins_that_no_response_confirms_are_checked_now_and_then(engine):
    async with session_with(engine) as session:
        whole = [
            turns for turns in range(20) if await session.tokens(CHAT, chat(turns)) and session.was_whole
        ]
    assert whole == [0, 17]


async def test_what_is_kept_is_bounded_in_bytes_and_old_turns_go_first(engine):
    room = len(tokenize(chat(0), WordTokenizer())) * 4 * 2.5
    async with session_with(engine, kept_bytes=int(room)) as session:

        async def is_joined(name, turns):
            await session.tokens(CHAT, chat(turns, first=f"{name} {FILE}"))
            return not session.was_whole

        steps = [("a", 0), ("b", 0), ("b", 1), ("b", 2), ("a", 1), ("c", 0), ("b", 3)]
        assert [await is_joined(*step) for step in steps] == [False, False, True, True, True, False, False]


async def test_a_prompt_whose_tokens_come_too_late_is_kept_for_the_next_turn(engine):
    async with session_with(engine) as session:
        template, engine.tokenize = engine.tokenize, "hold"
        assert await session.tokens(CHAT, chat(0), timeout=0.05) == "timeout"
        engine.tokenize = template
        later = await session.body_of(CHAT, chat(1))
        turns = keyed(later.turns.digests, b"", None)
        most_tokens = partial(session.tokenizer.conversations.most_tokens, later, session.worker, turns)
        await until_async(lambda: most_tokens() < len(later.raw))
        assert most_tokens() >= len(template(chat(1)))
        assert await session.turn(chat(1)) == (True, True)


async def test_an_image_in_the_first_turn_is_not_sent_with_each_later_one(engine):
    image = {"type": "image_url", "image_url": {"url": "_" * 100_000}}
    first = [image, {"type": "text", "text": FILE}]
    async with session_with(engine) as session:
        await session.turn(chat(1, first=first))
        assert await session.turn(chat(2, first=first)) == (True, True)
