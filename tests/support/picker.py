"""The real `kvbus picker`, and a stand-in for the gateway that asks it."""

import json
from queue import SimpleQueue

from harness.ports import free_endpoint, free_ports
from harness.waiting import PATIENCE, START_PATIENCE, until
from kvbus.router.picker.messages import PROCESSOR_SERVICE, BodyMode, ProcessingRequest, ProcessingResponse
from support.envoy import DESTINATION
from support.router import Router


class Picker(Router):
    """Gateways connect to `address`. What it inherits, such as `workers` and `metric`, asks the metrics port."""

    def __init__(self, processes, *arguments, bus=None, env=None):
        self.port, self.bus, self.headers = free_ports(3), bus or free_endpoint(), {}
        self.address, self.health_address = (f"127.0.0.1:{self.port + n}" for n in (1, 2))
        ports = "--metrics-port", self.port, "--port", self.port + 1, "--health-port", self.port + 2
        self.process = process = processes.start("picker", "--bus", self.bus, *ports, *arguments, env=env)
        until(lambda: "for gateways" in process.log or process.poll() is not None, timeout=START_PATIENCE)
        assert process.poll() is None, process.log


class Stream:
    """A gateway's side of one HTTP request, over real gRPC. Use it in `with`, which ends it as Envoy does."""

    def __init__(self, channel, request_mode="FULL_DUPLEX_STREAMED", response_mode="NONE"):
        self._outbox, self.is_buffered = SimpleQueue(), request_mode == "BUFFERED"
        self._modes = {
            "request_body_mode": BodyMode[request_mode],
            "response_body_mode": BodyMode[response_mode],
        }
        method = channel.stream_stream(f"/{PROCESSOR_SERVICE}/Process", None, ProcessingResponse.FromString)
        self.call = method(iter(self._outbox.get, None), timeout=PATIENCE)

    def send(self, raw=None, **fields):
        self._outbox.put(raw or ProcessingRequest(**fields).SerializeToString())

    def reply(self):
        return next(self.call)

    def begin(self, method, path, headers=None, *, subset=None, last=False):
        """`subset` is a text or a list of them."""
        part = _headers({":method": method, ":path": path} | (headers or {}), last)
        hint = _metadata("envoy.lb.subset_hint", f"{DESTINATION}-subset", subset)
        self.send(request_headers=part, protocol_config=self._modes, metadata_context=hint)

    def post(self, body, path="/v1/completions", headers=None, subset=None):
        """Send a whole request, and return what becomes of it."""
        raw = json.dumps(body).encode() if isinstance(body, dict) else body
        self.begin("POST", path, {"content-length": str(len(raw))} | (headers or {}), subset=subset)
        if not self.is_buffered:
            for piece in (raw[:5], raw[5:]):
                self.send(request_body={"body": piece})
        elif (first := self.reply()).HasField("immediate_response"):
            return Result(first)
        self.send(request_body={"body": raw if self.is_buffered else b"", "end_of_stream": True})
        result = Result(self.reply())
        if self.is_buffered and not result.status:
            result.body = result.body or raw
        while not (self.is_buffered or result.status):
            piece = self.reply().request_body.response.body_mutation.streamed_response
            assert len(piece.body) < 65_000
            result.body += piece.body
            if piece.end_of_stream:
                break
        return result

    def post_as_nginx(self, body, headers=None):
        """NGINX Gateway Fabric sends no path or method, closes its side, and reads the replies to their end."""
        raw = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send(
            request_headers=_headers({"content-type": "application/json"} | (headers or {}), last=not raw)
        )
        if raw:
            self.send(request_body={"body": raw, "end_of_stream": True})
        self._outbox.put(None)
        [reply] = self.call
        return Result(reply)

    def respond(self, status=200, headers=None, *, served=None):
        part = _headers({":status": str(status)} | (headers or {}), last=False)
        self.send(
            response_headers=part, metadata_context=_metadata("envoy.lb", f"{DESTINATION}-served", served)
        )
        return Result(self.reply())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self.call.cancel()


class Result:
    """A reply that changes headers. `status` is 0 unless the picker has answered the client itself."""

    def __init__(self, reply):
        self.part, answer = reply.WhichOneof("kind"), reply.immediate_response
        self.status = answer.status.code
        common = None if self.status else getattr(reply, self.part).response
        mutation = answer.headers if self.status else common.header_mutation
        self.body = answer.body if self.status else common.body_mutation.body
        self.headers = {h.header.key.decode(): h.header.raw_value.decode() for h in mutation.set_headers}
        self.removed = {name.decode() for name in mutation.remove_headers}
        self.destination = self.headers.get(DESTINATION)

    @property
    def json(self):
        return json.loads(self.body)


def _headers(headers, last):
    pairs = [{"key": key.encode(), "raw_value": value.encode("latin-1")} for key, value in headers.items()]
    return {"headers": {"headers": pairs}, "end_of_stream": last}


def _metadata(namespace, key, given):
    def value(item):
        if isinstance(item, str):
            return {"string_value": item.encode()}
        return {"list_value": {"values": list(map(value, item))}}

    if given is None:
        return None
    return {
        "filter_metadata": [{"key": namespace, "value": {"fields": [{"key": key, "value": value(given)}]}}]
    }
