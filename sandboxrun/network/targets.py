"""Finding the target of a request, and the protocol of a tunnel from its first bytes. Nothing here uses the network."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import unquote

import h11
from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.network.destinations import (
    Permit,
    Refusal,
    admit_destination,
    check_request,
    denied,
    malformed,
    route_at,
)
from sandboxrun.network.dial import ParentProxy, parent_proxy
from sandboxrun.network.headers import has_body
from sandboxrun.network.plan import LOOPBACK, HostKey, NetworkPlan, Route, Signer, Url, parse_url
from sandboxrun.network.routes import RequestLine, route_fault, rules_fault
from sandboxrun.policy.hosts import Destination, lists_exactly, parse_authority, parse_destination, parse_host, permits

MAX_START_BYTES = 64 * 1024
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME, _HOST_NAME = b"\x16", b"\x01", b"\0\0", b"\0"


class Target(Struct, frozen=True):
    permit: Permit
    url: Url
    proxy: ParentProxy | None
    route: Route | None = None  # set for a request to a gateway
    in_tunnel: bool = False
    keys: tuple[HostKey, ...] = ()  # those that may be added to this request
    host_keys: tuple[HostKey, ...] = ()  # all those of this host

    @property
    def hidden(self) -> list[str]:
        """The values that no reply may show."""
        sources: tuple[Route | HostKey, ...] = (self.route,) if self.route else self.host_keys
        changing = (value for each in sources for signer in each.signers for value in signer.hidden())
        return [*(value for each in sources for value in each.secrets.values()), *changing]

    @property
    def signers(self) -> tuple[Signer, ...]:
        return tuple(dict.fromkeys(signer for each in self._sources for signer in each.signers))

    @property
    def secrets(self) -> dict[str, str]:
        """The real value of each placeholder."""
        return {name: value for each in reversed(self._sources) for name, value in each.secrets.items()}

    @property
    def is_model(self) -> bool:
        return any(each.is_model for each in self._sources)

    @property
    def has_turns(self) -> bool:
        return any(each.has_turns for each in self._sources)

    @property
    def _sources(self) -> tuple[Route | HostKey, ...]:
        return (self.route,) if self.route else self.keys

    @property
    def plain_proxy(self) -> ParentProxy | None:
        """The parent proxy, if it receives this request as plain HTTP and not through a tunnel."""
        return None if self.url.tls or self.in_tunnel else self.proxy


class Declined(Exception):
    """A request that gets only a status, and of which the user need not hear."""

    def __init__(self, status: int) -> None:
        self.status = status


class TunnelStart(Struct, frozen=True):
    protocol: Literal["tls", "http", "other"]
    server_name: str | None = None


def connect_destination(request: h11.Request) -> Destination:
    with _deny_if_invalid():
        return parse_destination(request.target.decode("latin-1"))


def proxy_target(plan: NetworkPlan, request: h11.Request) -> Target:
    """Return the target of a request to the proxy. The URL alone decides, and the Host header is replaced later."""
    url = _absolute_url(request)
    if url is None:
        raise malformed("the proxy needs an absolute URL")
    if route := route_at(plan, url.to):
        return gateway_target(plan, route, request)
    proxy = parent_proxy(plan.environ, url.to, plain_http=not url.tls)
    return _permitted(plan, Target(admit_destination(plan, url.to), url, proxy), request)


def tunnel_target(
    plan: NetworkPlan, permit: Permit, proxy: ParentProxy | None, tls: bool, request: h11.Request
) -> Target:
    """Return the target of a request in a tunnel. It must name the host that was dialled."""
    url = _absolute_url(request) or Url(tls, permit.to, request.target.decode())
    with _deny_if_invalid():
        hosts = {parse_authority(value.decode("latin-1"))[0] for name, value in request.headers if name == b"host"}
    names = LOOPBACK if permit.to.host in LOOPBACK else (permit.to.host,)  # one port inside stands for all three
    if url.tls != tls or url.to != permit.to or hosts.difference(names):
        raise denied(permit.to, "its tunnel carries HTTP for another host")
    return _permitted(plan, Target(permit, url, proxy, in_tunnel=True), request)


def _permitted(plan: NetworkPlan, target: Target, request: h11.Request) -> Target:
    """Check the method and the path, and choose the keys by the destination that is dialled."""
    to, line = target.url.to, _line_of(request, target.url.path)
    keys = tuple(key for key in plan.keys if permits((key.rules,), to))
    if any(key.has_turns and key.signers for key in keys) and any(name == b"upgrade" for name, _ in request.headers):
        raise Declined(426)  # a model's WebSocket could not be counted, and agents fall back to HTTP on this status
    check_request(plan, target.permit, line)
    if target.permit.is_limited and has_body(request) and line.method in ("GET", "HEAD"):
        raise denied(to, f"its methods are limited, so a {line.method} may have no body")
    is_exact = lists_exactly(plan.allow, to)  # the user has chosen this port, so a key may go there unencrypted
    safe = (key for key in keys if target.url.tls or (is_exact and lists_exactly((key.rules,), to)))
    return replace(target, keys=tuple(key for key in safe if not rules_fault(key.rules, to, line)), host_keys=keys)


def _line_of(request: h11.Request, target: str) -> RequestLine:
    return RequestLine(request.method.decode(), target, [name.decode() for name, _ in request.headers])


def gateway_target(plan: NetworkPlan, route: Route, request: h11.Request) -> Target:
    """Return the target of a request to a gateway. The route fixes the host, so no request can send a key elsewhere."""
    try:
        base = parse_url(route.upstream)
    except ValueError as error:
        raise Refusal(502, f"the upstream of the gateway on port {route.port} is wrong: {error}") from None
    asked = _absolute_url(request)
    if asked and route_at(plan, asked.to) != route:
        raise denied(asked.to, "it was asked of the gateway, which serves its own upstream alone")
    target = asked.path if asked else request.target.decode()
    # Bedrock's name for a model may hold an encoded slash.
    plain = re.sub(r"^(/(?:model|inference-profiles)/arn(?::|%3[Aa])[^/?]*)%2[Ff]", r"\1_", target)
    if route.serves and (fault := route_fault(route.serves, _line_of(request, plain))):
        raise Refusal(403, f"refused a request to {base.to}: {fault}", rule="builtin.network.route")
    path, _, query = target.partition("?")
    prefix, _, base_query = base.path.partition("?")
    prefix = prefix.rstrip("/")
    if prefix and ".." in re.split(r"[/\\;#]", unquote(unquote(path))):
        raise denied(base.to, "the request climbs out of the upstream's path")
    query = "&".join(filter(None, (base_query, query)))
    url = Url(base.tls, base.to, prefix + path + (f"?{query}" if query else ""))
    proxy = parent_proxy(plan.environ, url.to, plain_http=not url.tls)
    return Target(Permit(url.to, any_address=True), url, proxy, route)


def read_tunnel_start(data: bytes) -> TunnelStart | None:
    """Identify the protocol, or return None if that takes more bytes. A doubtful TLS server name raises ValueError."""
    if data.startswith(_HANDSHAKE + b"\x03"):
        hello = _client_hello(data)
        if hello is None and len(data) > MAX_START_BYTES:
            raise ValueError("its hello is too long")
        return None if hello is None else TunnelStart("tls", _server_name(hello))
    if re.match(rb"[\r\n]*[!-~]+ +[!-~]+ +HTTP/1\.", data):
        return TunnelStart("http")
    could_be_http = re.fullmatch(rb"[A-Z-]*( [!-~]*( [HTP/1]*)?)?", data)
    if (could_be_http or data == _HANDSHAKE) and len(data) <= MAX_START_BYTES:
        return None
    return TunnelStart("other")


def _absolute_url(request: h11.Request) -> Url | None:
    """Return the request's URL, or None if the request gives only a path."""
    if request.method == b"CONNECT":
        raise malformed("CONNECT is for the proxy alone")
    if request.target.startswith(b"/"):
        return None
    with _deny_if_invalid():
        return parse_url(request.target.decode("latin-1"))


