"""Finding where a request goes, whether it may, and which keys it gets. Nothing here uses the network."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
    gateway_at,
    malformed,
)
from sandboxrun.network.dial import ParentProxy, parent_proxy
from sandboxrun.network.headers import has_body, is_websocket
from sandboxrun.network.plan import LOOPBACK, Gateway, HostKey, NetworkPlan, Signer, Url, parse_url
from sandboxrun.network.routes import RequestLine, route_fault, rules_fault
from sandboxrun.policy.hosts import Destination, lists_exactly, parse_authority, parse_destination, permits


class Target(Struct, frozen=True):
    permit: Permit
    url: Url
    proxy: ParentProxy | None
    gateway: Gateway | None = None  # set for a request to a gateway
    in_tunnel: bool = False
    keys: tuple[HostKey, ...] = ()  # those that may be added to this request
    host_keys: tuple[HostKey, ...] = ()  # all those of this host

    @property
    def hidden(self) -> list[bytes]:
        """The values that no reply may show. Signing a request can add to them."""
        sources: tuple[Gateway | HostKey, ...] = (self.gateway,) if self.gateway else self.host_keys
        fixed = (value for each in sources for value in each.secrets.values())
        changing = (value for each in sources for signer in each.signers for value in signer.hidden())
        return [*map(os.fsencode, (*fixed, *changing)), *(self.plain_proxy.secrets if self.plain_proxy else ())]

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
    def permits_websocket(self) -> bool:
        """A WebSocket can carry anything, so it needs a host whose requests are not limited."""
        has_limited_key = any(rule.is_limited for key in self.keys for rule in key.rules)
        return not (self.gateway or self.permit.is_limited or has_limited_key)

    @property
    def _sources(self) -> tuple[Gateway | HostKey, ...]:
        return (self.gateway,) if self.gateway else self.keys

    @property
    def plain_proxy(self) -> ParentProxy | None:
        """The parent proxy, if it receives this request as plain HTTP and not through a tunnel."""
        return None if self.url.tls or self.in_tunnel else self.proxy


class Declined(Exception):
    """A request that gets only a status, and of which the user need not hear."""

    def __init__(self, status: int) -> None:
        self.status = status


def connect_destination(request: h11.Request) -> Destination:
    with _deny_if_invalid():
        return parse_destination(request.target.decode("latin-1"))


def proxy_target(plan: NetworkPlan, request: h11.Request) -> Target:
    """Return the target of a request to the proxy. The URL alone decides, and the Host header is replaced later."""
    url = _absolute_url(request)
    if url is None:
        raise malformed("the proxy needs an absolute URL")
    if gateway := gateway_at(plan, url.to):
        return gateway_target(plan, gateway, request)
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
    if is_websocket(request) and any(key.is_model for key in keys):
        raise Declined(426)  # a model's WebSocket could not be counted, and agents fall back to HTTP on this status
    check_request(plan, target.permit, line)
    if target.permit.is_limited and has_body(request) and line.method in ("GET", "HEAD"):
        raise denied(to, f"its methods are limited, so a {line.method} may have no body")
    is_exact = lists_exactly(plan.allow, to)  # the user has chosen this port, so a key may go there unencrypted
    safe = (key for key in keys if target.url.tls or (is_exact and lists_exactly((key.rules,), to)))
    return replace(target, keys=tuple(key for key in safe if not rules_fault(key.rules, to, line)), host_keys=keys)


def _line_of(request: h11.Request, target: str) -> RequestLine:
    return RequestLine(request.method.decode(), target, [name.decode() for name, _ in request.headers])


def gateway_target(plan: NetworkPlan, gateway: Gateway, request: h11.Request) -> Target:
    """Return the target of a request to a gateway. Its host is fixed, so no request can send a key elsewhere."""
    try:
        base = parse_url(gateway.upstream)
    except ValueError as error:
        raise Refusal(502, f"the upstream of the gateway on port {gateway.port} is wrong: {error}") from None
    asked = _absolute_url(request)
    if asked and gateway_at(plan, asked.to) != gateway:
        raise denied(asked.to, "it was asked of the gateway, which serves its own upstream alone")
    target = asked.path if asked else request.target.decode()
    if gateway.routes and (fault := route_fault(gateway.routes, _line_of(request, target))):
        raise Refusal(403, f"refused a request to {base.to}: {fault}", rule="builtin.network.route")
    path, _, query = target.partition("?")
    prefix, _, base_query = base.path.partition("?")
    prefix = prefix.rstrip("/")
    if prefix and ".." in re.split(r"[/\\;#]", unquote(unquote(path))):
        raise denied(base.to, "the request climbs out of the upstream's path")
    query = "&".join(filter(None, (base_query, query)))
    url = Url(base.tls, base.to, prefix + path + (f"?{query}" if query else ""))
    proxy = parent_proxy(plan.environ, url.to, plain_http=not url.tls)
    return Target(Permit(url.to, any_address=True), url, proxy, gateway)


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
