"""The sandbox's only way out, which serves each accepted connection on a thread of its own."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import h11

from sandboxrun import log
from sandboxrun.errors import SandboxrunError
from sandboxrun.judge.findings import Finding
from sandboxrun.network.connections import Client, bare_reply
from sandboxrun.network.destinations import Refusal
from sandboxrun.network.dial import Connect, Dialer, Resolve, resolve_name
from sandboxrun.network.guard import Guard
from sandboxrun.network.plan import Contact, NetworkPlan
from sandboxrun.network.session import Session
from sandboxrun.network.sockets import MAX_CONNECTIONS, OpenSockets
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.network.usage import Meter
from sandboxrun.threads import start_thread

_CLOSE_SECONDS = 1.0


class Egress:
    """The proxy and gateways of one run. `notify` is called from the connections' threads, perhaps several at once."""

    def __init__(
        self,
        plan: NetworkPlan,
        notify: Callable[[Finding], None],
        *,
        resolve: Resolve = resolve_name,
        connect: Connect = socket.socket.connect,
    ) -> None:
        self._plan = plan
        self._traffic = TrafficLog(notify, plan.quiet)
        self._guard = Guard(plan, self._traffic)
        self.meter = Meter(plan.guard)
        self._sessions: set[Session] = set()
        self._sockets = OpenSockets()
        self._dialer = Dialer(plan, self._sockets, resolve, connect)
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def serve(self, connection: socket.socket, port: int) -> None:
        """Take over a connection that came to `port` inside the sandbox, and return at once."""
        try:
            self._sockets.adopt(connection)
        except OSError:  # the run has ended
            return
        if not self._start(connection, port):
            message = f"refused a connection: too many are open (at most {MAX_CONNECTIONS})"
            self._traffic.refuse(Refusal(503, message))
            if port not in self._plan.forwards:
                with suppress(OSError):  # the command has hung up, or is not reading
                    connection.send(bare_reply(503), socket.MSG_DONTWAIT)
            self._sockets.release(connection)

    def cut_locked_out(self) -> None:
        for session in list(self._sessions):
            session.cut_if_locked_out()

    def close(self) -> tuple[Contact, ...]:
        """Cut every connection. Only a thread that is resolving a name can outlast this, and it then dials nothing."""
        self._traffic.silence()
        self._sockets.cut()
        deadline = time.monotonic() + _CLOSE_SECONDS
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(0.05)
                if thread.is_alive():
                    self._sockets.cut()  # a socket that had not begun to connect missed the first cut
        return self._traffic.contacts()

    def _start(self, connection: socket.socket, port: int) -> bool:
        with self._lock:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) >= MAX_CONNECTIONS:
                return False
            try:
                self._threads.append(start_thread("connection", lambda: self._handle(connection, port)))
            except RuntimeError:  # the system has no thread to spare
                return False
        return True

    def _handle(self, connection: socket.socket, port: int) -> None:
        with log.best_effort("read the user's grants", OSError, SandboxrunError):
            self._plan = self._plan.refreshed()
        shared = self._dialer, self._sockets, self._traffic, self._guard, self.meter
        session = Session(Client(connection), self._plan, *shared)
        self._sessions.add(session)
        try:
            connection.settimeout(None)
            session.run(port)
        except h11.ProtocolError:  # its text could quote a key
            self._traffic.refuse(Refusal(500, "dropped a connection whose messages cannot be relayed as HTTP"))
        finally:
            self._sessions.discard(session)
            self._sockets.release(connection)
