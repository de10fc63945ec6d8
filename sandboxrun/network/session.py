"""Serving one connection from the sandbox, from its first byte to its last."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import h11
from msgspec import Struct

from sandboxrun.network import destinations, rewriting, targets
from sandboxrun.network.bodies import TooLarge
from sandboxrun.network.channel import Channel
from sandboxrun.network.connections import HEAD_SECONDS, IDLE_SECONDS, Client, Upstream
from sandboxrun.network.destinations import Permit, Refusal, denied, gateway_at, malformed, unreachable
from sandboxrun.network.dial import Dialer, parent_proxy
from sandboxrun.network.guard import Guard
from sandboxrun.network.headers import is_websocket
from sandboxrun.network.masking import mask, spellings_to_mask
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.network.signing import Head, send_signed
from sandboxrun.network.sockets import OpenSockets, is_readable_by, ready, relay, shut
from sandboxrun.network.targets import Declined, Target
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.network.tunnels import MAX_START_BYTES, TunnelStart, read_tunnel_start
from sandboxrun.network.usage import Meter
from sandboxrun.policy.hosts import Destination
lazy from sandboxrun.network.tls import Tls, context_as
lazy from sandboxrun.network.websocket import MAX_MESSAGE, relay_messages

UNDECIDED_SECONDS = 1.0  # how long to wait on bytes that may be the start of HTTP, where any protocol is allowed


class Session(Struct, eq=False):
    _client: Client
    _plan: NetworkPlan
    _dialer: Dialer
    _sockets: OpenSockets
    _traffic: TrafficLog
    _guard: Guard
    _meter: Meter
    _to: Destination | None = None
    _upstream: Upstream | None = None
    _reuse_key: object = None  # the upstream is reused for as long as requests have this key

    def run(self, port: int) -> None:
        try:
            with suppress(OSError):  # the command hung up, or the run ended
                self._serve(port)
        finally:
            self._drop_upstream()
        self._client.finish()

    def cut_if_locked_out(self) -> None:
        """Shut the connection down if lockdown forbids its destination. Another thread calls this."""
        if self._to and self._plan.guard.is_locked_out(self._to):
            shut(self._client.sock)
            if upstream := self._upstream:
                shut(upstream.sock)

    def _serve(self, port: int) -> None:
        here = Destination("127.0.0.1", port)
        try:
            if port == self._plan.proxy_port:
                self._serve_proxy()
            elif gateway := gateway_at(self._plan, here):
                self._serve_http(partial(targets.gateway_target, self._plan, gateway))
            elif port in self._plan.forwards:
                self._serve_forward(Permit(Destination("localhost", port), any_address=True, any_protocol=True))
            elif port in self._plan.local:
                self._serve_tunnel(Destination(self._plan.local[port], port), None)
        except Declined as declined:
            self._client.refuse(declined.status)
        except Refusal as refusal:
            self._traffic.refuse(refusal)
            self._guard.count_refusal(refusal)
            if port not in self._plan.forwards:  # a forwarded port may not speak HTTP
                self._client.refuse(refusal.status)

    def _serve_proxy(self) -> None:
        while request := self._client.next_request():
            if request.method == b"CONNECT":
                self._serve_connect(targets.connect_destination(request))
                return
            self._exchange(targets.proxy_target(self._plan, request), request)

    def _serve_http(self, target_of: Callable[[h11.Request], Target]) -> None:
        while request := self._client.next_request():
            self._exchange(target_of(request), request)

    def _serve_forward(self, permit: Permit) -> None:
        self._guard.check_connection(permit.to)
        self._to = permit.to
        upstream = self._set_upstream(self._dialer.dial(permit, None, tunnel=True), permit.to, None)
        self._traffic.count(permit.to, requests=1)
        self._relay(upstream, b"")

    def _exchange(self, target: Target, asked: h11.Request) -> None:
        request = rewriting.outbound(target, asked)
        if answer := next((key.answer for key in target.keys if key.answer), None):
            self._answer(answer)  # nothing leaves, so there is nothing to guard
            return
        request_body = self._guard.outbound(target, asked, self._client.body())
        if target.has_turns:
            self._meter.check(target.url.to)
            request, request_body = self._meter.asking_for_usage(target.url.to, request, request_body)
        head = send_signed(self._plan, target, request, request_body, partial(self._send, target))
        upstream = self._upstream
        assert upstream
        if isinstance(head, h11.InformationalResponse):  # h11 accepts 101 only if the request kept its Upgrade header
            self._switch_protocol(target, request, head, upstream)
            return
        reply, body = rewriting.inbound(target, head, upstream.body())
        if target.has_turns:
            body = self._meter.counting(request, reply, body)
        self._reply(reply, self._guard.inbound(target, reply, body))

    def _send(self, target: Target, request: h11.Request, body: rewriting.Body) -> Head:
        return self._upstream_for(target).send_request(request, body)

    def _answer(self, answer: bytes) -> None:
        for _ in self._client.body():
            pass
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(answer)))]
        self._reply(h11.Response(status_code=200, reason="OK", headers=headers), iter([answer]))

    def _reply(self, reply: h11.Response, body: rewriting.Body) -> None:
        self._client.send(reply)
        for chunk in body:
            self._client.send(h11.Data(data=chunk))
        self._client.send(h11.EndOfMessage())

    def _upstream_for(self, target: Target) -> Upstream:
        url, upstream = target.url, self._upstream
        self._to, key = url.to, (url.to, url.tls, target.plain_proxy)
        if not (upstream and self._reuse_key == key and upstream.reuse()):
            sock = self._dialer.dial(target.permit, target.proxy, tunnel=not target.plain_proxy)
            upstream = self._set_upstream(sock, url.to, key)
            upstream.channel.tls = self._dialer.start_tls(sock, url.to) if url.tls else None
        return upstream

    def _switch_protocol(
        self, target: Target, request: h11.Request, head: h11.InformationalResponse, upstream: Upstream
    ) -> None:
        to, hidden = target.url.to, spellings_to_mask(target.hidden)
        self._client.send(rewriting.switched(head, hidden))
        if not is_websocket(request):
            self._client.sock.sendall(upstream.unread())
            self._relay(upstream, self._client.unread())
            return

        def outgoing(message: bytes) -> bytes:
            self._guard.check_message(target, message, is_outbound=True)
            self._traffic.count(to, sent=len(message))
            return message

        def incoming(message: bytes) -> bytes:
            self._guard.check_message(target, message, is_outbound=False)
            self._traffic.count(to, received=len(message))
            return mask(message, hidden)

        received = self._client.unread(), upstream.unread()
        try:
            relay_messages(self._client.channel, upstream.channel, received, outgoing, incoming)
        except TooLarge:
            raise Refusal(413, f"closed a WebSocket to {to}: a message is over {MAX_MESSAGE >> 20} MiB", to) from None

    def _serve_connect(self, to: Destination) -> None:
        if any(self._client.body()):
            raise malformed("CONNECT has a body")
        established = h11.Response(status_code=200, reason="Connection established", headers=[])
        if gateway := gateway_at(self._plan, to):
            self._client.send(established)
            self._client.restart(self._client.unread())
            self._serve_http(partial(targets.gateway_target, self._plan, gateway))
        else:
            self._serve_tunnel(to, established)

    def _serve_tunnel(self, to: Destination, established: h11.Response | None) -> None:
        """Open a tunnel and check what it carries. `established` is the reply to CONNECT, if the client sent one."""
        permit = destinations.admit_destination(self._plan, to)
        self._guard.check_connection(to)
        self._to = to
        proxy = parent_proxy(self._plan.environ, to, plain_http=False)
        upstream = self._set_upstream(self._dialer.dial(permit, proxy, tunnel=True), to, (to, False, None))
        self._traffic.count(to)
        if established:
            self._client.send(established)
        start, received = self._read_tunnel_start(permit, upstream)
        if start.protocol == "http":
            self._guard.uncount_connection()
            self._client.restart(received)
            self._serve_http(partial(targets.tunnel_target, self._plan, permit, proxy, False))
            return
        if start.protocol == "tls":
            destinations.check_server_name(permit, start.server_name)
        else:
            destinations.check_other_protocol(self._plan, permit)
        if permit.is_opaque:
            self._traffic.count(to, requests=1)
            self._relay(upstream, received)
        elif self._open_tls(upstream, received):
            self._guard.uncount_connection()
            self._serve_http(partial(targets.tunnel_target, self._plan, permit, proxy, True))
            if not self._traffic.has_requests(to):  # some clients look at the certificate only after the handshake
                self._report_untrusted(to)

    def _open_tls(self, upstream: Upstream, hello: bytes) -> bool:
        """Answer the client's TLS in the host's name, and begin our own. Tell whether the client has accepted ours."""
        to, failure = upstream.to, None
        try:
            tls = Tls(context_as(self._plan.authority, to.host))
        except (OSError, ValueError) as error:
            raise unreachable(to, f"no certificate can be made ({error}); delete {self._plan.authority}") from None
        try:
            tls.advance(self._client.sock, hello)
            try:  # meanwhile the client checks our certificate
                upstream.channel.tls, self._reuse_key = self._dialer.start_tls(upstream.sock, to), (to, True, None)
            except Refusal as refusal:
                failure = refusal  # the client can be told only once its own handshake is complete
            tls.shake_hands(self._client.sock)
            self._client.restart(tls.decrypt(b""))
        except OSError:
            self._report_untrusted(to)
            return False
        self._client.channel.tls = tls
        if failure:
            raise failure
        return True

    def _report_untrusted(self, to: Destination) -> None:
        self._traffic.report("network.opaque", to, destinations.untrusted(self._plan, to))

    def _read_tunnel_start(self, permit: Permit, upstream: Upstream) -> tuple[TunnelStart, bytes]:
        """Read until the first bytes show what the tunnel carries. Nothing goes to the server before that."""
        client, received = self._client.sock, self._client.unread()
        if not received:
            if permit.any_protocol and client not in ready(client, upstream.sock, timeout=None):
                return TunnelStart("other"), b""  # the server speaks first, as with ssh and most databases
            if not ready(client, timeout=IDLE_SECONDS) or not (received := client.recv(MAX_START_BYTES)):
                raise ConnectionAbortedError
        may_be_other = permit.any_protocol and received[:1].isalpha()
        deadline = time.monotonic() + (UNDECIDED_SECONDS if may_be_other else HEAD_SECONDS)
        try:
            while (start := read_tunnel_start(received)) is None:
                if not (is_readable_by(client, deadline) and (more := client.recv(MAX_START_BYTES))):
                    if received.startswith(b"\x16\x03"):
                        raise ValueError("its hello is cut short")
                    return TunnelStart("other"), received
                received += more
        except ValueError as error:
            raise denied(permit.to, f"its tunnel carries TLS, but {error}") from None
        return start, received

    def _relay(self, upstream: Upstream, received: bytes) -> None:
        self._traffic.count(upstream.to, sent=len(received), mode="opaque")
        upstream.sock.sendall(received)
        relay(self._client.sock, upstream.sock, partial(self._traffic.count, upstream.to))

    def _set_upstream(self, sock: socket.socket, to: Destination, reuse_key: object) -> Upstream:
        self._drop_upstream()
        self._upstream = Upstream(Channel(sock), to, self._traffic, self._client)
        self._reuse_key = reuse_key
        return self._upstream

    def _drop_upstream(self) -> None:
        if self._upstream:
            self._sockets.release(self._upstream.sock)
            self._upstream = None
