"""The two ends of an HTTP exchange: the command's connection, whose input is hostile, and the server's."""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

import h11
from msgspec import Struct, field

from sandboxrun.network.channel import Channel
from sandboxrun.network.destinations import cause, malformed, unreachable
from sandboxrun.network.headers import content_length, header_words
from sandboxrun.network.sockets import CHUNK, is_readable_by, ready, shut
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.policy.hosts import Destination

_MAX_HEAD = 64 * 1024
_DOWNLOAD_CHUNK = 512 * 1024
IDLE_SECONDS = 300.0  # between requests; a request that is under way is never cut off
HEAD_SECONDS = 10.0  # from the first byte of a request's head to its last
_LINGER_SECONDS = 1.0
HANG_UP_CHECK_SECONDS = 0.5


class Client:
    def __init__(self, sock: socket.socket) -> None:
        self.sock, self.channel = sock, Channel(sock)
        self.restart(b"")

    def restart(self, received: bytes) -> None:
        """Start to parse HTTP anew from the bytes that were already received, as at the start of a tunnel."""
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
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
            self.channel.send(data)

    def refuse(self, status: int) -> None:
        """Answer with the status alone. If a reply has already begun, leave it visibly unfinished instead."""
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.channel.send(bare_reply(status))

    def finish(self) -> None:
        """Stop sending and discard unread input. Closing on unread bytes sends a reset, which could lose the reply."""
        self.channel.end()
        deadline = time.monotonic() + _LINGER_SECONDS
        with suppress(OSError):  # the command has closed its end already
            while is_readable_by(self.sock, deadline) and self.sock.recv(CHUNK):
                pass

    def _next_event(self, deadline: float | None) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if deadline and not is_readable_by(self.sock, deadline):
                    raise malformed("its head came too slowly", 408)
                # h11 bounds only a head that is unfinished, so a large read could let an oversized one through.
                if (data := self.channel.receive(_MAX_HEAD // 4 if deadline else CHUNK)) is not None:
                    self._http.receive_data(data)
        except h11.RemoteProtocolError as error:
            if self._http.trailing_data[1]:
                raise ConnectionAbortedError from None  # the command hung up, so there is nothing to report
            reason = "its head is too large" if error.error_status_hint == 431 else "it is not valid HTTP/1.1"
            raise malformed(reason, error.error_status_hint) from None
        return event


def _client_parser() -> h11.Connection:
    return h11.Connection(h11.CLIENT, max_incomplete_event_size=4 * _MAX_HEAD)


class Upstream(Struct):
    """The connection to a server."""

    channel: Channel
    to: Destination
    _traffic: TrafficLog
    _client: Client
    _http: h11.Connection = field(default_factory=_client_parser)
    _may_be_stale: bool = False  # it was reused, and the server has sent nothing since
    _method: bytes = b""  # of the latest request
    _head: object = None  # the event with which the reply to the latest request began

    @property
    def sock(self) -> socket.socket:
        return self.channel.sock

    def reuse(self) -> bool:
        """Prepare for another request. Return False if the server has closed or has sent something unasked."""
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
            self._may_be_stale = True
        return self._http.our_state is h11.IDLE and not self.unread() and self._is_quiet()

    def _is_quiet(self) -> bool:
        """Tell whether the server has sent no more than TLS's own messages, such as tickets for resuming."""
        with suppress(OSError):
            while ready(self.sock, timeout=0):
                if self.channel.receive() is not None:
                    return False
            return not (self.channel.tls and self.channel.tls.has_ended)
        return False

    def send_request(self, request: h11.Request, body: Iterator[bytes]) -> h11.Response | h11.InformationalResponse:
        """Send the request, and return the head of the final reply or of a 101 (Switching Protocols)."""
        self._traffic.count(self.to, requests=1, mode="inspected", method=request.method.decode())
        self.sock.settimeout(HANG_UP_CHECK_SECONDS)
        self._head, self._method = None, request.method
        # A server may answer early and stop reading; its answer is still worth having.
        if self._send(request) and all(self._send(h11.Data(data=chunk)) for chunk in body):
            self._send(h11.EndOfMessage())
        while not (head := self._head):
            self._take_head(self._next_event())
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise unreachable(self.to, "it closed the connection without a reply")
        return head

    def body(self) -> Iterator[bytes]:
        if length := self._large_length():
            yield from self._counted_body(length)
            return
        while isinstance(event := self._next_event(), h11.Data):
            yield bytes(event.data)

    def _large_length(self) -> int:
        """Return the stated length of a download that is worth reading without h11, which copies it three times."""
        head = self._head
        if not (isinstance(head, h11.Response) and head.status_code == 200 and self._method == b"GET"):
            return 0
        length = content_length(head)
        return length if length > _DOWNLOAD_CHUNK and not header_words(head, b"transfer-encoding") else 0

    def _counted_body(self, left: int) -> Iterator[bytes]:
        data: bytes | None = self.unread()
        bytes(8 * _DOWNLOAD_CHUNK)  # after freeing this, glibc keeps smaller buffers and need not fault them in anew
        while True:
            if data:
                yield data[:left]
                if (left := left - len(data)) <= 0:
                    break
            with self._explaining_failures():
                if (data := self._receive(_DOWNLOAD_CHUNK)) == b"":
                    raise h11.RemoteProtocolError("cut short")
        if not left and self._http.states[h11.CLIENT] is h11.DONE:  # h11 has missed the body, so it starts anew
            self._http, self._may_be_stale = _client_parser(), True

    def unread(self) -> bytes:
        return self._http.trailing_data[0]

    def _send(self, event: h11.Event) -> bool:
        """Send an event, and tell whether the server still wants more. It may have hung up, or refused the request."""
        data = self._http.send(event) or b""
        self._traffic.count(self.to, sent=len(data))
        rest, poller = memoryview(self.channel.encoded(data)), select.poll()
        poller.register(self.sock, select.POLLOUT | select.POLLIN)
        while rest:
            if poller.poll()[0][1] & select.POLLIN and not self._head:
                self._take_head(self._next_event(waiting=False))
                if self._head and not (isinstance(self._head, h11.Response) and self._head.status_code < 300):
                    return False
                poller.modify(self.sock, select.POLLOUT | (0 if self._head else select.POLLIN))
                continue
            try:
                rest = rest[self.sock.send(rest) :]
            except OSError:
                return False
        return True

    def _take_head(self, event: object) -> None:
        is_interim = isinstance(event, h11.InformationalResponse) and event.status_code != 101
        self._head = None if is_interim or event is h11.NEED_DATA else event

    def _next_event(self, *, waiting: bool = True) -> object:
        with self._explaining_failures():
            while (event := self._http.next_event()) is h11.NEED_DATA and (waiting or ready(self.sock, timeout=0)):
                if (data := self._receive()) is not None:
                    self._http.receive_data(data)
        return event

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, h11.RemoteProtocolError) as error:
            if self._may_be_stale or self._client.has_hung_up():
                # Clients retry when a reused connection closes, and a 502 would prevent that.
                raise ConnectionAbortedError from None
            # h11's text quotes the reply, which could hold a key.
            reason = cause(error) if isinstance(error, OSError) else "its reply is cut short or is not HTTP"
            raise unreachable(self.to, reason) from None

    def _receive(self, size: int = CHUNK) -> bytes | None:
        while True:
            try:
                data = self.channel.receive(size)
            except TimeoutError as error:
                if error.errno:  # ETIMEDOUT from the kernel; our own timeout has no errno
                    raise
                if self._client.has_hung_up():  # pass the hang-up on, so that the server can stop working
                    shut(self.sock, socket.SHUT_WR)
            else:
                self._may_be_stale = self._may_be_stale and not data
                self._traffic.count(self.to, received=len(data or b""))
                return data


def bare_reply(status: int) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
