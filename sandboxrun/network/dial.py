"""The one way to dial out: resolve once, check the addresses, connect to one of those."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import h11

from sandboxrun.network.company import CompanyProxy
from sandboxrun.network.destinations import Permit, check_addresses
from sandboxrun.network.plan import NetworkPlan
from sandboxrun.network.refusal import cause, unreachable
from sandboxrun.network.sockets import Sockets
from sandboxrun.policy.hosts import Destination, is_address

if TYPE_CHECKING:
    import ssl

Resolve = Callable[[str], Sequence[str]]  # a name -> its addresses
Connect = Callable[[socket.socket, tuple[str, int]], None]  # connects the socket to an address and port

CA_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
CONNECT_SECONDS = 20.0
FALLBACK_SECONDS = 3.0  # while there is another address to try


def resolve_name(name: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)]


class Dialler:
    def __init__(self, plan: NetworkPlan, sockets: Sockets, resolve: Resolve, connect: Connect) -> None:
        self._plan = plan
        self._sockets = sockets
        self._resolve = resolve
        self._connect = connect

    def dial(self, permit: Permit, proxy: CompanyProxy | None, *, tunnel: bool, tls: bool = False) -> socket.socket:
        """A connection to the destination; with a proxy and no `tunnel`, to that proxy. The caller releases it."""
        sock = None
        try:
            sock = self._reach(permit, proxy)
            if proxy and tunnel:
                _ask_for_tunnel(sock, proxy, permit.to)
            if tls:
                sock = self._secure(sock, permit.to)
        except BaseException as error:
            if sock:
                self._sockets.release(sock)
            if isinstance(error, OSError):
                via = f" (through the proxy at {proxy.at})" if proxy else ""
                raise unreachable(permit.to, cause(error) + via) from None
            raise
        return sock

    def _reach(self, permit: Permit, proxy: CompanyProxy | None) -> socket.socket:
        if proxy is None:
            addresses = self._addresses(permit.to.host)
            check_addresses(self._plan, permit, addresses)
            return self._first_to_answer(addresses, permit.to.port)
        if not permit.any_address:
            with suppress(OSError):  # behind a proxy, outside names often resolve only there
                check_addresses(self._plan, permit, self._addresses(permit.to.host))
        return self._first_to_answer(self._addresses(proxy.at.host), proxy.at.port)

    def _addresses(self, host: str) -> Sequence[str]:
        if host.rpartition(".")[2] == "localhost":
            return ("127.0.0.1", "::1")
        return (host,) if is_address(host) else self._resolve(host)

    def _first_to_answer(self, addresses: Sequence[str], port: int) -> socket.socket:
        errors = []
        for address in addresses:
            try:
                return self._open(address, port, CONNECT_SECONDS if address == addresses[-1] else FALLBACK_SECONDS)
            except OSError as error:
                errors.append(error)
        raise errors[0] if errors else OSError("it has no address")

    def _open(self, address: str, port: int, timeout: float) -> socket.socket:
        sock = self._sockets.adopt(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # nothing else ends a dead, idle stream
            sock.settimeout(timeout)
            self._connect(sock, (address, port))
        except BaseException:
            self._sockets.release(sock)
            raise
        sock.settimeout(CONNECT_SECONDS)
        return sock

    def _secure(self, plain: socket.socket, to: Destination) -> socket.socket:
        context = self._tls_context
        sock = self._sockets.wrap(
            plain, lambda raw: context.wrap_socket(raw, server_hostname=to.host, do_handshake_on_connect=False)
        )
        try:
            sock.do_handshake()
        except BaseException:
            self._sockets.release(sock)
            raise
        return sock

    @cached_property
    def _tls_context(self) -> "ssl.SSLContext":
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
        environ = self._plan.environ
        for file in {environ.get(name) for name in CA_FILES} - {None, ""}:
            with suppress(OSError):  # a stale variable can only mean less trust
                context.load_verify_locations(cafile=file)
        for folder in filter(None, environ.get("SSL_CERT_DIR", "").split(":")):
            context.load_verify_locations(capath=folder)
        return context


def _ask_for_tunnel(sock: socket.socket, proxy: CompanyProxy, to: Destination) -> None:
    http = h11.Connection(h11.CLIENT)
    authority = str(to).encode()
    sock.sendall(
        http.send(h11.Request(method="CONNECT", target=authority, headers=[(b"Host", authority), *proxy.headers]))
    )
    try:
        while not isinstance(reply := http.next_event(), h11.Response):
            if reply is h11.NEED_DATA:
                http.receive_data(sock.recv(1))  # whatever follows the head belongs to the tunnel
    except h11.ProtocolError:
        raise OSError("the proxy's answer is not HTTP") from None
    if reply.status_code // 100 != 2:
        raise OSError(f"the proxy answered {reply.status_code}")
