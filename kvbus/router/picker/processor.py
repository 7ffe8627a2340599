"""Envoy's external processor service: each HTTP request is one gRPC stream."""

import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvbus.router.picker.conversation import Conversation
from kvbus.router.picker.messages import PROCESSOR_SERVICE, ProcessingRequest
from kvbus.router.picker.picking import Picker


def processor_handler(picker: Picker) -> grpc.GenericRpcHandler:
    async def process(_: object, context: Any) -> None:
        picker.last_asked_at = time.monotonic()
        conversation = Conversation(picker)
        try:
            # The gateway has to be the one that ends the stream. If the picker does, Envoy loses response chunks.
            while not conversation.is_over and (data := await context.read()) is not grpc.aio.EOF:
                for reply in await conversation.handle(ProcessingRequest.FromString(data)):
                    await context.write(reply.SerializeToString())
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "send a ProcessingRequest of ext_proc v3")
        except grpc.aio.BaseError:  # the gateway left while a reply was on its way
            pass
        finally:
            conversation.close()

    return grpc.method_handlers_generic_handler(
        PROCESSOR_SERVICE, {"Process": grpc.stream_stream_rpc_method_handler(process)}
    )
