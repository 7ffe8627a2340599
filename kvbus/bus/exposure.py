"""Keeps a stream that has no hash secret from strangers, as prompts can be worked out from it."""

from urllib.parse import urlsplit

from kvbus.base.errors import KvbusError
from kvbus.net import addresses
from kvbus.net.access import Access

_RISK = "so anyone who can reach it could work out prompts from the stream"
_SET_SECRET = "give the bridge and its consumers one long random secret, in KVBUS_SECRET or KVBUS_SECRET_FILE"


def is_local(address: str) -> bool:
    """Whether a bus address, which may list several servers, names only loopback."""
    return all(map(addresses.is_loopback, address.split(",")))


def require_keys(address: str, access: Access) -> None:
    """Raise a KvbusError unless the address is on loopback, or the bridge has the keys for it."""
    if address.startswith("tcp://"):
        has_keys = bool(access.curve_key)
        keys = "set `curve_key` and `curve_consumers`"
    else:
        has_login = all(urlsplit(server).username for server in address.split(","))
        has_keys = bool(has_login or access.nats_credentials or access.cert_file)
        keys = "have the server ask for a login, and set `nats_credentials`"
    if not (has_keys or is_local(address)):
        raise KvbusError(
            f"the bus {addresses.without_login(address)} is beyond loopback with neither a hash secret nor keys, "
            f"{_RISK}; {_SET_SECRET}, or {keys}. See docs/guides/access.md"
        )


def open_server_error(server: str) -> KvbusError:
    """For a NATS server that turns out to admit anyone, whatever its address and the bridge's keys suggest."""
    return KvbusError(
        f"NATS at {server} listens beyond loopback and asks for no login, and there is no hash secret, {_RISK}; "
        f"{_SET_SECRET}, or have the server ask for a login, or start it with `--addr 127.0.0.1`"
    )
