"""A conversation with tools on each of the three chat APIs, through the makers' own clients."""

from itertools import count, groupby

from anthropic import Anthropic
from anthropic import DefaultHttpxClient as AnthropicHttp
from openai import DefaultHttpxClient as OpenAIHttp
from openai import OpenAI

from harness.router import ROUTER
from harness.traffic import MODEL

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOL = {"name": "look_up", "description": "Looks a word up."}
RESULT = "A river is a stream of water that flows to a lake or to the sea. " * 4
_conversations = count()


class Api:
    """One conversation. `ask` sends it as it stands, and `go_on` adds the answer and the tool's result.

    Attributes:
        headers: Those of the latest response.
    """

    def __init__(self, system):
        self.system, self.turns = system, [{"role": "user", "content": "What is a river?"}]

    def _note_headers(self, response):
        self.headers = response.headers

    def openai(self, url):
        http = OpenAIHttp(event_hooks={"response": [self._note_headers]})
        return OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)


def _gathered(streaming, final):
    """The stream's kinds of event, and what the client makes of them. Engines join deltas when they are busy."""
    with streaming as stream:
        kinds = [kind for kind, _ in groupby(event.type for event in stream)]
        return getattr(stream, final)().to_dict(warnings=False) | {"events": list(dict.fromkeys(kinds))}


class Chat(Api):
    def ask(self, url, stream):
        chat = self.openai(url).chat.completions
        request = {"model": MODEL, "messages": [{"role": "system", "content": self.system}, *self.turns]}
        request["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        if stream:
            return _gathered(
                chat.stream(**request, stream_options={"include_usage": True}), "get_final_completion"
            )
        return chat.create(**request).to_dict(warnings=False)

    def cached(self, answer):
        return (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def go_on(self, answer):
        said = answer["choices"][0]["message"]
        (call,) = said["tool_calls"]
        function = {key: call["function"][key] for key in ("name", "arguments")}
        turn = {"role": "assistant", "content": said["content"]}
        turn["reasoning_content"] = said.get("reasoning") or said["reasoning_content"]
        turn["tool_calls"] = [{"id": call["id"], "type": "function", "function": function}]
        self.turns += turn, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}


class Responses(Api):
    def ask(self, url, stream):
        responses = self.openai(url).responses
        request = {"model": MODEL, "instructions": self.system}
        request["input"] = [{"role": "developer", "content": "Answer in English."}, *self.turns]
        request["tools"] = [TOOL | {"type": "function", "parameters": SCHEMA}]
        if stream:
            return _gathered(responses.stream(**request), "get_final_response")
        return responses.create(**request).to_dict(warnings=False)

    def cached(self, answer):
        return answer["usage"]["input_tokens_details"]["cached_tokens"]

    def go_on(self, answer):
        (call,) = (item for item in answer["output"] if item["type"] == "function_call")
        self.turns += _without(answer["output"], {"parsed", "parsed_arguments"})
        self.turns.append({"type": "function_call_output", "call_id": call["call_id"], "output": RESULT})


class Messages(Api):
    def ask(self, url, stream):
        http = AnthropicHttp(event_hooks={"response": [self._note_headers]})
        messages = Anthropic(base_url=url, api_key="none", max_retries=0, http_client=http).messages
        request = {"model": MODEL, "max_tokens": 50, "system": self.system, "messages": self.turns}
        request["tools"] = [TOOL | {"input_schema": SCHEMA}]
        if stream:
            return _gathered(messages.stream(**request), "get_final_message")
        return messages.create(**request).to_dict()

    def cached(self, answer):
        return answer["usage"].get("cache_read_input_tokens") or 0

    def go_on(self, answer):
        (call,) = (block for block in answer["content"] if block["type"] == "tool_use")
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": RESULT}
        self.turns.append({"role": "assistant", "content": _without(answer["content"], {"parsed_output"})})
        self.turns.append({"role": "user", "content": [result]})


APIS = (Chat, Responses, Messages)


def check_conversation(api, stream):
    """Each answer must be what the engine gives directly, and each turn hit more of the cache, as predicted."""
    talk = api(f"This is conversation {next(_conversations)}. " + "Use the tool for every word. " * 8)
    hits = []
    for _ in range(4):
        answer = talk.ask(ROUTER, stream)
        hits.append(talk.cached(answer))
        assert int(talk.headers["X-Kvbus-Predicted-Tokens"]) == hits[-1]
        direct = talk.ask(f"http://{talk.headers['X-Kvbus-Worker']}", stream)
        assert _comparable(answer) == _comparable(direct)
        talk.go_on(answer)
    assert hits == sorted(set(hits))


def check_stored_responses():
    responses = Responses("").openai(ROUTER).responses.with_raw_response
    for number in range(6):
        first = responses.create(model=MODEL, input=f"{number} rivers", store=True)
        later = responses.create(model=MODEL, input="More?", previous_response_id=first.parse().id)
        again = responses.retrieve(first.parse().id)
        assert again.parse().output == first.parse().output
        assert len({each.headers["X-Kvbus-Worker"] for each in (first, later, again)}) == 1


def _comparable(answer):
    """An answer without what differs each time that an engine is asked: ids, times and the cache's share."""
    usage = answer["usage"]
    prompt_keys = "prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
    lengths = (
        sum(usage.get(key) or 0 for key in prompt_keys),
        usage.get("completion_tokens", usage.get("output_tokens")),
    )
    return _without(answer, {"id", "call_id", "created", "created_at", "completed_at", "signature"}) | {
        "usage": lengths
    }


def _without(value, keys):
    if isinstance(value, dict):
        return {key: _without(each, keys) for key, each in value.items() if key not in keys}
    if isinstance(value, list):
        return [_without(each, keys) for each in value]
    # Whether SGLang's tool parser leaves a line break in the text depends on how its deltas were joined.
    return value.strip() if isinstance(value, str) else value
