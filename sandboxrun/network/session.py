"""One connection from the sandbox, from its first byte to its last."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import h11

from sandboxrun.network import rewriting
from sandboxrun.network.connections import HEAD_SECONDS, IDLE_SECONDS, Client, Upstream
from sandboxrun.network.destinations import (
    Permit,
    Refusal,
    admit_destination,
    check_other_protocol,
    check_server_name,
    denied,
    malformed,
    route_at,
)
from sandboxrun.network.dial import Dialer, parent_proxy
from sandboxrun.network.guard import Guard
from sandboxrun.network.plan import NetworkPlan, Route
from sandboxrun.network.sockets import OpenSockets, ready, shut, splice
from sandboxrun.network.targets import (
    MAX_START_BYTES,
    Target,
    TunnelStart,
    connect_destination,
    gateway_target,
    proxy_target,
    read_tunnel_start,
    tunnel_target,
)
from sandboxrun.network.traffic_log import TrafficLog
from sandboxrun.policy.hosts import Destination

UNDECIDED_SECONDS = 1.0  # where any protocol may pass, how long its first bytes may look like the start of HTTP


class Session:
    def __init__(
        self,
        sock: socket.socket,
        plan: NetworkPlan,
        dialer: Dialer,
        sockets: OpenSockets,
        traffic_log: TrafficLog,
        guard: Guard,
    ):
        self._client = Client(sock)
        self._plan = plan
        self._dialer = dialer
        self._sockets = sockets
        self._traffic_log = traffic_log
        self._guard = guard
        self._to: Destination | None = None
        self._upstream: Upstream | None = None  # kept for as long as requests go to the same place
        self._place: object = None

    def run(self, port: int) -> None:
        try:
            with suppress(OSError):  # the command hung up, or the run ended
                self._serve(port)
        finally:
            self._drop_upstream()
        self._client.finish()

    def cut_if_locked_out(self) -> None:
        """From another thread."""
        if self._to and self._guard.is_locked_out(self._to):
            shut(self._client.sock)
            if upstream := self._upstream:
                shut(upstream.sock)

    def _serve(self, port: int) -> None:
        here = Destination("127.0.0.1", port)
        try:
            if port == self._plan.proxy_port:
                self._serve_proxy()
            elif route := route_at(self._plan, here):
                self._serve_gateway(route)
            elif port in self._plan.forwards:
                self._forward(Permit(Destination("localhost", port), any_address=True, any_protocol=True))
            elif port in self._plan.local:
                self._carry(Destination(self._plan.local[port], port), None)
        except Refusal as refusal:
            self._traffic_log.refuse(refusal)
            self._guard.refused(refusal)
            if port not in self._plan.forwards:  # whose protocol is unknown
                self._client.refuse(refusal.status)

    def _serve_proxy(self) -> None:
        while request := self._client.next_request():
            if request.method == b"CONNECT":
                self._tunnel(connect_destination(request))
                return
            self._exchange(proxy_target(self._plan, request), request)

    def _serve_gateway(self, route: Route) -> None:
        self._serve_http(partial(gateway_target, self._plan, route))

    def _serve_http(self, aim: Callable[[h11.Request], Target]) -> None:
        while request := self._client.next_request():
            self._exchange(aim(request), request)

    def _forward(self, permit: Permit) -> None:
        self._guard.connection(permit.to)
        self._to = permit.to
        upstream = self._keep(self._dialer.dial(permit, None, tunnel=True), permit.to, None)
        self._traffic_log.count(permit.to, requests=1)
        self._splice(upstream, permit.to, b"")

    def _exchange(self, target: Target, asked: h11.Request) -> None:
        request, request_body = rewriting.outbound(target, asked, self._client.body())
        request_body = self._guard.outbound(target, asked, request_body)
        self._to = target.url.to
        upstream = self._upstream_for(target)
        head = upstream.ask(request, request_body)
        if isinstance(head, h11.InformationalResponse):  # h11 accepts 101 only where the rewriting let Upgrade by
            self._client.send(rewriting.switched(head))
            self._client.sock.sendall(upstream.unread())
            self._splice(upstream, target.url.to, self._client.unread())
            return
        reply, body = rewriting.inbound(target, head, upstream.body())
        body = self._guard.inbound(target, reply, body)
        self._client.send(reply)
        for chunk in body:
            self._client.send(h11.Data(data=chunk))
        self._client.send(h11.EndOfMessage())

    def _tunnel(self, to: Destination) -> None:
        if any(self._client.body()):
            raise malformed("CONNECT has a body")
        established = h11.Response(status_code=200, reason="Connection established", headers=[])
        if route := route_at(self._plan, to):
            self._client.send(established)
            self._client.restart(self._client.unread())
            self._serve_gateway(route)
            return
        self._carry(to, established)

    def _carry(self, to: Destination, established: h11.Response | None) -> None:
        """What a tunnel carries. A client that came straight to the port is told nothing."""
        permit = admit_destination(self._plan, to)
        self._guard.connection(to)
        self._to = to
        proxy = parent_proxy(self._plan.environ, to, plain_http=False)
        upstream = self._keep(self._dialer.dial(permit, proxy, tunnel=True), to, (to, False, None))
        self._traffic_log.count(to)
        if established:
            self._client.send(established)
        opening, received = self._read_tunnel_start(permit, upstream)
        if opening.protocol == "http":
            self._guard.forget_connection()
            self._client.restart(received)
            self._serve_http(partial(tunnel_target, permit, proxy))
            return
        if opening.protocol == "tls":
            check_server_name(permit, opening.server_name)
        else:
            check_other_protocol(self._plan, permit)
        self._traffic_log.count(to, requests=1)
        self._splice(upstream, to, received)

    def _read_tunnel_start(self, permit: Permit, upstream: Upstream) -> tuple[TunnelStart, bytes]:
        """Nothing goes to the server until the first bytes have shown what the tunnel carries."""
        client, received = self._client.sock, self._client.unread()
        if not received:
            if permit.any_protocol and client not in ready(client, upstream.sock, timeout=None):
                return TunnelStart("other"), b""  # the server speaks first, as with ssh and most databases
            if not ready(client, timeout=IDLE_SECONDS) or not (received := client.recv(MAX_START_BYTES)):
                raise ConnectionAbortedError
        hurried = permit.any_protocol and received[:1].isalpha()
        deadline = time.monotonic() + (UNDECIDED_SECONDS if hurried else HEAD_SECONDS)
        try:
            while (opening := read_tunnel_start(received)) is None:
                left = deadline - time.monotonic()
                if not (left > 0 and ready(client, timeout=left) and (more := client.recv(MAX_START_BYTES))):
                    if received.startswith(b"\x16\x03"):
                        raise ValueError("its hello is cut short")
                    return TunnelStart("other"), received
                received += more
        except ValueError as error:
            raise denied(permit.to, f"its tunnel carries TLS, but {error}") from None
        return opening, received

    def _splice(self, upstream: Upstream, to: Destination, received: bytes) -> None:
        self._traffic_log.count(to, sent=len(received))
        upstream.sock.sendall(received)
        splice(self._client.sock, upstream.sock, partial(self._traffic_log.count, to))

    def _upstream_for(self, target: Target) -> Upstream:
        url = target.url
        place = (url.to, url.tls, target.handed_to)
        if self._upstream and self._place == place and self._upstream.reuse():
            return self._upstream
        sock = self._dialer.dial(target.permit, target.proxy, tunnel=not target.handed_to, tls=url.tls)
        return self._keep(sock, url.to, place)

    def _keep(self, sock: socket.socket, to: Destination, place: object) -> Upstream:
        self._drop_upstream()
        self._upstream, self._place = Upstream(sock, to, self._traffic_log, self._client.has_hung_up), place
        return self._upstream

    def _drop_upstream(self) -> None:
        if self._upstream:
            self._sockets.release(self._upstream.sock)
            self._upstream = None
