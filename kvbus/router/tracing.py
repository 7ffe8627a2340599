"""Sets OpenTelemetry up from the standard OTEL_ variables. Unless they ask for traces, it is not even imported."""

import logging
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

from kvbus.base.errors import KvbusError
from kvbus.router.director import Director

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger("kvbus")


class Tracing(NamedTuple):
    """`wrap` gives a director spans, and `close` sends those that are still waiting."""

    wrap: Callable[[Director], Director]
    close: Callable[[], None]


def from_environment(service: str) -> Tracing | None:
    """`service` is the name to use unless a variable gives one.

    Clusters often set these variables in every Pod, so ones that cannot be used are only a warning.
    """
    has_endpoint = _otlp_setting("ENDPOINT")
    exporters = _setting("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporters == "none" or _setting("OTEL_SDK_DISABLED") == "true":
        return None
    try:
        return _start(service, [name.strip() for name in exporters.split(",")])
    except ImportError:
        problem = "OpenTelemetry is not installed; in a kvbus checkout: pip install '.[otel]'"
    except KvbusError as error:
        problem = str(error)
    except (ValueError, OSError) as error:  # its text could quote a collector's key
        problem = f"OpenTelemetry refuses its settings ({type(error).__name__}); check the OTEL_ variables"
    log.warning("no spans are sent, because %s", problem)
    return None


def _start(service: str, exporters: list[str]) -> Tracing:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from kvbus.router.spans import traced

    own = Resource.create({"service.name": service, "service.version": version("kvbus")})
    provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    for exporter in [_exporter(name) for name in exporters]:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("kvbus", version("kvbus"))
    return Tracing(wrap=lambda director: traced(director, tracer), close=provider.shutdown)


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise KvbusError(f"OTEL_TRACES_EXPORTER has {name!r}; use otlp, console or none")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise KvbusError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use http/protobuf or grpc")


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()
