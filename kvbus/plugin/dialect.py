"""How to talk to one kind of engine over HTTP, for the proxy in `kvbus router` and for `kvbus doctor`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

Body: TypeAlias = Mapping[str, Any]
"""A JSON object, usually the body of a client's request. `api_of` says which API that was sent to."""


class ApiBody(dict[str, Any]):
    """A request's body together with the name of its API. The router gives its dialects these."""

    def __init__(self, api: str, body: Body) -> None:
        super().__init__(body)
        self.api = api


def api_of(body: Body) -> str:
    """Return the API of the request with this body: "completions" or "chat". Later releases may add others.

    For a body from the router, the API follows from the request's path. Any other body, such as one that
    was read from a file, had no path, and counts as chat if it has `messages`. So does a copy such as
    `{**body}` or `body | more`, which loses the mark: call this on the body that the dialect was given.
    """
    if isinstance(body, ApiBody):
        return body.api
    return "chat" if "messages" in body else "completions"


class Dialect:
    """What is particular about one engine's OpenAI server. Its methods do no I/O.

    Override whichever members differ. The defaults suit a server with no tokenize route and no adapters.
    A dialect does not choose the rank: a request is sent with the `headers` of its rank's source.
    """

    apis: ClassVar[tuple[str, ...]] = ("completions", "chat")
    """The APIs that this dialect knows, as `api_of` names them.

    For a request to any other API, the router calls none of its methods and uses the defaults here.
    """

    adapter_field: ClassVar[str | None] = None
    """The field besides `model`, if any, in which this engine's clients name an adapter."""

    def adapter(self, value: Any) -> tuple[str, int | None]:
        """Return the adapter's name, and its id if it has one, from a request's `value` of `adapter_field`.

        Raise KvbusError for a bad value. The client sees its message after the name of the field.
        """
        raise NotImplementedError

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        """Return the fields to set in `body` so that a worker serves it with this `model` and `adapter`.

        `model` is the engine's own name for it, and `adapters` are those that the worker lists. Return None
        if the worker cannot serve the adapter. Do so in doubt too, because some engines silently serve the
        base model when an adapter is named wrongly.
        """
        return None if adapter else {"model": model}

    def prompt_ids(self, body: Body) -> Any:
        """Return the token ids that `body` gives in a field of the engine's own, or None if it gives none.

        The router then uses them as the prompt, and tokenizes nothing.
        """
        return None

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        """Return the path and the JSON to post for the token ids of `body`, or None if there is no route."""
        return None

    def tokens(self, answer: Any) -> Any:
        """Return the list of token ids in `answer`, which is the JSON that the tokenize route returned."""
        return answer["tokens"]

    def start_tokens(self, body: Body) -> tuple[str, Body] | None:
        """Return the path and the JSON to post for tokens that the engine may put before those of `tokenize`.

        The router puts them there too once a response's `prompt_tokens` is higher by just that many. It keeps
        the answer for all requests to this model and API. Return None if the engine adds nothing.
        """
        return None

    def reads_cache(self, body: Body) -> bool:
        """Return whether the cache hit of `body` follows from its tokens, adapter and `cache_salt`.

        If not, the request is routed by load only.
        """
        return True

    def notices(self, body: Body) -> Sequence[str]:
        """Return a name for each way in which `body` changes what the engine's events mean.

        A router with its own bridge passes them to `Translator.notice`, for the worker that gets the request.
        """
        return ()

    def reports_hit(self, body: Body) -> bool:
        """Return whether the `usage` of the response to `body` shows the hit that its prompt had on arrival.

        If not, the router does not compare its prediction with that figure.
        """
        return True

    def cached_tokens(self, usage: Body) -> Any:
        """Return the number of cached prompt tokens in a response's `usage`, or None if it has none."""
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
