"""Sends requests through the router, and compares each prediction with the engine's `cached_tokens`."""

import gzip
import json
from collections import Counter
from dataclasses import asdict

from recorder.layouts import PLAIN, Layout
from recorder.workload import Workload

from live.servers import BUILD, MODEL, ROUTER, call, workers

SALTED = (PLAIN, PLAIN, (None, "tenant-a"), (None, "tenant-b"))
_ALLOWS = {"over": ("at_most", "estimate"), "under": ("at_least", "estimate")}


class Comparison:
    """`score` counts the predictions by how they came out, and `labels` by the accuracy that they had."""

    def __init__(self, servers, scopes=SALTED, seed=1):
        self.score, self.labels, self._lines = Counter(), Counter(), []
        self._scopes = scopes
        self._servers, self._workload = servers, Workload(Layout("", (), 0, 32, scopes=scopes), seed)

    def run(self, requests):
        workload = self._workload
        while self.labels.total() < requests:
            prompt = (
                workload.probe() if workload.finished and workload.rng.random() < 0.4 else workload.request()
            )
            if (prompt.adapter, prompt.salt) in self._scopes:
                self.send(prompt)
                workload.finished.append(prompt)
        return self

    def send(self, prompt):
        self._lines += [line for server in self._servers for line in server.settle()]
        before = workers()
        body = {"model": MODEL, "prompt": prompt.tokens, "cache_salt": prompt.salt, "max_tokens": 4}
        headers, answer = call(f"{ROUTER}/v1/completions", body)
        ours, label = int(headers["X-Kvbus-Predicted-Tokens"]), before[headers["X-Kvbus-Worker"]]["accuracy"]
        reported = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        self._lines.append({"type": "probe", **asdict(prompt), "cached_tokens": reported})
        size = before[headers["X-Kvbus-Worker"]]["block_size"] or 1
        theirs = min(reported, len(prompt.tokens) - 1) // size * size
        verdict = "exact" if ours == theirs else "over" if ours > theirs else "under"
        self.labels[label] += 1
        self.score.update({verdict: 1, "hits": reported > 0})
        if verdict != "exact" and label not in _ALLOWS[verdict]:
            self.score["mislabelled"] += 1
            print(f"  predicted {ours}, as {label}; the engine had {reported} of {len(prompt.tokens)}")
        return ours, reported

    def report(self, name, *, exact=True):
        """Print the score, and return whether every label was true and, with `exact`, every answer right."""
        score = self.score
        labels = ", ".join(f"{count} {label}" for label, count in self.labels.most_common())
        print(f"{name}: {score['exact']} exact, {score['over']} over, {score['under']} under; ", end="")
        print(f"{score['hits']} had a hit; labelled {labels}")
        return score["hits"] and not score["mislabelled"] and not (exact and score["over"] + score["under"])

    def save(self, name, about):
        header = {"type": "header", "engine": "vllm", "version": "0.30.0", "model": MODEL, "about": about}
        header["origin"] = (
            "A real server on a CPU, one request at a time. `make live-vllm-layouts` records it."
        )
        # The router learned the salts from the requests, which a recording's bridge cannot.
        header["options"] = {"version": "0.30.0", "eagle": False, "salts": ["tenant-a", "tenant-b"]}
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *self._lines))
        (BUILD / f"live-{name}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
