"""Seeded requests that share system prompts, continue, stop short, repeat and move between scopes."""

import json
import random

from .processes import MODEL

WORDS = ["the", "cache", "of", "a", "worker", "holds", "blocks", "and", "each", "router", "asks", "where"]
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
TOKEN_IDS = range(1000, 1016)
PROMPT_FIELDS = ("prompt", "messages", "tools", "input_ids")
LONGEST_TO_CONTINUE = 1400  # characters of JSON, so that every prompt fits the smallest pool


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


class Traffic:
    """Makes request bodies: chats, chats with tools or `input_ids`, texts and token ids.

    Attributes:
        adapters: The adapters that requests may ask for now.
    """

    def __init__(self, seed):
        self.adapters = []
        self._random = random.Random(seed)
        self._systems = [self._text(20, 110) for _ in range(3)]
        self._history = []  # each request so far, with its reply

    def next_body(self):
        choose = self._random
        body = (
            self._follow_up() if self._history and choose.random() < 0.75 else self._opening() | self._scope()
        )
        body |= {"max_tokens": choose.choice([1, 4, 12, 20]), "temperature": 0}
        if choose.random() < 0.3:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def remember(self, body, reply):
        self._history.append((body, reply))

    def _opening(self):
        system, kind = self._random.choice(self._systems), self._random.random()
        messages = [{"role": "system", "content": system}, {"role": "user", "content": self._text(5, 60)}]
        ids = [TOKEN_IDS[ord(letter) % len(TOKEN_IDS)] for letter in system[:100]] + self._ids(5, 60)
        if kind < 0.45:
            return {"messages": messages} | ({"tools": [TOOL]} if kind < 0.1 else {})
        if kind < 0.5:
            return {"messages": messages, "input_ids": ids}
        return {"prompt": f"{system} {self._text(5, 60)}" if kind < 0.8 else ids}

    def _follow_up(self):
        # Older requests have usually left the device, and may be on the host.
        earlier, reply = self._random.choice(self._history[-self._random.choice([4, 12, 40]) :])
        body = {key: earlier[key] for key in (*PROMPT_FIELDS, "model", "cache_salt") if key in earlier}
        kind = self._random.random()
        if kind < 0.5 and len(json.dumps(body)) < LONGEST_TO_CONTINUE:
            return body | self._next_turn(body, reply)
        if kind < 0.65 and "prompt" in body:
            return body | {"prompt": body["prompt"][: self._random.randint(2, len(body["prompt"]))]}
        if kind < 0.8:
            body.pop("cache_salt", None)
            return body | self._scope()
        return body

    def _next_turn(self, body, reply):
        if "input_ids" in body:
            return {"input_ids": body["input_ids"] + self._ids(5, 40)}
        if "messages" in body:
            turn = [
                {"role": "assistant", "content": reply or "ok"},
                {"role": "user", "content": self._text(5, 30)},
            ]
            return {"messages": body["messages"] + turn}
        if isinstance(body["prompt"], str):
            return {"prompt": f"{body['prompt']}{reply} {self._text(5, 30)}"}
        return {"prompt": body["prompt"] + self._ids(5, 40)}

    def _scope(self):
        salt = self._random.choice([None, None, None, "tenant-a", "tenant-b"])
        model = self._random.choice([MODEL, *(f"{MODEL}:{adapter}" for adapter in self.adapters)])
        return {"model": model} | ({"cache_salt": salt} if salt else {})

    def _text(self, fewest, most):
        return " ".join(self._random.choices(WORDS, k=self._random.randint(fewest, most)))

    def _ids(self, fewest, most):
        return self._random.choices(TOKEN_IDS, k=self._random.randint(fewest, most))
