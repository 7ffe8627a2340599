"""OpenTelemetry spans for a request and each of its stages. Only `tracing.py` imports this, if tracing is on.

The spans wrap the director and its stages from outside, so that a router with no tracing runs none of this code.
Like a record, a span holds no token, salt or key. Nor does it hold an error's text, which could quote the request.
"""

import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from inspect import iscoroutinefunction
from typing import Any
from weakref import WeakKeyDictionary

from multidict import CIMultiDict
from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from kvbus.http.errors import RequestError
from kvbus.router.context import RequestContext
from kvbus.router.director import Director
from kvbus.router.fleet.worker import FleetWorker
from kvbus.router.lease import Lease
from kvbus.router.record import RequestRecord

# Each stage of the director, and the method that is given a span under the stage's name.
_STAGES = {"intake": "read", "tokenizing": "tokenize", "admission": "wait", "placement": "choose"}


@dataclass
class _OpenSpans:
    request: Span
    engine: Span | None = None  # that of the current try


class Spans:
    """The open spans of all requests."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._open: WeakKeyDictionary[RequestContext, _OpenSpans] = WeakKeyDictionary()

    def start_request(self, request: RequestContext) -> None:
        headers = CIMultiDict(request.headers)
        span = self._tracer.start_span(
            f"{request.method} {request.route}",
            context=propagate.extract(headers),
            kind=SpanKind.SERVER,
            attributes={"http.request.method": request.method, "http.route": request.route},
            start_time=time.time_ns() - int((time.perf_counter() - request.started) * 1e9),
        )
        self._open[request] = _OpenSpans(span)
        headers.update(_headers_naming(span))  # for the engine that tokenizes
        request.headers = headers

    @contextmanager
    def stage(self, name: str, request: RequestContext) -> Iterator[None]:
        if request not in self._open:  # a reservation
            yield
            return
        span = self._child(request, name, SpanKind.INTERNAL)
        try:
            yield
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            if not isinstance(error, RequestError) or error.status >= 500:
                span.set_status(StatusCode.ERROR)
            raise
        finally:
            span.end()

    def start_try(self, lease: Lease) -> Lease:
        """Start the span that the engine's own spans will be children of."""
        request = lease.request
        span = self._child(request, "engine", SpanKind.CLIENT)
        self._open[request].engine = span
        request.trace_headers = _headers_naming(span)
        for leg in filter(None, (request.leg, request.prefill_leg)):
            assert isinstance(leg.headers, MutableMapping)
            leg.headers.update(request.trace_headers)
        self.name_worker(lease)
        return lease

    def name_worker(self, lease: Lease) -> None:
        if (spans := self._open.get(lease.request)) and spans.engine:
            spans.engine.set_attribute("kvbus.worker", lease.worker.name)

    def end_try(self, request: RequestContext) -> None:
        if (spans := self._open.get(request)) and (span := spans.engine):
            spans.engine = None
            outcome = request.outcome or "abandoned"
            span.set_attribute("kvbus.outcome", outcome)
            if outcome not in ("answered", "abandoned"):
                span.set_status(StatusCode.ERROR)
            span.end()

    def end_request(self, request: RequestContext, status: int) -> None:
        self.end_try(request)
        if spans := self._open.pop(request, None):
            if spans.request.is_recording():
                spans.request.set_attributes(_attributes(request.record(status)))
            if status >= 500:
                spans.request.set_status(StatusCode.ERROR)
            spans.request.end()

    def _child(self, request: RequestContext, name: str, kind: SpanKind) -> Span:
        parent = trace.set_span_in_context(self._open[request].request)
        return self._tracer.start_span(name, context=parent, kind=kind)


class _TracedStage:
    """Stands in for a stage, and gives each call of one of its methods a span."""

    def __init__(self, stage: object, name: str, method_name: str, spans: Spans) -> None:
        self._stage = stage
        method: Callable[..., Any] = getattr(stage, method_name)

        async def awaited(request: RequestContext) -> Any:
            with spans.stage(name, request):
                return await method(request)

        def called(request: RequestContext) -> Any:
            with spans.stage(name, request):
                return method(request)

        setattr(self, method_name, awaited if iscoroutinefunction(method) else called)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)


@dataclass(frozen=True, kw_only=True)
class _TracedDirector(Director):
    spans: Spans

    async def route(self, request: RequestContext) -> Lease:
        self.spans.start_request(request)
        return self.spans.start_try(await super().route(request))

    async def retry(self, failed: Lease) -> Lease:
        self.spans.end_try(failed.request)
        return self.spans.start_try(await super().retry(failed))

    def move(self, lease: Lease, worker: FleetWorker) -> Lease:
        moved = super().move(lease, worker)
        self.spans.name_worker(moved)
        return moved

    def finish(self, request: RequestContext, status: int) -> None:
        super().finish(request, status)
        self.spans.end_request(request, status)


def traced(director: Director, tracer: Tracer) -> Director:
    """A director that does what this one does, with spans."""
    spans = Spans(tracer)
    parts = {field.name: getattr(director, field.name) for field in fields(director)}
    for name, method_name in _STAGES.items():
        parts[name] = _TracedStage(parts[name], name, method_name, spans)
    return _TracedDirector(**parts, spans=spans)


def _headers_naming(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers, trace.set_span_in_context(span))
    return headers


def _attributes(record: RequestRecord) -> Mapping[str, str | int | float]:
    attributes = {
        "http.response.status_code": record.status,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.reported_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "kvbus.predicted_tokens": record.predicted_tokens,
        "kvbus.tenant": record.tenant,
        "kvbus.worker": record.worker,
        "kvbus.prefill_worker": record.prefill_worker,
        "kvbus.tries": record.tries,
        "kvbus.wait_reason": record.wait_reason,
        "kvbus.first_token_seconds": record.first_token_seconds,
    }
    return {name: value for name, value in attributes.items() if value is not None}
