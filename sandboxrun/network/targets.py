"""From what a request asks for to where it goes. Pure."""

import re
from urllib.parse import unquote

import h11
from msgspec import Struct

from sandboxrun.network.company import CompanyProxy, company_proxy
from sandboxrun.network.destinations import Permit, admit, route_at
from sandboxrun.network.plan import LOOPBACK, NetworkPlan, Route
from sandboxrun.network.refusal import Refusal, denied, malformed
from sandboxrun.network.urls import Url, parse_url
from sandboxrun.policy.hosts import Destination, parse_authority, parse_destination


class Target(Struct, frozen=True):
    permit: Permit
    url: Url
    proxy: CompanyProxy | None
    route: Route | None = None  # set on the gateway
    in_tunnel: bool = False

    @property
    def handed_to(self) -> CompanyProxy | None:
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
    return Target(admit(plan, url.to), url, company_proxy(plan.environ, url.to, plain_http=not url.tls))


def tunnel_target(permit: Permit, proxy: CompanyProxy | None, request: h11.Request) -> Target:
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
    proxy = company_proxy(plan.environ, url.to, plain_http=not url.tls)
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
