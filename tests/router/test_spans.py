"""The router's spans, as a real OTLP receiver gets them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from harness.waiting import until
from kvbus.router import tracing
from support.rig import MODEL

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
STAGES = ["intake", "tokenizing", "admission", "placement", "engine"]
FAILED = 2  # a span's status


class Receiver(service.TraceServiceServicer):
    """Takes OTLP over both HTTP and gRPC."""

    def __init__(self):
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                exports.append(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()
        self.grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self.grpc)
        self.ports = {
            "http/protobuf": self.http.server_port,
            "grpc": self.grpc.add_insecure_port("127.0.0.1:0"),
        }
        self.grpc.start()

    def Export(self, request, context):
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    def variables(self, protocol):
        endpoint = f"http://127.0.0.1:{self.ports[protocol]}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def spans(self):
        scopes = [
            scope for each in self.exports for part in each.resource_spans for scope in part.scope_spans
        ]
        return sorted(
            (span for scope in scopes for span in scope.spans), key=lambda s: s.start_time_unix_nano
        )

    def whole_trace(self, trace):
        """Its spans in the order of their start. The first, which is the request's, ends last."""
        spans = [span for span in self.spans() if span.trace_id.hex() == trace]
        return spans if spans and spans[0].name.startswith("POST") else None


@pytest.fixture
def receiver():
    running = Receiver()
    yield running
    running.http.shutdown()
    running.http.server_close()
    running.grpc.stop(0)


def attributes(of):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in of.attributes}


def complete(router, trace, flags="01", **fields):
    body = {"model": MODEL, "prompt": "a private prompt, " * 4, "cache_salt": "private-salt"} | fields
    headers = {"Traceparent": f"00-{trace}-{PARENT}-{flags}", "Authorization": "Bearer private-key"}
    return router.call("POST", "/v1/completions", body, **headers)


def test_the_stages_join_the_clients_trace_and_the_engine_joins_theirs(receiver, server, front):
    engines = [server(), server()]
    router = front(engines, env=receiver.variables("http/protobuf") | {"OTEL_BSP_SCHEDULE_DELAY": "10"})

    def sent_parents(trace):
        seen = [each.headers.getall("traceparent") for engine in engines for each in engine.seen]
        return {header.split("-")[2] for [header] in seen if trace in header}

    unsampled, retried, refused = (digit * 32 for digit in "123")
    assert complete(router, unsampled, flags="00").status == 200
    reply = complete(router, TRACE)
    request, *stages = until(lambda: receiver.whole_trace(TRACE))
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/completions", PARENT)
    assert [(span.name, span.parent_span_id) for span in stages] == [
        (name, request.span_id) for name in STAGES
    ]
    assert sent_parents(TRACE) == {stages[-1].span_id.hex()}
    assert attributes(request).items() >= {
        ("http.response.status_code", 200),
        ("gen_ai.usage.input_tokens", reply.json["usage"]["prompt_tokens"]),
        ("kvbus.worker", reply.headers["X-Kvbus-Worker"]),
    }
    assert sent_parents(unsampled)
    assert not any(span.trace_id.hex() == unsampled for span in receiver.spans())

    assert complete(router, refused, model="a private model").status == 404
    request, *stages = until(lambda: receiver.whole_trace(refused))
    assert attributes(stages[-1]) == {"error.type": "NotFound"}

    for engine in engines:
        engine.fault = 503
    assert complete(router, retried).status == 503
    request, *stages = until(lambda: receiver.whole_trace(retried))
    tries = [span for span in stages if span.name == "engine"]
    assert [span.status.code for span in (request, *tries)] == [FAILED] * 3
    assert sent_parents(retried) == {span.span_id.hex() for span in tries}
    assert not any(b"private" in export.SerializeToString() for export in receiver.exports)


def test_the_last_spans_are_sent_over_grpc_when_the_router_stops(receiver, server, front):
    variables = {"OTEL_SERVICE_NAME": "front", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    router = front([server()], "--unready", 0, env=receiver.variables("grpc") | variables)
    assert router.complete().status == 200
    router.process.terminate()
    assert router.process.wait() == 0
    assert [span.name for span in receiver.spans()] == ["POST /v1/completions", *STAGES]
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "front"


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "use otlp, console or none"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "use http/protobuf or grpc"),
    ],
)
def test_tracing_is_off_when_it_is_turned_off_or_cannot_be_used(variables, warning, monkeypatch, caplog):
    for name, value in ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"} | variables).items():
        monkeypatch.setenv(name, value)
    assert tracing.from_environment("kvbus-router") is None
    assert (warning in caplog.text) if warning else not caplog.text


def test_without_the_extra_there_is_a_warning_with_the_remedy(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert tracing.from_environment("kvbus-router") is None
    assert "pip install '.[otel]'" in caplog.text


def test_with_no_variable_opentelemetry_is_not_even_imported():
    check = (
        "import sys; from kvbus.router import service, tracing; "
        "assert not tracing.from_environment('') and 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], env={}, check=True)
