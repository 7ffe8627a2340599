"""Keys and certificates for the bus, and the hash secret."""

import os
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import zmq.auth

from kvbus.base.errors import KvbusError
from kvbus.base.text import read_text
from kvbus.tap.keys import secret_in

_Loaded = TypeVar("_Loaded")


class Access(msgspec.Struct, frozen=True, kw_only=True):
    """The paths of the credentials with which a program joins the bus. See docs/guides/access.md.

    All are optional. The files are read when a connection is set up, and an unusable one is a KvbusError.

    Attributes:
        nats_credentials: For NATS, a file with a token, `user:password`, an NKey seed or a user JWT.
        ca_file: For NATS over TLS, the PEM certificate of the authority that signed the server's.
        cert_file: For NATS over mutual TLS, this program's PEM certificate.
        key_file: The private key of `cert_file`.
        curve_key: For ZMQ, this program's `.key_secret` file from `kvbus keygen`.
        curve_bridge: For a ZMQ consumer, the bridge's public `.key` file. It goes with `curve_key`.
        curve_consumers: For a ZMQ bridge, a folder with the `.key` file of each consumer that it admits.
        curve_operators: For a ZMQ bridge, a folder with the `.key` file of each operator. It admits them too.
    """

    nats_credentials: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    curve_key: str | None = None
    curve_bridge: str | None = None
    curve_consumers: str | None = None
    curve_operators: str | None = None

    @classmethod
    def from_environment(cls) -> "Access":
        """Read each field from its variable: `ca_file` from KVBUS_CA_FILE, and so on. Empty means unset."""
        return cls(
            **{name: os.environ.get(f"KVBUS_{name.upper()}") or None for name in cls.__struct_fields__}
        )


def check(access: Access, *, bridge: bool) -> None:
    """Read every file now, so that a bad one is a KvbusError at the start and not a silent failure later."""
    tls_context(access.ca_file, access.cert_file, access.key_file)
    nats_login(access)
    other = "curve_consumers" if bridge else "curve_bridge"
    if bool(access.curve_key) != bool(getattr(access, other)):
        raise KvbusError(f"`curve_key` and `{other}` go together; give both, or neither")
    if access.curve_key:
        own_keys(access)
        (consumer_keys if bridge else bridge_key)(access)
    if bridge and access.curve_operators:
        if not access.curve_key:
            raise KvbusError("`curve_operators` needs `curve_key` and `curve_consumers`; give those too")
        operator_keys(access)


def tls_context(ca: str | None, cert: str | None = None, key: str | None = None) -> ssl.SSLContext | None:
    """A client's TLS context from these PEM files, or None if there are none."""
    if not (ca or cert or key):
        return None
    context = _load("ca_file", ca, "a PEM certificate", lambda: ssl.create_default_context(cafile=ca))
    if cert or key:
        what = "a PEM certificate that goes with `key_file`"
        _load("cert_file", cert, what, lambda: context.load_cert_chain(cert or "", key, password=b""))
    return context


def nats_login(access: Access) -> dict[str, str]:
    """Options for the NATS client, according to what the credentials file holds."""
    if not (path := access.nats_credentials):
        return {}
    text = read_text(path, setting="nats_credentials").strip("\r\n")  # a password may end in a space
    if not text:
        raise KvbusError(f"`nats_credentials`: {path} is empty; put the login in it")
    if "BEGIN NATS USER JWT" in text or (text.startswith("SU") and len(text) == 58):
        try:
            import nkeys  # type: ignore[import-untyped]  # noqa: F401
        except ImportError:
            raise KvbusError('NATS keys need an extra; in a kvbus checkout: pip install ".[nkeys]"') from None
        return {"nkeys_seed_str": text} if len(text) == 58 else {"user_credentials": os.fspath(path)}
    user, colon, password = text.partition(":")
    return {"user": user, "password": password} if colon else {"token": text}


def nats_user(address: str, access: Access) -> str:
    """The login's user name, or else its public NKey. A token or a certificate has neither, which gives ""."""
    if not access.nats_credentials:
        parts = urlsplit(address.split(",")[0])
        return (parts.username or "") if parts.password else ""  # a name with no password is a token
    login = nats_login(access)
    if "user" in login or "token" in login:
        return login.get("user", "")
    import nkeys

    text = read_text(access.nats_credentials, setting="nats_credentials")
    if seed := re.search(r"^SU[A-Z2-7]{56}", text, re.MULTILINE):
        with suppress(nkeys.NkeysError):  # the connection reports a bad seed
            return str(nkeys.from_seed(bytearray(seed[0].encode())).public_key.decode())
    return ""


def own_keys(access: Access) -> tuple[bytes, bytes]:
    """This program's public and secret CURVE keys."""
    public, secret = _certificate("curve_key", access.curve_key or "")
    if secret is None:
        raise KvbusError(f"`curve_key`: {access.curve_key} has no secret key; give the .key_secret file")
    return public, secret


def bridge_key(access: Access) -> bytes:
    return _certificate("curve_bridge", access.curve_bridge or "")[0]


def consumer_keys(access: Access) -> set[bytes]:
    """The public CURVE keys of the consumers that a bridge admits."""
    return _keys_in("curve_consumers", Path(access.curve_consumers or ""))


def operator_keys(access: Access) -> set[bytes]:
    """The public CURVE keys of a bridge's operators."""
    return _keys_in("curve_operators", Path(access.curve_operators)) if access.curve_operators else set()


def _keys_in(key: str, folder: Path) -> set[bytes]:
    keys = set()
    for name in _load(key, folder, "a folder that holds .key files", lambda: os.listdir(folder)):
        if name.endswith(".key"):
            with suppress(KvbusError):  # one bad file must not lock the others out
                keys.add(_certificate(key, folder / name)[0])
    return keys


def read_secret(key: str, path: str | Path) -> bytes:
    """Read a hash secret, which is any bytes, without a byte order mark and line ending. `key` names the setting."""
    secret = secret_in(_load(key, path, "a file", Path(path).read_bytes))
    if not secret:
        raise KvbusError(f"`{key}`: {path} is empty; put the secret in it")
    return secret


def secret_from_environment() -> bytes:
    """The hash secret in the file that KVBUS_SECRET_FILE names, or else in KVBUS_SECRET. Unset gives b""."""
    if path := os.environ.get("KVBUS_SECRET_FILE"):
        return read_secret("KVBUS_SECRET_FILE", path)
    return os.environb.get(b"KVBUS_SECRET", b"")


def _certificate(key: str, path: str | Path) -> tuple[bytes, bytes | None]:
    def load() -> tuple[bytes, bytes | None]:
        keys = zmq.auth.load_certificate(path)
        if any(len(each) != 40 for each in keys if each is not None):
            raise ValueError
        return keys

    return _load(key, path, "a key from `kvbus keygen`", load)


def _load(key: str, path: object, what: str, load: Callable[[], _Loaded]) -> _Loaded:
    try:
        return load()
    except (OSError, ValueError, IndexError) as error:  # their text is left out, as it could quote a secret
        cause = f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
        raise KvbusError(f"`{key}`: cannot read {path}{cause}; give {what}") from None
