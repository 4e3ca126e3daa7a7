"""TLS: loading the certificate, and encrypting a connection."""

import contextlib
import ssl
from asyncio import Transport
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from rankwise.comm import SetupError
from rankwise.serve._api.options import ListenerOptions
from rankwise.serve._log import logger

_RECORD_BYTES = 16 * 1024


def tls_context(options: ListenerOptions) -> ssl.SSLContext | None:
    """None only if no option asks for TLS."""
    _check_flags(options)
    if options.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION  # so that a write never has to wait for a read
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    _load_certificate(context, options.ssl_certfile, options.ssl_keyfile)
    if (authorities := options.ssl_ca_certs) is not None:
        with _explaining(f"--ssl-ca-certs {authorities!r} must hold certificates in PEM format"):
            context.load_verify_locations(authorities)
        if not options.ssl_cert_reqs:
            logger.warning("--ssl-ca-certs has no effect; add --ssl-cert-reqs 2 to check clients")
    if options.ssl_ciphers:
        with _explaining(
            f"--ssl-ciphers {options.ssl_ciphers!r} names no cipher of TLS 1.2; "
            "`openssl ciphers -s -tls1_2` lists them"
        ):
            context.set_ciphers(options.ssl_ciphers)
    return context


def _check_flags(options: ListenerOptions) -> None:
    files = {
        "--ssl-certfile": options.ssl_certfile,
        "--ssl-keyfile": options.ssl_keyfile,
        "--ssl-ca-certs": options.ssl_ca_certs,
    }
    others = {"--ssl-cert-reqs": options.ssl_cert_reqs, "--ssl-ciphers": options.ssl_ciphers}
    given = [flag for flag, path in files.items() if path is not None]
    given += [flag for flag, value in others.items() if value]
    if given and options.ssl_certfile is None:
        raise SetupError(f"{given[0]} needs --ssl-certfile; give the server's certificate too")
    if options.ssl_cert_reqs not in (0, 1, 2):
        raise SetupError(
            "--ssl-cert-reqs must be 0 (clients need no certificate), 1 (optional) or 2 (required)"
        )
    if options.ssl_cert_reqs and options.ssl_ca_certs is None:
        raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates")
    for flag, path in files.items():  # the errors of `ssl` don't say which file
        try:
            if path is not None:
                Path(path).open("rb").close()
        except OSError as error:
            raise SetupError(
                f"{flag} {path!r} can't be read ({error.strerror}); check the path"
            ) from None


def _load_certificate(context: ssl.SSLContext, certificate: str, key: str | None) -> None:
    def refuse_password() -> NoReturn:
        raise SetupError(
            f"the private key in {key or certificate!r} is encrypted; decrypt it with "
            "`openssl pkey -in FILE -out key.pem`, and give that as --ssl-keyfile"
        )

    if key is None:
        rule = "and its private key in PEM format, or come with --ssl-keyfile"
    else:
        rule = f"in PEM format, and --ssl-keyfile {key!r} the private key that matches it"
    with _explaining(f"--ssl-certfile {certificate!r} must hold a certificate {rule}"):
        context.load_cert_chain(certificate, key, refuse_password)


@contextlib.contextmanager
def _explaining(message: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = getattr(error, "reason", None)
        detail = f" (OpenSSL: {reason.lower().replace('_', ' ')})" if reason else ""
        raise SetupError(message + detail) from None


class TlsTransport:
    """Encrypts what is written to a TCP transport, and is that transport in all else.

    The event loop's own TLS would escape the limits on connections: it hides a connection until
    its handshake ends, and the bytes that a client has not read. And it closes only once the client
    agrees, so that an idle one would hold up a shutdown.
    """

    def __init__(self, tcp: Transport, context: ssl.SSLContext) -> None:
        self.tcp = tcp
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tcp, name)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tls.context if name == "sslcontext" else self.tcp.get_extra_info(name, default)

    def decrypt(self, data: bytes) -> bytes:
        """Also advances the handshake. Raises `SSLError` if the client ends or breaks TLS."""
        self._incoming.write(data)
        pieces = []
        try:
            while piece := self._tls.read(_RECORD_BYTES):
                pieces.append(piece)
        except ssl.SSLWantReadError:
            return b"".join(pieces)
        finally:
            self._flush()
        raise ssl.SSLZeroReturnError

    def write(self, data: bytes) -> None:
        if data and not self.tcp.is_closing():
            self._tls.write(data)
            self._flush()

    def writelines(self, pieces: Iterable[bytes]) -> None:
        self.write(b"".join(pieces))

    def close(self) -> None:
        if not self.tcp.is_closing():
            with contextlib.suppress(ssl.SSLError):  # it would wait for the client's reply
                self._tls.unwrap()
            self._flush()
            self.tcp.close()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.tcp.write(self._outgoing.read())
