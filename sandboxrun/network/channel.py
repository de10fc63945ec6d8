"""One end of a connection, with or without TLS."""

from __future__ import annotations  # or msgspec would load the lazy imports that fields are typed with

import socket
from contextlib import suppress

from msgspec import Struct

from sandboxrun.network.sockets import CHUNK, shut
lazy from sandboxrun.network.tls import Tls


class Channel(Struct):
    """A connected socket, with or without TLS."""

    sock: socket.socket
    tls: Tls | None = None

    def receive(self, size: int = CHUNK) -> bytes | None:
        """Read once. Return None if that brought no whole record of TLS, and no bytes at the end."""
        if not (tls := self.tls):
            return self.sock.recv(size)
        if tls.has_ended or not (data := self.sock.recv(size)):
            return b""
        return tls.decrypt(data) or (b"" if tls.has_ended else None)

    def encoded(self, data: bytes) -> bytes:
        return self.tls.encrypt(data) if self.tls and data else data

    def send(self, data: bytes) -> None:
        self.sock.sendall(self.encoded(data))

    def end(self) -> None:
        if self.tls:
            with suppress(OSError):  # the other end has gone, or is not reading
                self.sock.send(self.tls.end(), socket.MSG_DONTWAIT)
        shut(self.sock, socket.SHUT_WR)
