"""gRPC's health service, with the names that gateways and Kubernetes probes ask for."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from kvbus.http.errors import Unavailable
from kvbus.router.core import RouterCore
from kvbus.router.picker.messages import (
    HEALTH_SERVICE,
    PROCESSOR_SERVICE,
    Health,
    HealthCheckRequest,
    HealthCheckResponse,
    Message,
)

_READINESS = (
    "readiness",
    "inference-extension",
    PROCESSOR_SERVICE,
    "",
)  # the second is in the extension's manifests
_WATCH_INTERVAL = 0.1  # seconds


class HealthService:
    """Set `is_closing` before a server stops, since an open Watch would hold it for its whole grace."""

    def __init__(self, core: RouterCore) -> None:
        self._core, self.is_closing = core, False
        codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        self.handler = grpc.method_handlers_generic_handler(
            HEALTH_SERVICE,
            {
                "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
                "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
            },
        )

    def _status(self, service: str) -> Health:
        # A picker with no usable worker stays ready: its 503 says why, and a gateway's own error would not.
        try:
            if service == "liveness":
                self._core.check_health()
            elif service in _READINESS:
                self._core.check_started()
            else:
                return Health.SERVICE_UNKNOWN
        except Unavailable:
            return Health.NOT_SERVING
        return Health.SERVING

    async def _check(self, request: Message, context: Any) -> Message:
        if (status := self._status(request.service)) == Health.SERVICE_UNKNOWN:
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"ask for liveness, readiness or {PROCESSOR_SERVICE}"
            )
        return HealthCheckResponse(status=status)

    async def _watch(self, request: Message, context: Any) -> AsyncIterator[Message]:
        told = None
        while True:
            if (status := self._status(request.service)) != told:
                yield HealthCheckResponse(status=(told := status))
            if self.is_closing:
                return
            await asyncio.sleep(_WATCH_INTERVAL)
