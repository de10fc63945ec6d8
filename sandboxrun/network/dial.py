"""The one way to dial out, directly or through a corporate proxy: resolve once, check the addresses, and connect."""

from __future__ import annotations  # or msgspec would load the lazy imports that fields are typed with

import re
import socket
import threading
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes
lazy import ssl

import h11
from msgspec import Struct, field

from sandboxrun import log
from sandboxrun.network.destinations import Permit, cause, check_addresses, unreachable
from sandboxrun.network.plan import NetworkPlan, parse_url
from sandboxrun.network.sockets import OpenSockets
from sandboxrun.policy.hosts import Destination, is_address, is_internal
lazy from sandboxrun.network.tls import Tls, upstream_context

type Resolve = Callable[[str], Sequence[str]]  # returns the addresses of a name
type Connect = Callable[[socket.socket, tuple[str, int]], None]  # connects the socket to an address and port

_CONNECT_SECONDS = 20.0
_FALLBACK_SECONDS = 3.0  # while there is another address to try


class ParentProxy(Struct, frozen=True):
    at: Destination
    login: bytes = b""  # user:password

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"Proxy-Authorization", b"Basic " + b64encode(self.login))] if self.login else []

    @property
    def secrets(self) -> list[bytes]:
        user, _, password = self.login.partition(b":")
        return [self.login, password or user] if self.login else []

    def __repr__(self) -> str:
        return f"ParentProxy(at={self.at})"


class Dialer(Struct):
    _plan: NetworkPlan
    _sockets: OpenSockets
    _resolve: Resolve
    _connect: Connect
    _context: ssl.SSLContext | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def dial(self, permit: Permit, proxy: ParentProxy | None, *, tunnel: bool) -> socket.socket:
        """Connect to the destination, or to the proxy if no `tunnel` is wanted. The caller releases the socket."""
        sock = None
        try:
            sock = self._connect_checked(permit, proxy)
            if proxy and tunnel:
                _ask_for_tunnel(sock, proxy, permit.to)
        except BaseException as error:
            if sock:
                self._sockets.release(sock)
            if isinstance(error, OSError):
                via = f" (through the proxy at {proxy.at})" if proxy else ""
                raise unreachable(permit.to, cause(error) + via) from None
            raise
        return sock

    def start_tls(self, sock: socket.socket, to: Destination) -> Tls:
        """Begin TLS on a connection, and verify that the server is the host that was asked for."""
        with self._lock:  # loading the authorities is slow, and many connections may open at once
            self._context = self._context or upstream_context(self._plan.environ)
        try:
            (tls := Tls(self._context, to.host)).shake_hands(sock)
        except OSError as error:
            raise unreachable(to, cause(error)) from None
        return tls

    def _connect_checked(self, permit: Permit, proxy: ParentProxy | None) -> socket.socket:
        if proxy is None:
            addresses = self._addresses(permit.to.host)
            check_addresses(self._plan, permit, addresses)
            return self._connect_any(addresses, permit.to.port)
        if not permit.any_address:
            with log.best_effort(f"resolve {permit.to.host}"):  # often only the proxy can resolve outside names
                check_addresses(self._plan, permit, self._addresses(permit.to.host))
        return self._connect_any(self._addresses(proxy.at.host), proxy.at.port)

    def _addresses(self, host: str) -> Sequence[str]:
        if host.rpartition(".")[2] == "localhost":
            return ("127.0.0.1", "::1")
        return (host,) if is_address(host) else self._resolve(host)

    def _connect_any(self, addresses: Sequence[str], port: int) -> socket.socket:
        errors = []
        for address in addresses:
            try:
                return self._open(address, port, _CONNECT_SECONDS if address == addresses[-1] else _FALLBACK_SECONDS)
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
        sock.settimeout(_CONNECT_SECONDS)
        return sock


def parent_proxy(environ: Mapping[str, str], to: Destination, *, plain_http: bool) -> ParentProxy | None:
    names = ("http_proxy" if plain_http else "https_proxy", "all_proxy")
    variable = next((each for name in names for each in (name, name.upper()) if environ.get(each)), None)
    exempt = re.findall(r"[^,\s]+", (environ.get("no_proxy") or environ.get("NO_PROXY", "")).lower())
    is_loopback = ip_address(to.host).is_loopback if is_address(to.host) else is_internal(to.host)
    if variable is None or is_loopback or any(_exempts(entry, to) for entry in exempt):
        return None
    try:
        return _parse_proxy(environ[variable])
    except ValueError:  # its text could quote the password
        raise unreachable(to, f"{variable} must read http://[USER:PASSWORD@]HOST:PORT") from None


def resolve_name(name: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)]


def _parse_proxy(value: str) -> ParentProxy:
    scheme, _, rest = value.strip().rpartition("://")
    if scheme.lower() not in ("", "http"):
        raise ValueError(scheme)
    login, _, authority = rest.rpartition("@")
    if login and ":" not in login:
        login += ":"
    return ParentProxy(parse_url(f"http://{authority}").to, unquote_to_bytes(login))


def _exempts(entry: str, to: Destination) -> bool:
    """Match a NO_PROXY entry: `*`, an address, a range, or a name with its subdomains. It may have a port."""
    if entry in ("*", to.host):
        return True
    name = entry.removesuffix(f":{to.port}").strip("[]*.")
    if not is_address(to.host):
        return f".{to.host}".endswith(f".{name}")
    try:
        return ip_address(to.host) in ip_network(name, strict=False)
    except ValueError:  # the entry is a name
        return False


def _ask_for_tunnel(sock: socket.socket, proxy: ParentProxy, to: Destination) -> None:
    http = h11.Connection(h11.CLIENT)
    authority = str(to).encode()
    headers = [(b"Host", authority), *proxy.headers]
    sock.sendall(http.send(h11.Request(method="CONNECT", target=authority, headers=headers)))
    try:
        while not isinstance(reply := http.next_event(), h11.Response):
            if reply is h11.NEED_DATA:
                http.receive_data(sock.recv(1))  # whatever follows the head belongs to the tunnel
    except h11.ProtocolError:
        raise OSError("the proxy's answer is not HTTP") from None
    if reply.status_code // 100 != 2:
        raise OSError(f"the proxy answered {reply.status_code}")
