"""The real `kvbus router`, and a client for it."""

import http.client
import json
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from harness.ports import free_endpoint, free_ports
from harness.waiting import PATIENCE, START_PATIENCE, listening, until
from support.rig import MODEL
from support.serving import BLOCK, tokenize


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)


class Router:
    def __init__(self, processes, *arguments, bus=None, env=None):
        self.port, self.bus, self.headers = free_ports(1), bus or free_endpoint(), {}
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = processes.start("router", "--bus", self.bus, "--port", self.port, *arguments, env=env)
        until(lambda: listening(self.port) or self.process.poll() is not None, timeout=START_PATIENCE)
        assert self.process.poll() is None, self.process.log

    def send(self, method, path, body=None, **headers):
        """Gives the connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {"Content-Type": "application/json"} | self.headers | headers)
        return connection

    def call(self, method, path, body=None, **headers):
        return finish(self.send(method, path, body, **headers))

    def get(self, path):
        return self.call("GET", path)

    def post(self, path, **body):
        return self.call("POST", path, body)

    def complete(self, prompt="a prompt that is long enough to fill some blocks", **fields):
        return self.post("/v1/completions", **{"model": MODEL, "prompt": prompt} | fields)

    def workers(self):
        return self.get("/workers").json

    def wait_for(self, count, state="live"):
        until(lambda: sum(each["state"] == state for each in self.workers().values()) == count, self.workers)
        return self

    def booked(self):
        return sum(each["load"]["requests"] for each in self.workers().values())

    def wait_until_cached(self, body, **scope):
        tokens = tokenize(body)
        whole = (len(tokens) - 1) // BLOCK * BLOCK
        ask = {"model": MODEL, "token_ids": tokens} | scope
        until(lambda: any(each["tokens"] == whole for each in self.post("/match", **ask).json.values()))

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").raw.decode())
            for sample in family.samples
            if sample.name == f"kvbus_router_{name}" and labels.items() <= sample.labels.items()
        )


def finish(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()