@contextmanager
def _deny_if_invalid() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refusal(403, f"denied a destination: {str(error)[:300]}", rule="network.allow") from None


def _client_hello(data: bytes) -> bytes | None:
    """Return the first handshake message, which may span any number of records, or None if it is incomplete."""
    message, start = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
        if len(data) < end:
            return None
        if not data.startswith(_HANDSHAKE, start):
            raise ValueError("its hello is cut short")
        message += data[start + 5 : end]
        start = end
    hello, rest = _split_field(bytes(message[1:]), 3)
    if rest or not message.startswith(_CLIENT_HELLO):
        raise ValueError("it does not start with one hello")
    return hello


def _server_name(hello: bytes) -> str | None:
    rest = hello[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers, the compression methods
        _, rest = _split_field(rest, width)
    extensions, rest = _split_field(rest or b"\0\0", 2)
    lists = []
    while extensions:
        kind = extensions[:2]
        value, extensions = _split_field(extensions[2:], 2)
        if kind == _SERVER_NAME:
            lists.append(value)
    if not (lists or rest):
        return None
    if rest or len(lists) > 1:
        raise ValueError("its server name is ambiguous")
    names, after_list = _split_field(lists[0], 2)
    name, after_name = _split_field(names[1:], 2)
    if after_list or after_name or not names.startswith(_HOST_NAME):
        raise ValueError("its server name is ambiguous")
    text = name.decode("latin-1")
    try:
        return parse_host(f"[{text}]" if ":" in text else text)
    except ValueError:
        raise ValueError("its server name is not a host name") from None


def _split_field(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field whose first `width` bytes give its length. Return its value and the rest of the data."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("its hello is cut short")
    return data[width:end], data[end:]
