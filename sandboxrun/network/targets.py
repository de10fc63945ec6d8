"""From what a request asks for, or what a tunnel starts with, to where it goes. Nothing here uses the network."""

import re
from typing import Literal
from urllib.parse import unquote

import h11
from msgspec import Struct

from sandboxrun.network.destinations import Permit, Refusal, admit_destination, denied, malformed, route_at
from sandboxrun.network.dial import ParentProxy, parent_proxy
from sandboxrun.network.plan import LOOPBACK, NetworkPlan, Route, Url, parse_url
from sandboxrun.policy.hosts import Destination, parse_authority, parse_destination, parse_host

MAX_START_BYTES = 64 * 1024

_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME, _HOST_NAME = b"\x16", b"\x01", b"\0\0", b"\0"


class Target(Struct, frozen=True):
    permit: Permit
    url: Url
    proxy: ParentProxy | None
    route: Route | None = None  # set on the gateway
    in_tunnel: bool = False

    @property
    def handed_to(self) -> ParentProxy | None:
        """The proxy that gets this request itself, where it would otherwise be asked for a tunnel."""
        return None if self.url.tls or self.in_tunnel else self.proxy


def connect_destination(request: h11.Request) -> Destination:
    try:
        return parse_destination(request.target.decode("latin-1"))
    except ValueError as error:
        raise _bad_destination(error) from None


def proxy_target(plan: NetworkPlan, request: h11.Request) -> Target:
    """The URL alone decides; the Host header is replaced."""
    url = _absolute(request)
    if url is None:
        raise malformed("the proxy needs an absolute URL")
    if route := route_at(plan, url.to):
        return gateway_target(plan, route, request)
    return Target(admit_destination(plan, url.to), url, parent_proxy(plan.environ, url.to, plain_http=not url.tls))


def tunnel_target(permit: Permit, proxy: ParentProxy | None, request: h11.Request) -> Target:
    url = _absolute(request) or Url(False, permit.to, request.target.decode())
    try:
        hosts = {parse_authority(value.decode("latin-1"))[0] for name, value in request.headers if name == b"host"}
    except ValueError as error:
        raise _bad_destination(error) from None
    names = LOOPBACK if permit.to.host in LOOPBACK else (permit.to.host,)  # one port inside stands for all three
    if url.tls or url.to != permit.to or hosts.difference(names):
        raise denied(permit.to, "its tunnel carries HTTP for another host")
    return Target(permit, url, proxy, in_tunnel=True)


def gateway_target(plan: NetworkPlan, route: Route, request: h11.Request) -> Target:
    """The route alone decides the host, so no request can steer a key elsewhere."""
    try:
        base = parse_url(route.upstream)
    except ValueError as error:
        raise Refusal(502, f"the upstream of the gateway on port {route.port} is wrong: {error}") from None
    asked = _absolute(request)
    if asked and route_at(plan, asked.to) != route:
        raise denied(asked.to, "it was asked of the gateway, which serves its own upstream alone")
    path, _, query = (asked.path if asked else request.target.decode()).partition("?")
    prefix, _, base_query = base.path.partition("?")
    prefix = prefix.rstrip("/")
    if prefix and ".." in re.split(r"[/\\;#]", unquote(unquote(path))):
        raise denied(base.to, "the request climbs out of the upstream's path")
    query = "&".join(filter(None, (base_query, query)))
    url = Url(base.tls, base.to, prefix + path + (f"?{query}" if query else ""))
    proxy = parent_proxy(plan.environ, url.to, plain_http=not url.tls)
    return Target(Permit(url.to, any_address=True), url, proxy, route)


def _absolute(request: h11.Request) -> Url | None:
    """The request's URL, or None when it gives only a path."""
    if request.method == b"CONNECT":
        raise malformed("CONNECT is for the proxy alone")
    if request.target.startswith(b"/"):
        return None
    try:
        return parse_url(request.target.decode("latin-1"))
    except ValueError as error:
        raise _bad_destination(error) from None


def _bad_destination(error: ValueError) -> Refusal:
    return Refusal(403, f"denied a destination: {str(error)[:300]}", rule="network.allow")


class TunnelStart(Struct, frozen=True):
    protocol: Literal["tls", "http", "other"]
    server_name: str | None = None


def read_tunnel_start(data: bytes) -> TunnelStart | None:
    """None while more bytes could still decide. Raises ValueError for TLS whose server name is in doubt."""
    if data.startswith(_HANDSHAKE + b"\x03"):
        hello = _client_hello(data)
        if hello is None and len(data) > MAX_START_BYTES:
            raise ValueError("its hello is too long")
        return None if hello is None else TunnelStart("tls", _server_name(hello))
    if re.match(rb"[\r\n]*[!-~]+ +[!-~]+ +HTTP/1\.", data):
        return TunnelStart("http")
    could_be_http = re.fullmatch(rb"[A-Z-]*( [!-~]*( [HTP/1]*)?)?", data)
    return None if (could_be_http or data == _HANDSHAKE) and len(data) <= MAX_START_BYTES else TunnelStart("other")


def _client_hello(data: bytes) -> bytes | None:
    """The first handshake message, which may be spread over any number of records."""
    message, start = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
        if len(data) < end:
            return None
        if not data.startswith(_HANDSHAKE, start):
            raise ValueError("its hello is cut short")
        message += data[start + 5 : end]
        start = end
    hello, rest = _take(bytes(message[1:]), 3)
    if rest or not message.startswith(_CLIENT_HELLO):
        raise ValueError("it does not start with one hello")
    return hello


def _server_name(hello: bytes) -> str | None:
    rest = hello[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, the compression methods
        _, rest = _take(rest, width)
    extensions, rest = _take(rest or b"\0\0", 2)
    lists = []
    while extensions:
        kind = extensions[:2]
        value, extensions = _take(extensions[2:], 2)
        if kind == _SERVER_NAME:
            lists.append(value)
    if not (lists or rest):
        return None
    if rest or len(lists) > 1:
        raise ValueError("its server name is ambiguous")
    names, after_list = _take(lists[0], 2)
    name, after_name = _take(names[1:], 2)
    if after_list or after_name or not names.startswith(_HOST_NAME):
        raise ValueError("its server name is ambiguous")
    text = name.decode("latin-1")
    try:
        return parse_host(f"[{text}]" if ":" in text else text)
    except ValueError:
        raise ValueError("its server name is not a host name") from None


def _take(data: bytes, width: int) -> tuple[bytes, bytes]:
    """A field that starts with its own length, and what follows it."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("its hello is cut short")
    return data[width:end], data[end:]
