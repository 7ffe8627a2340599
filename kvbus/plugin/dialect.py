"""How to talk to one kind of engine over HTTP, for the proxy in `kvbus router` and for `kvbus doctor`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from kvbus.base.hashing import Media
from kvbus.plugin.hand_off import HandOff
from kvbus.plugin.priority import PriorityForm

Body: TypeAlias = Mapping[str, Any]
"""A JSON object, usually the body of a client's request. `api_of` says which API that was sent to."""


class ApiBody(dict[str, Any]):
    """A request's body together with the name of its API. The router gives its dialects these."""

    def __init__(self, api: str, body: Body, release: str = "") -> None:
        super().__init__(body)
        self.api = api
        self.release = release


def release_for(body: Body) -> str:
    """Return the version of the engine that the body given to `Dialect.tokenize` is for, or "" if it is not known."""
    return body.release if isinstance(body, ApiBody) else ""


def api_of(body: Body) -> str:
    """Return the API of the request with this body.

    It is "completions", "chat", "responses", "messages" (Anthropic's), or "other" for the routes that go by
    model and load, such as embeddings. Later releases may add more.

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

    Only `tokenize` is sure to get the whole body parsed. For the other methods, a field of over 64 KiB may be
    an opaque object, which they can pass on but not look into.
    """

    apis: ClassVar[tuple[str, ...]] = ("completions", "chat")
    """The APIs that this dialect knows, as `api_of` names them.

    For a request to any other API, the router calls none of its methods and uses the defaults here.
    """

    routes: ClassVar[tuple[str, ...]] = ()
    """The paths, beyond the common ones, at which this engine serves inference to a POST.

    The router passes them on by model and load, to any client. So leave out those that change the engine.
    """

    lists_adapters: ClassVar[bool] = False
    """Whether the cards in /v1/models that have a `parent` are just the adapters that the engine has loaded.

    If so, the router reads them itself when a client names an adapter that it does not know.
    """

    adapter_field: ClassVar[str | None] = None
    """The field besides `model`, if any, in which this engine's clients name an adapter."""

    hand_off: ClassVar[HandOff | None] = None
    """How a request is split between a prefill worker and a decode worker, if the engine can do that."""

    hints: ClassVar[tuple[str, ...]] = ()
    """The fields that are meant for a router to set, such as those that name a host to dial or replace the prompt.

    A client's own are dropped, as are the `fields` of `hand_off`. A dot leads into an object: "extra.peer".
    """

    uncached_routes: ClassVar[tuple[str, ...]] = ()
    """Those of `routes` that do not use the KV cache, and so need no tenant's salt."""

    routes_without_adapters: ClassVar[tuple[str, ...]] = ()
    """The paths at which the engine serves the base model whatever it is asked for. `spell` is not told the path."""

    response_id_field: ClassVar[str | None] = None
    """The field, if any, in which a Responses request chooses its response's id.

    The router sets it for a tenant, so that every router can tell whose a stored response is.
    """

    media_id_fields: ClassVar[tuple[str, ...]] = ()
    """The keys by which a client names an image in a cache that no salt divides. Tenants may not use them."""

    dropped_system_blocks: ClassVar[tuple[str, ...]] = ()
    """The starts of the blocks that the engine leaves out of a Messages request's `system`.

    A conversation is still recognized if such a block changes in each turn.
    """

    priority: ClassVar[PriorityForm] = PriorityForm()
    """How the engine reads a request's `priority`."""

    usage_options: ClassVar[Body] = {"include_usage": True}
    """The `stream_options` that end a stream with one chunk of usage, and add nothing else. Empty if there are none.

    The router sends them if a client has not asked for usage, and keeps that chunk from the client.
    """

    def release(self, options: Any) -> str:
        """Return the version of an engine with these `options`, or "". The bridge publishes it for routers."""
        return ""

    def keeps_salt(self, path: str, body: Body, release: str) -> bool:
        """Return whether this `release` of the engine would keep a `cache_salt` that is added to the request.

        Return False in doubt. A tenant's request is then sent to another worker, or refused.
        """
        return api_of(body) in ("completions", "chat")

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

    def other_rank_headers(self, rank: int) -> Mapping[str, str] | None:
        """Return headers that may select this rank on a server that rejects those of its source, or None.

        The router tries them once on a rejected request, and keeps to whichever the engine accepts.
        """
        return None

    def prompt_ids(self, body: Body) -> Any:
        """Return the token ids that `body` gives in a field of the engine's own, or None if it gives none.

        The router then uses them as the prompt, and tokenizes nothing.
        """
        return None

    def render(self, body: Body) -> str | None:
        """Return the path of a route that takes the request as it is and gives its exact tokens, or None.

        The router prefers it to `tokenize`, and uses that for an engine that has the route turned off.
        """
        return None

    def rendered(self, answer: Any) -> tuple[Any, Sequence[Media]] | None:
        """Return the token ids and the media in the JSON that the render route gave, or None if it has none.

        A list of integers under a top-level `token_ids` comes as an `array.array`.
        """
        return None

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        """Return the path and the JSON to post for the token ids of `body`, or None if there is no route."""
        return None

    def tokens(self, answer: Any) -> Any:
        """Return the list of token ids in `answer`, which is the JSON that the tokenize route returned."""
        return answer["tokens"]

    def rewrites(self, asked: Body) -> Mapping[str, Callable[[Body], Body]]:
        """Return, by name, the changes that only some servers make to a prompt, and not in their tokenize route.

        `asked` is the JSON from `tokenize`, and each function returns a changed copy. Leave out those that would
        change nothing. They are applied in the order given. The router learns from responses' `prompt_tokens`
        which of them a model's servers make.
        """
        return {}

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

        The router has the bridge pass them to `Translator.notice`, for the worker that gets the request. Each
        has at most 64 characters.
        """
        return ()

    def reports_hit(self, body: Body) -> bool:
        """Return whether the `usage` of the response to `body` shows the hit that its prompt had on arrival.

        If not, the router does not compare its prediction with that figure.
        """
        return True

    def cached_tokens(self, usage: Body) -> Any:
        """Return the number of cached prompt tokens in a response's `usage`, or None if it has none.

        The router has already given the usage of a Responses or Messages request the shape of a chat's.
        """
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def hints_of(dialect: Dialect) -> tuple[str, ...]:
    """All the fields that are dropped from a client's request."""
    return (*dialect.hints, *(dialect.hand_off.fields if dialect.hand_off else ()))
