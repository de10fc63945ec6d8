"""The server's side of an HTTP connection."""

import socket
from collections.abc import Callable, Iterator

import h11

from sandboxrun.network.ledger import Ledger
from sandboxrun.network.refusal import cause, unreachable
from sandboxrun.network.sockets import CHUNK, ready, shut
from sandboxrun.policy.hosts import Destination

HANG_UP_CHECK_SECONDS = 0.5


class Upstream:
    def __init__(self, sock: socket.socket, to: Destination, ledger: Ledger, abandoned: Callable[[], bool]) -> None:
        self.sock = sock
        self._to = to
        self._ledger = ledger
        self._abandoned = abandoned
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=CHUNK)
        self._unproven = False  # kept from an earlier request, and silent since

    def reuse(self) -> bool:
        """Get ready for another request, if the server has neither closed nor spoken out of turn."""
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
            self._unproven = True
        return self._http.our_state is h11.IDLE and not self.unread() and not ready(self.sock, timeout=0)

    def ask(self, request: h11.Request, body: Iterator[bytes]) -> h11.Response | h11.InformationalResponse:
        """The head of the reply: a final one, or 101."""
        self._ledger.count(self._to, requests=1)
        self.sock.settimeout(None)
        # A server may answer early and stop reading; its answer is still worth having.
        if self._send(request) and all(self._send(h11.Data(data=chunk)) for chunk in body):
            self._send(h11.EndOfMessage())
        self.sock.settimeout(HANG_UP_CHECK_SECONDS)
        while isinstance(head := self._next_event(), h11.InformationalResponse) and head.status_code != 101:
            pass
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise unreachable(self._to, "it closed the connection without a reply")
        return head

    def body(self) -> Iterator[bytes]:
        while isinstance(event := self._next_event(), h11.Data):
            yield bytes(event.data)

    def unread(self) -> bytes:
        return self._http.trailing_data[0]

    def _send(self, event: h11.Event) -> bool:
        data = self._http.send(event) or b""
        self._ledger.count(self._to, sent=len(data))
        try:
            self.sock.sendall(data)
        except OSError:
            return False
        return True

    def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(self._receive())
        except (OSError, h11.RemoteProtocolError) as error:
            if self._unproven or self._abandoned():
                # A kept connection that closes is retried by clients, which a 502 would prevent.
                raise ConnectionAbortedError from None
            # h11's text quotes the reply, which could hold a key.
            reason = cause(error) if isinstance(error, OSError) else "its reply is cut short or is not HTTP"
            raise unreachable(self._to, reason) from None
        return event

    def _receive(self) -> bytes:
        while True:
            try:
                data = self.sock.recv(CHUNK)
            except TimeoutError as error:
                if error.errno:  # the kernel's, not our own check's
                    raise
                if self._abandoned():  # pass that on, so that the server can stop working
                    shut(self.sock, socket.SHUT_WR)
            else:
                self._unproven = self._unproven and not data
                self._ledger.count(self._to, received=len(data))
                return data
