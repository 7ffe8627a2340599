"""Sends traffic through the router, and compares each prediction with the engine's `cached_tokens`."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from .processes import MODEL, MODELS, ROUTER, SERVER, administer, call, call_json, wait_for, workers
from .traffic import PROMPT_FIELDS, Traffic, path_of

BURST, BURST_EVERY = 5, 20  # requests sent at once, which are not compared; and how often


def send(body):
    """Return the router's prediction, the reply's text and the response's `usage`."""
    headers, text = call(ROUTER + path_of(body), body)
    parts = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    parts = parts or [json.loads(text)]
    reply = "".join(
        choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
        for part in parts
        for choice in part.get("choices") or ()
    )
    return int(headers["X-Kvbus-Predicted-Tokens"]), reply, parts[-1]["usage"]


class Comparison:
    """One configuration's traffic, with a flush two thirds of the way through.

    Attributes:
        score: How many predictions were "exact", "over" and "under", how many requests had a "hit", and how
            many prompts were "longer" in the engine than /tokenize says.
        accuracies: Every accuracy that the workers had just before a request.
        lines: The events and the engine's answers in order, as the lines of a recording.
    """

    def __init__(self, configuration, events, seed):
        self.score, self.accuracies, self.lines = Counter(), set(), []
        self._configuration, self._events, self._traffic = configuration, events, Traffic(seed)

    def run(self):
        count = self._configuration.requests
        if self._configuration.adapters:
            self._traffic.adapters.append("first")
        # SGLang cannot load an adapter at run time if it has several replicas.
        reloads = self._configuration.adapters and self._configuration.ranks == 1
        if reloads:
            self._load_adapter("second")
            self._traffic.adapters.append("second")
        for number in range(count):
            if number == 2 * count // 3:
                self.lines += self._events.settle()  # SGLang refuses a flush unless it is idle
                administer("/flush_cache", {})
            if number == count // 3 and reloads:
                self._reload_adapter("second")
            if number % BURST_EVERY == BURST_EVERY // 2:
                self._burst()
            self._compare(number, self._traffic.next_body())

    def _compare(self, number, body):
        self.lines += self._events.settle()
        self.accuracies |= {each["accuracy"] for each in workers().values()}
        predicted, reply, usage = send(body)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        verdict = "exact" if predicted == cached else "over" if predicted > cached else "under"
        self.score.update([verdict, "hit"] if cached else [verdict])
        if verdict != "exact" and self._configuration.accuracy == "exact":
            print(f"  request {number}: predicted {predicted}, cached {cached} of {usage['prompt_tokens']}")
        self._traffic.remember(body, reply)
        tokens = self._tokens(body)
        self.score["longer"] += usage["prompt_tokens"] != len(tokens)
        scope = {"adapter": body["model"].partition(":")[2] or None, "salt": body.get("cache_salt")}
        self.lines.append({"type": "probe", "tokens": tokens, **scope, "cached_tokens": cached})

    def _tokens(self, body):
        if isinstance(body.get("prompt"), list):
            return body["prompt"]
        return call_json(f"{SERVER}/tokenize", {key: body[key] for key in PROMPT_FIELDS if key in body})[
            "tokens"
        ]

    def _burst(self):
        bodies = [self._traffic.next_body() for _ in range(BURST)]
        with ThreadPoolExecutor(BURST) as pool:
            for body, (_, reply, _) in zip(bodies, pool.map(send, bodies), strict=True):
                self._traffic.remember(body, reply)

    def _load_adapter(self, name):
        administer("/load_lora_adapter", {"lora_name": name, "lora_path": str(MODELS / "adapter")})
        wait_for(lambda: all(name in each["adapters"] for each in workers().values()), "the new adapter")

    def _reload_adapter(self, name):
        """Load an adapter again between two rounds of discovery, so that it never leaves the list of models."""
        prompt = list(range(2000, 2097))
        send({"model": f"{MODEL}:{name}", "prompt": prompt, "max_tokens": 1})
        self.lines += self._events.settle()
        query = {"model": MODEL, "lora_name": name, "token_ids": prompt}

        def matches():
            return any(each["tokens"] for each in call_json(f"{ROUTER}/match", query).values())

        if not matches():
            raise RuntimeError("an adapter's prompt does not match after it was served")
        administer("/unload_lora_adapter", {"lora_name": name})
        self._load_adapter(name)
        wait_for(lambda: not matches(), "discovery to drop the blocks of the adapter's earlier load")
        self._compare(-1, {"model": f"{MODEL}:{name}", "prompt": prompt, "max_tokens": 1})
