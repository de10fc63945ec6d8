"""Tracking a run's open sockets so that one call can cut them all, waiting on sockets, and relaying between them."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandboxrun.threads import start_thread

CHUNK = 124 * 1024  # a larger buffer would come from mmap, with a page fault for each page
MAX_CONNECTIONS = 400  # two descriptors each, which leaves some free under the usual limit of 1,024


class OpenSockets:
    """A run's open sockets. Only the thread that uses one closes it; others shut it down, which wakes that thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # keeps `cut` from a descriptor that was closed and reused
        self._open: set[socket.socket] = set()
        self._is_cut = False

    def adopt(self, sock: socket.socket) -> socket.socket:
        with self._lock:
            if self._is_cut:
                sock.close()
                raise ConnectionAbortedError("the run has ended")
            self._open.add(sock)
        with suppress(OSError):  # a Unix socket has no such option
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def release(self, sock: socket.socket) -> None:
        with self._lock:
            self._open.discard(sock)
            sock.close()

    def cut(self) -> None:
        with self._lock:
            self._is_cut = True
            for sock in self._open:
                shut(sock)


def shut(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):  # the socket is not connected, or is closed already
        sock.shutdown(how)


def ready(*socks: socket.socket, timeout: float | None, event: int = select.POLLIN) -> list[socket.socket]:
    poller = select.poll()
    for sock in socks:
        poller.register(sock, event)
    woken = dict(poller.poll(None if timeout is None else max(timeout, 0) * 1000))
    return [sock for sock in socks if sock.fileno() in woken]


def is_readable_by(sock: socket.socket, deadline: float) -> bool:
    left = deadline - time.monotonic()
    return left > 0 and bool(ready(sock, timeout=left))


def relay(client: socket.socket, upstream: socket.socket, count: Callable[[int, int], None]) -> None:
    """Copy bytes both ways until both sides have finished. `count` is called with the bytes sent and received."""
    upstream.settimeout(None)
    back = start_thread("tunnel", lambda: _copy(upstream, client, lambda size: count(0, size)))
    _copy(client, upstream, lambda size: count(size, 0))
    back.join()


def _copy(source: socket.socket, sink: socket.socket, count: Callable[[int], None]) -> None:
    try:
        while data := source.recv(CHUNK):
            count(len(data))
            sink.sendall(data)
    except OSError:
        shut(source, socket.SHUT_RD)
    shut(sink, socket.SHUT_WR)
