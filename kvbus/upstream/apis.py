"""The inference APIs, with one class for each that is routed by cache. No I/O.

To route another one by cache, add a subclass of `Api` and list it in `APIS`. The proxy serves every path there.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from kvbus.plugin import Body
from kvbus.plugin.dialect import ApiBody
from kvbus.upstream.parsing import Bytes, as_token_ids
from kvbus.upstream.usage import usages

_MEDIA_WORDS = re.compile("image|audio|video|file|document|embeds")


class Api:
    """Says where one API's requests keep their prompt and media, and where its responses keep usage.

    This base class stands for the routes that go by model and load, such as embeddings.
    """

    name: ClassVar[str] = "other"  # what `kvbus.plugin.api_of` gives a dialect
    by_cache: ClassVar[bool] = False
    reads_start: ClassVar[bool] = False  # whether a response's first bytes tell the router anything
    streams_usage_if_asked: ClassVar[bool] = False  # whether a stream has none without `stream_options`
    follows_field: ClassVar[str | None] = None  # in which a request names a stored response to continue
    opening_events: ClassVar[tuple[str, ...]] = ()  # those that a stream may send before it has a token

    def for_dialect(self, body: Body) -> ApiBody:
        """The body, marked with this API's name."""
        return ApiBody(self.name, body)

    def token_ids(self, body: Body) -> Sequence[int] | None:
        """The prompt, if the client gave it as token ids."""
        return None

    def single_prompt(self, body: Body) -> Body | None:
        """The body in the form to tokenize, or None if it does not hold exactly one prompt."""
        return body

    def parts(self, body: Body) -> Iterable[Any]:
        """The parts of the prompt's turns, where any media are. The routes that go by load nest turns in many ways."""
        return _nested_objects(body)

    def has_media(self, body: Body) -> bool:
        """Whether the prompt has an image or another item that is not text."""
        return self.by_cache and _any_media(self.parts(body))

    def stores(self, body: Body) -> bool:
        """Whether the engine may keep its response to this request, for later ones to refer to."""
        return False

    def has_last_event(self, end: Bytes) -> bool:
        """Whether these latest bytes of a stream are the last that a client needs."""
        return end.endswith(b"data: [DONE]\n\n")

    def usage(self, start: Bytes, end: Bytes) -> dict[str, Any] | None:
        """A response's `usage` in the shape that chat gives it, from the response's first and last bytes."""
        return next(usages(end), None)


class Listed(Api):
    """A route that the operator has listed. The router changes only the hints and the salt in its body."""

    name = "listed"


class Completions(Api):
    """The prompt is a text, a list of token ids, or a list of either."""

    name, by_cache = "completions", True
    streams_usage_if_asked = True

    def parts(self, body: Body) -> Iterable[Any]:
        return ()

    def token_ids(self, body: Body) -> Sequence[int] | None:
        prompt = body.get("prompt")
        if not isinstance(prompt, list):
            return None
        return as_token_ids(prompt[0] if len(prompt) == 1 and isinstance(prompt[0], list) else prompt)

    def single_prompt(self, body: Body) -> Body | None:
        match body.get("prompt"):
            case str():
                return body
            case [str(text)]:
                return {**body, "prompt": text}
        return None


class Chat(Api):
    """The prompt is `messages`, which a chat template turns into text."""

    name, by_cache = "chat", True
    streams_usage_if_asked = True

    def parts(self, body: Body) -> Iterable[Any]:
        return _parts(body.get("messages"), "content")


class AboutResponses(Api):
    """The routes that take a Responses request, and compact it or count its tokens. They go by model and load."""

    follows_field = "previous_response_id"


class Responses(Api):
    """OpenAI's Responses API. The prompt is `instructions` and `input`, after any stored response."""

    name, by_cache, reads_start = "responses", True, True
    follows_field = "previous_response_id"
    opening_events = ("response.created", "response.queued", "response.in_progress")

    def parts(self, body: Body) -> Iterable[Any]:
        return chain(_parts(body.get("input"), "content"), _parts(body.get("input"), "output"))

    def stores(self, body: Body) -> bool:
        return body.get("store") is not False

    def has_last_event(self, end: Bytes) -> bool:
        return end.endswith(b"\n\n") and next(usages(end), None) is not None  # until then, `usage` is null

    def usage(self, start: Bytes, end: Bytes) -> dict[str, Any] | None:
        usage = super().usage(start, end)
        if not usage or "input_tokens" not in usage:
            return usage
        return {
            "prompt_tokens": usage["input_tokens"],
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens": usage.get("output_tokens"),
        }


class Messages(Api):
    """Anthropic's Messages API. The prompt is `system` and `messages`."""

    name, by_cache, reads_start = "messages", True, True
    opening_events = ("message_start", "ping")

    def parts(self, body: Body) -> Iterable[Any]:
        blocks = list(_parts(body.get("messages"), "content"))
        return chain(blocks, _parts(blocks, "content"))  # a tool's result has blocks too

    def has_last_event(self, end: Bytes) -> bool:
        return b"\nevent: message_stop\n" in end

    def usage(self, start: Bytes, end: Bytes) -> dict[str, Any] | None:
        # A stream counts its input in its first event, and some engines do so again, better, in the last.
        for usage in (*usages(end), *usages(start)):
            if "prompt_tokens" in usage:
                return usage
            # `input_tokens` leaves out what was read from the cache or written to it.
            keys = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
            if total := sum(usage[key] for key in keys if type(usage.get(key)) is int):
                return {
                    "prompt_tokens": total,
                    "prompt_tokens_details": {"cached_tokens": usage.get(keys[1])},
                    "completion_tokens": next(usages(end), usage).get("output_tokens"),
                }
        return None


def _parts(items: Any, key: str) -> Iterator[Any]:
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict) and isinstance(parts := item.get(key), list):
            yield from parts


def _nested_objects(body: Body) -> Iterator[Any]:
    waiting = list(body.values())
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _any_media(parts: Iterable[Any]) -> bool:
    # Some engines take a part with no `type`, and know it by its keys.
    return any(
        isinstance(part, dict) and _MEDIA_WORDS.search(str(part.get("type") or list(part))) for part in parts
    )


BY_LOAD = Api()
LISTED = Listed()

# These use no KV cache.
UNCACHED_PATHS = ("/tokenize", "/detokenize", "/v1/messages/count_tokens", "/v1/responses/input_tokens")
_PATHS_BY_LOAD = (
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
    *UNCACHED_PATHS,
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/audio/speech",
)
APIS: dict[str, Api] = {
    "/v1/completions": Completions(),
    "/v1/chat/completions": Chat(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
    **dict.fromkeys(_PATHS_BY_LOAD, BY_LOAD),
    **dict.fromkeys(("/v1/responses/compact", "/v1/responses/input_tokens"), AboutResponses()),
}


def likely_path(body: Body) -> str:
    """The path of a request that was read from a file, where only its fields can tell the API."""
    if "messages" in body:
        return "/v1/messages" if "system" in body else "/v1/chat/completions"
    return "/v1/responses" if "input" in body and "prompt" not in body else "/v1/completions"
