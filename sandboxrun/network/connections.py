"""The two sides of an HTTP exchange: the command's, where everything is hostile, and the server's."""

import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus

import h11

from sandboxrun.network.destinations import cause, malformed, unreachable
from sandboxrun.network.sockets import CHUNK, ready, shut
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.policy.hosts import Destination

MAX_HEAD = 64 * 1024
IDLE_SECONDS = 300.0  # between requests; one that is under way is never cut off
HEAD_SECONDS = 10.0  # from the first byte of a request's head to its last
LINGER_SECONDS = 1.0
HANG_UP_CHECK_SECONDS = 0.5


class Client:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.restart(b"")

    def restart(self, received: bytes) -> None:
        """Read HTTP afresh, as inside a tunnel."""
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        if received:
            self._http.receive_data(received)

    def next_request(self) -> h11.Request | None:
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE or not (self.unread() or ready(self.sock, timeout=IDLE_SECONDS)):
            return None
        event = self._next_event(time.monotonic() + HEAD_SECONDS)
        return event if isinstance(event, h11.Request) else None

    def body(self) -> Iterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            self.send(h11.InformationalResponse(status_code=100, reason="Continue", headers=[]))
        while isinstance(event := self._next_event(None), h11.Data):
            yield bytes(event.data)

    def unread(self) -> bytes:
        return self._http.trailing_data[0]

    def has_hung_up(self) -> bool:
        return bool(ready(self.sock, timeout=0, event=select.POLLRDHUP))

    def send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            self.sock.sendall(data)

    def refuse(self, status: int) -> None:
        """Answer with the bare status, unless a reply has begun: that one is left visibly unfinished."""
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.sock.sendall(bare_reply(status))

    def finish(self) -> None:
        """Closing on unread bytes would reset the connection, and could cost the command its reply."""
        shut(self.sock, socket.SHUT_WR)
        deadline = time.monotonic() + LINGER_SECONDS
        with suppress(OSError):
            while (left := deadline - time.monotonic()) > 0 and ready(self.sock, timeout=left):
                if not self.sock.recv(CHUNK):
                    break

    def _next_event(self, deadline: float | None) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if deadline and not ((left := deadline - time.monotonic()) > 0 and ready(self.sock, timeout=left)):
                    raise malformed("its head came too slowly", 408)
                # h11 bounds only a head that is unfinished, so one read must not hold a much larger one.
                self._http.receive_data(self.sock.recv(MAX_HEAD // 4 if deadline else CHUNK))
        except h11.RemoteProtocolError as error:
            if self._http.trailing_data[1]:
                raise ConnectionAbortedError from None  # it gave up half way, which is nobody's fault
            reason = "its head is too large" if error.error_status_hint == 431 else "it is not valid HTTP/1.1"
            raise malformed(reason, error.error_status_hint) from None
        return event


def bare_reply(status: int) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()


class Upstream:
    def __init__(
        self, sock: socket.socket, to: Destination, traffic_log: TrafficLog, abandoned: Callable[[], bool]
    ) -> None:
        self.sock = sock
        self._to = to
        self._traffic_log = traffic_log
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
        self._traffic_log.count(self._to, requests=1)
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
        self._traffic_log.count(self._to, sent=len(data))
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
                self._traffic_log.count(self._to, received=len(data))
                return data
