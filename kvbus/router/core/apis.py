"""The inference APIs that the router routes by cache, with one class for each.

To route another one, add a subclass of `Api` and list it in `APIS`. The proxy serves every path there.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from kvbus.plugin import Body
from kvbus.plugin.dialect import ApiBody
from kvbus.router.core.local_tokenizer import LocalTokenizer
from kvbus.router.core.parsing import as_token_ids

_USAGE = re.compile(rb'"usage"\s*:\s*(?=\{)')


class Api(ABC):
    """Says where one API's requests keep their prompt and media, and where its responses keep usage."""

    name: ClassVar[str]  # what `kvbus.plugin.api_of` gives a dialect
    path: ClassVar[str]

    def for_dialect(self, body: Body) -> Body:
        """The body, marked with this API's name."""
        return ApiBody(self.name, body)

    def token_ids(self, body: Body) -> list[int] | None:
        """The prompt, if the client gave it as token ids."""
        return None

    def single_prompt(self, body: Body) -> Body | None:
        """The body in the form to tokenize, or None if it does not hold exactly one prompt."""
        return body

    def has_media(self, body: Body) -> bool:
        """Whether the prompt has an image or another item that is not text."""
        return False

    @abstractmethod
    def tokenize_locally(self, tokenizer: LocalTokenizer, body: Body) -> list[int] | None:
        """The token ids of a `single_prompt` body, or None if this tokenizer cannot give them."""

    def usage(self, response_end: bytes) -> dict[str, Any] | None:
        """The last `usage` object in the final bytes of a response, whether it was streamed or not."""
        # Inside a JSON string the quotes would be escaped, so generated text cannot be mistaken for it.
        starts = [found.end() for found in _USAGE.finditer(response_end)]
        if not starts:
            return None
        try:
            return dict(json.JSONDecoder().raw_decode(response_end[starts[-1] :].decode())[0])
        except (ValueError, RecursionError):
            return None


class Completions(Api):
    """The prompt is a text, a list of token ids, or a batch of either."""

    name = "completions"
    path = "/v1/completions"

    def token_ids(self, body: Body) -> list[int] | None:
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

    def tokenize_locally(self, tokenizer: LocalTokenizer, body: Body) -> list[int] | None:
        return tokenizer.encode_text(body)


class Chat(Api):
    """The prompt is `messages`, which a chat template turns into text."""

    name = "chat"
    path = "/v1/chat/completions"

    def has_media(self, body: Body) -> bool:
        messages = body.get("messages")
        if not isinstance(messages, list):
            return False
        contents = (message.get("content") for message in messages if isinstance(message, dict))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)

    def tokenize_locally(self, tokenizer: LocalTokenizer, body: Body) -> list[int] | None:
        return tokenizer.encode_chat(body)


APIS: dict[str, Api] = {api.path: api for api in (Completions(), Chat())}
