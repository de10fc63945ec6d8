"""TLS over memory buffers. One system call can then carry many records, and two threads can share a connection."""

import hashlib
import os
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial

from sandboxrun import log
from sandboxrun.fs import durable
from sandboxrun.network.sockets import CHUNK, is_readable_by
lazy from sandboxrun.network.certificates import make_certificate

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_HANDSHAKE_SECONDS = 20.0
_RECORD = 1 << 14
_MAX_KEPT = 1000  # certificates of hosts; under a wildcard, the command can ask for any number
_making = threading.Lock()


class Tls:
    """One end of a TLS connection. It is the client's end if it is given the server's name."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._lock = threading.Lock()
        self.has_ended = False  # the other end has said that it sends no more

    def advance(self, sock: socket.socket, received: bytes) -> bool:
        """Take the handshake as far as these bytes allow, and tell whether it is complete."""
        self._incoming.write(received)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            if reply := self._outgoing.read():
                sock.sendall(reply)
        return True

    def shake_hands(self, sock: socket.socket) -> None:
        deadline, received = time.monotonic() + _HANDSHAKE_SECONDS, b""
        while not self.advance(sock, received):
            if not is_readable_by(sock, deadline):
                raise TimeoutError("the TLS handshake took too long")
            if not (received := sock.recv(CHUNK)):
                raise ConnectionAbortedError("it closed the connection during the TLS handshake")

    def decrypt(self, data: bytes) -> bytes:
        """Return the content of every record that is complete with this data."""
        records: list[bytes] = []
        with self._lock, suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):  # the list keeps what came before that
            self._incoming.write(data)
            records.extend(iter(partial(self._tls.read, _RECORD), b""))
            self.has_ended = True
        return b"".join(records)

    def encrypt(self, data: bytes) -> bytes:
        with self._lock:
            self._tls.write(data)
            return self._outgoing.read()

    def end(self) -> bytes:
        """Return the record that says that we send no more."""
        with self._lock:
            with suppress(ssl.SSLError):  # we do not wait for the other end to say so too
                self._tls.unwrap()
            return self._outgoing.read()


def upstream_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """Trust the system's authorities and the user's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    context.load_default_certs()
    for file in {environ.get(name) for name in _CA_VARIABLES} - {None, ""}:
        with log.best_effort(f"load the certificates in {file}"):  # a failure can only mean less trust
            context.load_verify_locations(cafile=file)
    for folder in filter(None, environ.get("SSL_CERT_DIR", "").split(":")):
        context.load_verify_locations(capath=folder)
    return context


@lru_cache(256)
def context_as(authority: str, host: str) -> ssl.SSLContext:
    """Return a context with our certificate for a host. It is kept, so that a later run need not make it again."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.num_tickets = 0
    path = f"{authority}/{hashlib.sha256(host.encode()).hexdigest()}"
    with _making:
        with suppress(FileNotFoundError, ssl.SSLError):  # a power cut may have left it empty
            context.load_cert_chain(path)
            return context
        durable.replace(path, make_certificate(authority, host), sync=False)
        context.load_cert_chain(path)
        if len(os.listdir(authority)) > _MAX_KEPT:
            os.unlink(path)
    return context
