"""The reasons why the core refuses a request. Each front end reports them in its own protocol.

A message gives the cause and the remedy, and is sent to the client. It never quotes a token or a salt.
"""

from kvbus.base.errors import KvbusError


class RouterError(KvbusError):
    """The base class of the errors below."""


class UnreadableRequest(RouterError):
    """The body is not JSON, or is in a form that the router can never answer."""


class InvalidRequest(RouterError):
    """A field is missing, has the wrong type, or contradicts another."""


class NotFound(RouterError):
    """The request names an API, model, adapter, worker or reservation that the router does not know."""


class Conflict(RouterError):
    """The reservation's id is in use, or it was released while it waited."""


class Overloaded(RouterError):
    """Every worker is busy, and the queue is full."""


class Unavailable(RouterError):
    """No worker can take the request at present."""


class PluginFailed(RouterError):
    """A plugin's dialect or policy raised an exception."""
