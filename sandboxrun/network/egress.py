"""The sandbox's only way out: takes accepted connections, and accounts for them."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandboxrun.judge.findings import Finding
from sandboxrun.network.client import bare_reply
from sandboxrun.network.dial import Connect, Dialler, Resolve, resolve_name
from sandboxrun.network.guard import Guard
from sandboxrun.network.ledger import Ledger
from sandboxrun.network.plan import Contact, NetworkPlan
from sandboxrun.network.refusal import Refusal
from sandboxrun.network.session import Session
from sandboxrun.network.sockets import Sockets

MAX_CONNECTIONS = 400  # two descriptors each, which leaves the run some under the usual limit of 1,024
CLOSE_SECONDS = 1.0


class Egress:
    """`notify` is called from the connections' threads, perhaps from several at once."""

    def __init__(
        self,
        plan: NetworkPlan,
        notify: Callable[[Finding], None],
        *,
        resolve: Resolve = resolve_name,
        connect: Connect = socket.socket.connect,
    ) -> None:
        self._plan = plan
        self._ledger = Ledger(notify, plan.quiet)
        self._guard = Guard(plan, self._ledger)
        self._sessions: set[Session] = set()
        self._sockets = Sockets()
        self._dialler = Dialler(plan, self._sockets, resolve, connect)
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def serve(self, connection: socket.socket, port: int) -> None:
        """Take over a connection that came to `port` inside the sandbox. Returns at once."""
        try:
            self._sockets.adopt(connection)
        except OSError:  # after close()
            return
        if not self._start(connection, port):
            self._ledger.refuse(Refusal(503, f"refused a connection: too many are open (at most {MAX_CONNECTIONS})"))
            if port not in self._plan.forwards:
                with suppress(OSError):
                    connection.send(bare_reply(503), socket.MSG_DONTWAIT)
            self._sockets.release(connection)

    def cut_locked_out(self) -> None:
        for session in list(self._sessions):
            session.cut_if_locked_out()

    def close(self) -> tuple[Contact, ...]:
        """Cut every connection. Only a thread inside the system's resolver can outlast this; it then dials nothing."""
        self._ledger.silence()
        self._sockets.cut()
        deadline = time.monotonic() + CLOSE_SECONDS
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(0.05)
                if thread.is_alive():
                    self._sockets.cut()  # a socket that had not begun to connect missed the first cut
        return self._ledger.contacts()

    def _start(self, connection: socket.socket, port: int) -> bool:
        with self._lock:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) >= MAX_CONNECTIONS:
                return False
            thread = threading.Thread(target=self._handle, args=(connection, port), name="egress", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system has no thread to spare
                return False
            self._threads.append(thread)
        return True

    def _handle(self, connection: socket.socket, port: int) -> None:
        session = Session(connection, self._plan, self._dialler, self._sockets, self._ledger, self._guard)
        self._sessions.add(session)
        try:
            connection.settimeout(None)
            session.run(port)
        except Exception as error:  # no traceback: it would land in the command's terminal, and could quote a key
            self._ledger.refuse(Refusal(500, f"dropped a connection after an internal {type(error).__name__}"))
        finally:
            self._sessions.discard(session)
            self._sockets.release(connection)
