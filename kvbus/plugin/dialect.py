"""An engine's HTTP habits, for the proxy in `kvbus router`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

# The JSON of a request to /v1/completions or, if it has `messages`, to /v1/chat/completions.
Body: TypeAlias = Mapping[str, Any]


class Dialect:
    """It does no I/O. As it stands, it suits a plain OpenAI server: no tokenize route, and no adapters.

    A request is sent to a rank with the `headers` of that rank's source.
    """

    adapter_field: ClassVar[str | None] = None  # where the engine's clients name an adapter, besides `model`

    def adapter(self, value: Any) -> tuple[str, int | None]:
        """The name and any id in a value of `adapter_field`. A bad value is a KvbusError."""
        raise NotImplementedError

    def spell(self, body: Body, model: str, adapter: str | None, adapters: Sequence[str]) -> Body | None:
        """The fields to set for a worker that serves `model` and lists `adapters`. None if it cannot serve.

        A wrong spelling can silently serve the base model, so in doubt give None.
        """
        return None if adapter else {"model": model}

    def tokenize(self, body: Body) -> tuple[str, Body] | None:
        """The path and JSON to post for this request's token ids, if the engine can give them."""
        return None

    def tokens(self, answer: Any) -> Any:
        """The list of token ids in that route's answer."""
        return answer["tokens"]

    def reads_cache(self, body: Body) -> bool:
        """Whether the hit follows from the tokens, adapter and `cache_salt`. If not, it is routed by load."""
        return True

    def cached_tokens(self, usage: Body) -> Any:
        """The figure in a response's `usage`, or None."""
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
