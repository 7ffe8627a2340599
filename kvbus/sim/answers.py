"""The answer to a request, in the form of each API, whole or as server-sent events. The model counts to ten."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import msgspec

from kvbus.sim.rank import Generation

_Json: TypeAlias = dict[str, Any]

_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


@dataclass(kw_only=True)
class Answer(ABC):
    """A stream is the `opening`, a `token` for each output token, and the `closing`."""

    api: ClassVar[str]
    id_prefix: ClassVar[str]

    id: str
    model: str
    created: int
    request: Generation
    streams_usage: bool  # in the APIs that let a client choose

    @abstractmethod
    def whole(self) -> _Json: ...

    def opening(self) -> bytes:
        """Return what is sent before the request is scheduled."""
        return b""

    @abstractmethod
    def token(self, index: int) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    def _text(self) -> str:
        return "".join(map(_word, range(self.request.output)))


class Completion(Answer):
    api = "completions"
    id_prefix = "cmpl-"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def whole(self) -> _Json:
        choice = self._choice(self._whole_content(), is_last=True)
        return self._envelope(self.whole_object, [choice]) | {"usage": self._usage()}

    def token(self, index: int) -> bytes:
        choice = self._choice(self._chunk_content(index), is_last=index + 1 == self.request.output)
        return _data(self._envelope(self.chunk_object, [choice]))

    def closing(self) -> bytes:
        usage = self._envelope(self.chunk_object, []) | {"usage": self._usage()}
        return (_data(usage) if self.streams_usage else b"") + b"data: [DONE]\n\n"

    def _whole_content(self) -> _Json:
        return {"text": self._text()}

    def _chunk_content(self, index: int) -> _Json:
        return {"text": _word(index)}

    def _choice(self, content: _Json, *, is_last: bool) -> _Json:
        reason = "length" if self.request.is_cut_short else "stop"
        return {"index": 0, **content, "finish_reason": reason if is_last else None}

    def _envelope(self, kind: str, choices: list[_Json]) -> _Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> _Json:
        return {
            "prompt_tokens": self.request.prompt,
            "completion_tokens": self.request.output,
            "total_tokens": self.request.prompt + self.request.output,
            "prompt_tokens_details": {"cached_tokens": self.request.cached_tokens},
        }


class Chat(Completion):
    api = "chat"
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self) -> _Json:
        return {"message": {"role": "assistant", "content": self._text()}}

    def _chunk_content(self, index: int) -> _Json:
        role = {} if index else {"role": "assistant"}
        return {"delta": role | {"content": _word(index)}}


class Response(Answer):
    api = "responses"
    id_prefix = "resp_"

    def whole(self) -> _Json:
        usage = {
            "input_tokens": self.request.prompt,
            "input_tokens_details": {"cached_tokens": self.request.cached_tokens},
            "output_tokens": self.request.output,
            "total_tokens": self.request.prompt + self.request.output,
        }
        status = "incomplete" if self.request.is_cut_short else "completed"
        return self._response(status, [self._item([self._part(self._text())])]) | {"usage": usage}

    def opening(self) -> bytes:
        begun = self._response("in_progress", [])
        return _event("response.created", response=begun) + _event("response.in_progress", response=begun)

    def token(self, index: int) -> bytes:
        place = {"item_id": self.id, "output_index": 0, "content_index": 0}
        delta = _event("response.output_text.delta", **place, delta=_word(index))
        if index:
            return delta
        item = _event("response.output_item.added", output_index=0, item=self._item([]))
        return item + _event("response.content_part.added", **place, part=self._part("")) + delta

    def closing(self) -> bytes:
        return _event("response.completed", response=self.whole())

    def _response(self, status: str, output: list[_Json]) -> _Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": output,
        }

    def _item(self, content: list[_Json]) -> _Json:
        return {"id": self.id, "type": "message", "role": "assistant", "content": content}

    def _part(self, text: str) -> _Json:
        return {"type": "output_text", "text": text, "annotations": []}


class Message(Answer):
    api = "messages"
    id_prefix = "msg_"

    def whole(self) -> _Json:
        return self._message([{"type": "text", "text": self._text()}], self.request.output) | self._stop()

    def token(self, index: int) -> bytes:
        delta = _event("content_block_delta", index=0, delta={"type": "text_delta", "text": _word(index)})
        if index:
            return delta
        # The first event has the cached tokens, which are not known until the request has been scheduled.
        start = _event("message_start", message=self._message([], output_tokens=0))
        return (
            start + _event("content_block_start", index=0, content_block={"type": "text", "text": ""}) + delta
        )

    def closing(self) -> bytes:
        end = _event("message_delta", delta=self._stop(), usage={"output_tokens": self.request.output})
        return _event("content_block_stop", index=0) + end + _event("message_stop")

    def _message(self, content: list[_Json], output_tokens: int) -> _Json:
        cached = self.request.cached_tokens or 0
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "usage": {
                "input_tokens": self.request.prompt - cached,
                "cache_read_input_tokens": cached,
                "output_tokens": output_tokens,
            },
        }

    def _stop(self) -> _Json:
        return {"stop_reason": "max_tokens" if self.request.is_cut_short else "end_turn"}


ANSWERS: dict[str, type[Answer]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
    "/v1/responses": Response,
    "/v1/messages": Message,
}


def _word(index: int) -> str:
    return f" {_WORDS[index % len(_WORDS)]}" if index else _WORDS[0]


def _data(fields: _Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(fields)


def _event(name: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), _data({"type": name} | fields))
