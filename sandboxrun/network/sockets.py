"""Every open socket of a run, so that one call can cut them all."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sandboxrun.threads import start_thread

CHUNK = 256 * 1024

Wrapped = TypeVar("Wrapped", bound=socket.socket)


class OpenSockets:
    """Only the thread that uses a socket closes it. Others shut it down, which wakes that thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # or a cut could land on a descriptor that was closed and reused
        self._open: set[socket.socket] = set()
        self._cut = False

    def adopt(self, sock: socket.socket) -> socket.socket:
        with self._lock:
            if self._cut:
                sock.close()
                raise ConnectionAbortedError("the run has ended")
            self._open.add(sock)
        with suppress(OSError):  # a Unix socket has no such option
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def wrap(self, sock: socket.socket, wrapper: Callable[[socket.socket], Wrapped]) -> Wrapped:
        """Hand a socket's descriptor to a new object, as TLS does."""
        with self._lock:
            wrapped = wrapper(sock)
            self._open.discard(sock)
            self._open.add(wrapped)
        return wrapped

    def release(self, sock: socket.socket) -> None:
        with self._lock:
            self._open.discard(sock)
            sock.close()

    def cut(self) -> None:
        with self._lock:
            self._cut = True
            for sock in self._open:
                shut(sock)


def shut(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):
        socket.socket.shutdown(sock, how)  # SSLSocket's own method would drop TLS under the thread that uses it


def ready(*socks: socket.socket, timeout: float | None, event: int = select.POLLIN) -> list[socket.socket]:
    poller = select.poll()
    for sock in socks:
        poller.register(sock, event)
    woken = dict(poller.poll(None if timeout is None else max(timeout, 0) * 1000))
    return [sock for sock in socks if sock.fileno() in woken]


def splice(client: socket.socket, upstream: socket.socket, count: Callable[[int, int], None]) -> None:
    """Carry bytes both ways until both sides have finished. `count` takes the bytes sent and received."""
    upstream.settimeout(None)
    back = start_thread("tunnel", lambda: _pump(upstream, client, lambda size: count(0, size)))
    _pump(client, upstream, lambda size: count(size, 0))
    back.join()


def _pump(source: socket.socket, sink: socket.socket, count: Callable[[int], None]) -> None:
    try:
        while data := source.recv(CHUNK):
            count(len(data))
            sink.sendall(data)
    except OSError:
        shut(source, socket.SHUT_RD)
    shut(sink, socket.SHUT_WR)
