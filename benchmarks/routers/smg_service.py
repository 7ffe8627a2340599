"""Serves smg's gRPC service from inside a vLLM HTTP server, which loads this file with `--middleware`.

smg reads events only over gRPC. `vllm serve --grpc` runs the same service in place of HTTP, so smg would need
servers of its own, without the metrics by which the other routers are measured.
"""

import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from smg_grpc_proto import vllm_engine_pb2_grpc
from smg_grpc_servicer.vllm.health_servicer import VllmHealthServicer
from smg_grpc_servicer.vllm.servicer import VllmEngineServicer


class SmgService:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], *channels: object) -> None:
        if scope["type"] == "lifespan":
            engine = scope["app"].state.engine_client
            # By default gRPC hangs up on a client that pings as often as smg does.
            pings = {"grpc.http2.min_recv_ping_interval_without_data_ms": 1000}
            pings["grpc.keepalive_permit_without_calls"] = 1
            self._server = grpc.aio.server(options=list(pings.items()))
            servicer = VllmEngineServicer(engine, time.time())
            vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(servicer, self._server)
            add_HealthServicer_to_server(VllmHealthServicer(engine), self._server)
            self._server.add_insecure_port(os.environ["SMG_SERVICE_ADDRESS"])
            await self._server.start()
        await self._app(scope, *channels)
