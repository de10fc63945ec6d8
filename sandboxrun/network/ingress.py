"""The way in: published ports of the host's loopback, whose connections are relayed to the command's servers."""

import errno
import socket
import threading
import time
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from functools import partial

from sandboxrun import log
from sandboxrun.errors import HostError, UsageError
from sandboxrun.linux.loop import Loop
from sandboxrun.network.plan import LOCKDOWN_SECONDS
from sandboxrun.network.sockets import MAX_CONNECTIONS, OpenSockets, relay, shut
from sandboxrun.threads import start_thread

_FIRST_UNPRIVILEGED = 1024
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_CONNECT_SECONDS = 60  # a server whose backlog is full makes us wait
_DRAIN_SECONDS = 0.2

# This yields a new socket, and the address to connect it to, for each place where the server of a port may listen.
type Approaches = Callable[[int], Iterable[tuple[socket.socket, str]]]


def listen_on_host(ports: Iterable[int], own: Container[int], stack: ExitStack) -> list[socket.socket]:
    """Listen on both loopback addresses, as `localhost` may mean either. `own` holds the ports that lead out."""
    listeners = []
    for port in ports:
        problem, advice = f"port {port} cannot be published", "have the server use another port, and publish that"
        if port in own:
            raise UsageError(
                f"{problem}: the run uses it for its proxy, a gateway, or a way to the host's port {port}",
                f"{advice}; or, if `network.forward` or `network.allow` lists {port}, take it out there",
            )
        if port < _FIRST_UNPRIVILEGED:  # even under root, the command has no right to bind it
            raise UsageError(f"{problem}: ports below {_FIRST_UNPRIVILEGED} are privileged", advice)
        for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            try:
                listeners.append(stack.enter_context(socket.create_server((host, port), family=family, backlog=1024)))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    hint = f"stop the program that `ss -ltnp sport = :{port}` shows, or {advice}"
                    raise HostError(f"{problem}: it is in use on this machine", hint) from None
                if family == socket.AF_INET or error.errno not in _NO_IPV6:
                    raise HostError(f"{problem}: {error.strerror}", advice) from None
    return listeners


class Ingress:
    """Relays each connection on a thread of its own. Nothing that the command does can begin one."""

    def __init__(self, approaches: Approaches, lockdown: Callable[[], object], loop: Loop) -> None:
        self._approaches, self._lockdown, self._loop = approaches, lockdown, loop
        self._sockets = OpenSockets()
        self._threads: list[threading.Thread] = []

    def serve(self, listeners: Iterable[socket.socket]) -> None:
        for listener in listeners:
            listener.setblocking(False)
            self._loop.on_readable(listener.fileno(), partial(self._accept, listener))
        self._loop.every(LOCKDOWN_SECONDS, self._cut_if_locked_down, slowdown=1)

    def close(self) -> None:
        """Cut every connection, after a moment in which a server's last answer can still pass."""
        self._join()
        self._sockets.cut()
        self._join()

    def _join(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _cut_if_locked_down(self) -> None:
        if any(thread.is_alive() for thread in self._threads) and self._lockdown() is not None:
            cut, self._sockets = self._sockets, OpenSockets()  # the new ones are for when lockdown has ended
            cut.cut()

    def _accept(self, listener: socket.socket) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        with log.best_effort("accept a connection", OSError, RuntimeError), ExitStack() as stack:
            client = self._sockets.adopt(listener.accept()[0])
            stack.callback(self._sockets.release, client)
            if len(self._threads) >= MAX_CONNECTIONS:
                raise ConnectionRefusedError(f"{MAX_CONNECTIONS} are open already")
            self._threads.append(start_thread("published port", partial(self._handle, client, self._sockets)))
            stack.pop_all()

    def _handle(self, client: socket.socket, sockets: OpenSockets) -> None:
        with log.best_effort("relay to a server inside", OSError, RuntimeError), ExitStack() as stack:
            stack.callback(sockets.release, client)
            stack.callback(shut, client)  # a forked helper may hold a copy, which would keep it open
            if self._lockdown() is not None:
                return
            client.settimeout(None)
            port = client.getsockname()[1]
            for server, host in self._approaches(port):
                stack.callback(sockets.release, sockets.adopt(server))
                server.settimeout(_CONNECT_SECONDS)
                # Where nothing listens, a socket that is given the same port as its own connects to itself.
                if server.connect_ex((host, port)) == 0 and server.getsockname() != server.getpeername():
                    relay(client, server, lambda sent, received: None)
                    return
