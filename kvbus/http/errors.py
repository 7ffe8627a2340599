"""The reasons to refuse a request, each with its status.

A message gives the cause and the remedy, and is sent to the client. It never quotes a token or a salt.
"""

from collections.abc import Sequence
from typing import ClassVar

from kvbus.base.errors import KvbusError


class RequestError(KvbusError):
    """The base class of the errors below."""

    status: ClassVar[int] = 500


class UnreadableRequest(RequestError):
    """The HTTP or the JSON is broken, or is in a form that can never be answered."""

    status = 400


class Unauthorized(RequestError):
    """The request lacks a token or a key."""

    status = 401


class Forbidden(RequestError):
    """The request may not be made from where it comes, or by its tenant."""

    status = 403


class NotFound(RequestError):
    """The request names something that is not known here."""

    status = 404


class WrongMethod(RequestError):
    """The path has routes, but none for this method."""

    status = 405

    def __init__(self, allowed: Sequence[str]) -> None:
        super().__init__(f"this path does not take that method; use {' or '.join(allowed)}")
        self.allowed = allowed


class Conflict(RequestError):
    """The request contradicts another, for example by using the same id."""

    status = 409


class BodyTooLarge(RequestError):
    """The body is over its route's limit."""

    status = 413


class TargetTooLong(RequestError):
    """The URL is over the limit of a request's head."""

    status = 414


class UnknownEncoding(RequestError):
    """The body has a Content-Encoding that cannot be undone here."""

    status = 415


class InvalidRequest(RequestError):
    """A field is missing, has the wrong type, or contradicts another."""

    status = 422


class WrongProtocol(RequestError):
    """The client asks for a protocol that is not spoken here."""

    status = 426


class Overloaded(RequestError):
    """There is no room for the request now, and there may be shortly."""

    status = 429


class HeadersTooLarge(RequestError):
    """The headers are over the limit of a request's head."""

    status = 431


class Unsupported(RequestError):
    """The method or the transfer coding is not known here."""

    status = 501


class Unavailable(RequestError):
    """Nothing can serve the request at present."""

    status = 503
