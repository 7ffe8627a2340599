"""The parts of Envoy's `ext_proc` protocol, and of gRPC's health protocol, that the picker uses.

The classes are made from this table when the module loads, because generated code works only with some releases
of protobuf. Only a field's number and type go on the wire, and protobuf skips the fields that are left out here.
"""

from enum import IntEnum
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PROCESSOR_SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
HEALTH_SERVICE = "grpc.health.v1.Health"

Message = Any  # an instance of one of the classes below, whose fields a type checker cannot see

OVERWRITE_IF_EXISTS_OR_ADD = 2  # an `append_action`


class BodyMode(IntEnum):
    NONE = 0
    STREAMED = 1
    BUFFERED = 2
    BUFFERED_PARTIAL = 3
    FULL_DUPLEX_STREAMED = 4
    GRPC = 5


class Health(IntEnum):
    SERVING = 1
    NOT_SERVING = 2
    SERVICE_UNKNOWN = 3


# A field is its number, its type, and perhaps "repeated" or "oneof". An enum is declared as an int32, and a map as
# its repeated entries. Text that a client can choose is declared as bytes, since it need not be UTF-8.
_MESSAGES: dict[str, dict[str, tuple[int, str] | tuple[int, str, str]]] = {
    "ProcessingRequest": {
        "request_headers": (2, "HttpHeaders", "oneof"),
        "response_headers": (3, "HttpHeaders", "oneof"),
        "request_body": (4, "HttpBody", "oneof"),
        "response_body": (5, "HttpBody", "oneof"),
        "request_trailers": (6, "Empty", "oneof"),
        "response_trailers": (7, "Empty", "oneof"),
        "metadata_context": (8, "Metadata"),
        "observability_mode": (10, "bool"),
        "protocol_config": (11, "ProtocolConfiguration"),
    },
    "ProtocolConfiguration": {"request_body_mode": (1, "int32"), "response_body_mode": (2, "int32")},
    "HttpHeaders": {"headers": (1, "HeaderMap"), "end_of_stream": (3, "bool")},
    "HeaderMap": {"headers": (1, "HeaderValue", "repeated")},
    "HeaderValue": {"key": (1, "bytes"), "value": (2, "bytes"), "raw_value": (3, "bytes")},
    "HttpBody": {"body": (1, "bytes"), "end_of_stream": (2, "bool")},
    "Metadata": {"filter_metadata": (1, "MetadataEntry", "repeated")},
    "MetadataEntry": {"key": (1, "string"), "value": (2, "Struct")},
    "ProcessingResponse": {
        "request_headers": (1, "PartResponse", "oneof"),
        "response_headers": (2, "PartResponse", "oneof"),
        "request_body": (3, "PartResponse", "oneof"),
        "response_body": (4, "PartResponse", "oneof"),
        "request_trailers": (5, "Empty", "oneof"),
        "response_trailers": (6, "Empty", "oneof"),
        "immediate_response": (7, "ImmediateResponse", "oneof"),
        "dynamic_metadata": (8, "Struct"),
    },
    "PartResponse": {"response": (1, "CommonResponse")},  # Envoy's HeadersResponse and BodyResponse
    "CommonResponse": {
        "header_mutation": (2, "HeaderMutation"),
        "body_mutation": (3, "BodyMutation"),
        "clear_route_cache": (5, "bool"),
    },
    "HeaderMutation": {
        "set_headers": (1, "HeaderValueOption", "repeated"),
        "remove_headers": (2, "bytes", "repeated"),
    },
    "HeaderValueOption": {"header": (1, "HeaderValue"), "append_action": (3, "int32")},
    "BodyMutation": {
        "body": (1, "bytes", "oneof"),
        "streamed_response": (3, "StreamedBodyResponse", "oneof"),
    },
    "StreamedBodyResponse": {"body": (1, "bytes"), "end_of_stream": (2, "bool")},
    "ImmediateResponse": {
        "status": (1, "HttpStatus"),
        "headers": (2, "HeaderMutation"),
        "body": (3, "bytes"),
    },
    "HttpStatus": {"code": (1, "int32")},
    "Struct": {"fields": (1, "StructEntry", "repeated")},
    "StructEntry": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {
        "string_value": (3, "bytes", "oneof"),
        "struct_value": (5, "Struct", "oneof"),
        "list_value": (6, "ListValue", "oneof"),
    },
    "ListValue": {"values": (1, "Value", "repeated")},
    "Empty": {},
    "HealthCheckRequest": {"service": (1, "string")},
    "HealthCheckResponse": {"status": (1, "int32")},
}


def _declare() -> descriptor_pool.DescriptorPool:
    """A pool of its own keeps these names apart from Envoy's real classes, should a process load both."""
    file = descriptor_pb2.FileDescriptorProto(name="picker.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind, *marks) in fields.items():
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if "repeated" in marks else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
            if "oneof" in marks:
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declare()


def _class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


ProcessingRequest, ProcessingResponse = _class("ProcessingRequest"), _class("ProcessingResponse")
HealthCheckRequest, HealthCheckResponse = _class("HealthCheckRequest"), _class("HealthCheckResponse")
