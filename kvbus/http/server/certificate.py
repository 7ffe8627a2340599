"""The certificate of a port, which can be replaced while it listens."""

import ssl

from kvbus.base.errors import KvbusError


class ServerCertificate:
    """The key may be in the certificate's file. Bad files are a KvbusError."""

    def __init__(self, cert_file: str, key_file: str | None) -> None:
        self._cert_file = cert_file
        self._key_file = key_file
        self.reload()

    def reload(self) -> None:
        """New connections get what the files have now. If that is bad, `context` stays as it was."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self._cert_file, self._key_file, password=b"")
        except OSError as error:
            cause = "they are not PEM, or not a pair" if isinstance(error, ssl.SSLError) else error.strerror
            raise KvbusError(
                f"cannot use --tls-cert {self._cert_file} with --tls-key {self._key_file or '(none)'} ({cause}); "
                "give a PEM certificate and its unencrypted key"
            ) from None
        self.context = context
