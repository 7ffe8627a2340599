"""A plain HTTP client for the engines, and for whatever stands before them."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from prometheus_client.parser import text_string_to_metric_families

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

Body = Mapping[str, Any]


@dataclass(frozen=True)
class Reply:
    headers: Message
    raw: str

    @property
    def json(self) -> Any:
        return json.loads(self.raw)

    @property
    def events(self) -> list[Any]:
        """The JSON of each event of a stream, or that of the whole reply."""
        return [json.loads(each) for each in re.findall(r"^data: (\{.*)$", self.raw, re.M) or [self.raw]]

    @property
    def text(self) -> str:
        """What the model said, on any of the APIs."""
        return "".join(piece or "" for event in self.events for piece in _pieces_of_text(event))

    @property
    def prompt_tokens(self) -> int:
        return self.events[-1]["usage"]["prompt_tokens"]

    @property
    def cached_tokens(self) -> int:
        """The hit that the engine reports. After a hand-off, that of the prefill worker."""
        own = (self.events[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return int(self.headers.get("X-Kvbus-Prefill-Cached-Tokens", own))

    @property
    def predicted_tokens(self) -> int | None:
        predicted = self.headers["X-Kvbus-Predicted-Tokens"]
        return None if predicted is None else int(predicted)

    @property
    def worker(self) -> str | None:
        return self.headers["X-Kvbus-Worker"]


def fetch(url: str, body: Body | None = None, headers: Mapping[str, str] | None = None) -> Reply:
    """GET, or POST if there is a `body`. An `HTTPError` has the server's words as its note."""
    data = None if body is None else json.dumps(body).encode()
    request = Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        with urlopen(request, timeout=300) as response:
            return Reply(response.headers, response.read().decode())
    except HTTPError as error:
        error.add_note(error.read().decode())
        raise


def complete(url: str, body: Body, headers: Mapping[str, str] | None = None) -> Reply:
    """Send a chat or a completion."""
    return fetch(f"{url}/v1/{'chat/completions' if 'messages' in body else 'completions'}", body, headers)


def metric(url: str, name: str, **labels: str) -> float:
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(fetch(f"{url}/metrics").raw)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def _pieces_of_text(event: Body) -> Iterator[str | None]:
    for choice in event.get("choices") or ():
        yield choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content")
    delta = event.get("delta")
    yield delta.get("text") if isinstance(delta, dict) else delta
    for item in (event, *event.get("output", ())):
        yield from (part.get("text") for part in item.get("content") or ())
