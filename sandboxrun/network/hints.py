"""Telling the user how to reach a server that listens inside on a port that is not published."""

import time
from collections.abc import Callable

from msgspec import Struct

from sandboxrun import log
from sandboxrun.judge.findings import Finding
from sandboxrun.linux.loop import Loop
from sandboxrun.linux.mounts import TcpServer
from sandboxrun.policy.hosts import bracketed

MAX_HINTS = 3
_CHOSEN_PORTS = range(1024, 32768)  # the kernel hands out those above, as it does to the servers of a test suite
_LOOK_SECONDS = 1
_SLOWDOWN = 400  # a look costs more on a machine with much memory, and may take only this fraction of a core


class ServerWatch(Struct):
    """Reports each server that is found by two looks in a row."""

    _find: Callable[[], set[TcpServer]]
    _known: set[int]  # the ports that need no hint, or have had theirs
    _is_on_host: bool  # whether the servers listen on the host's own loopback
    _loop: Loop
    _report: Callable[[Finding], None]
    _previous: set[TcpServer] = set()
    _hints: int = 0

    def look(self) -> None:
        began, found = time.thread_time(), set()
        with log.best_effort("look for servers"):
            found = self._find()
        rest = max(_LOOK_SECONDS, _SLOWDOWN * (time.thread_time() - began))
        for server in sorted(found & self._previous):
            if server.port in _CHOSEN_PORTS and server.port not in self._known:
                self._report(Finding("network.publish", "warn", self._hint(server)))
                self._known.add(server.port)
                self._hints += 1
                if self._hints == MAX_HINTS:
                    return
        self._previous = found
        self._loop.after(rest, self.look)

    def _hint(self, server: TcpServer) -> str:
        port = server.port
        if self._is_on_host:
            return f"a server inside answers at {bracketed(server.host)}:{port} on this machine"
        return (
            f"a server inside listens on port {port}; to reach it at localhost:{port}, "
            f"run with --publish {port}, or add {port} to `network.publish` in the policy"
        )
