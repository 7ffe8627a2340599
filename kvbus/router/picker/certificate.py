"""The certificate of the picker's port."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvbus.http.server.certificate import ServerCertificate


class KeyPair(NamedTuple):
    """Both are PEM."""

    key: bytes
    certificate: bytes


class ServedCertificate:
    """The pair in these files, or with no file a self-signed one. Bad files are a KvbusError."""

    def __init__(self, cert_file: str | None = None, key_file: str | None = None) -> None:
        self._files = (cert_file, key_file) if cert_file else None
        self._pair = _from_files(*self._files) if self._files else self_signed()
        self._unserved: KeyPair | None = None

    def reload(self) -> None:
        """New connections get what the files have now. If that is bad, they keep getting the old pair."""
        if self._files:
            self._unserved = _from_files(*self._files)

    def credentials(self) -> grpc.ServerCredentials:
        def take_new_pair() -> grpc.ServerCertificateConfiguration | None:
            pair, self._unserved = self._unserved, None
            return grpc.ssl_server_certificate_configuration([pair]) if pair else None

        first = grpc.ssl_server_certificate_configuration([self._pair])
        # gRPC's type stubs leave out that None means no change.
        return grpc.dynamic_ssl_server_credentials(first, take_new_pair)  # type: ignore[arg-type]


def _from_files(cert_file: str, key_file: str | None) -> KeyPair:
    """The key may be in the certificate's file. Bad files are a KvbusError."""
    ServerCertificate(cert_file, key_file)  # gRPC would say only that it cannot listen
    return KeyPair(Path(key_file or cert_file).read_bytes(), Path(cert_file).read_bytes())


def self_signed() -> KeyPair:
    """Gateways expect TLS from a picker, and by default do not check its certificate. The key stays in memory."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvbus-picker")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return KeyPair(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        certificate.public_bytes(pem),
    )
