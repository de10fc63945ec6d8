"""The run's way out: what it may reach, the keys that stay outside, and the doors on the sandbox's loopback."""

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from sandboxrun.errors import UsageError
from sandboxrun.judge.findings import Finding
from sandboxrun.network.plan import Contact, NetworkPlan, Route
from sandboxrun.pipeline.admit import Grant
from sandboxrun.policy.hosts import Allowlist, parse_rules
from sandboxrun.policy.layers import Policy
from sandboxrun.sandbox.environment import proxy_variables
from sandboxrun.sandbox.loop import Loop

if TYPE_CHECKING:
    from sandboxrun.network.egress import Egress

_FIRST_PORT = 61808  # above the ports that the kernel hands out


class Connections(Struct, frozen=True):
    plan: NetworkPlan
    variables: dict[str, str]  # what tells the command of them

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.plan.proxy_port, *(route.port for route in self.plan.routes), *self.plan.forwards)


def allowlist(policy: Policy, extra_hosts: tuple[str, ...] = ()) -> Allowlist:
    lists = [layer.get("network.allow") or () for layer in policy.permitting("network.allow")]
    lists[0] += extra_hosts
    try:
        return tuple(tuple(rule for entry in entries for rule in parse_rules(entry)) for entries in lists)
    except ValueError as error:  # the policy's own were checked as it was read
        raise UsageError(f"--allow-host: {error}") from None


def plan_connections(grant: Grant) -> Connections:
    environ = grant.request.caller.environ
    variables = proxy_variables(_FIRST_PORT)
    routes = []
    for port, endpoint in enumerate(grant.agent.profile.endpoints, _FIRST_PORT + 1):
        placeholders = {name: _placeholder(name) for name in endpoint.keys if environ.get(name)}
        upstream = _checked_url(endpoint.url_env, environ.get(endpoint.url_env) or endpoint.upstream)
        routes.append(Route(port, upstream, {fake: environ[name].strip() for name, fake in placeholders.items()}))
        variables |= placeholders | {endpoint.url_env: f"http://127.0.0.1:{port}"}
    policy_file = grant.policy.base.name if grant.request.policy else None
    allow = allowlist(grant.policy, grant.request.allow_hosts)
    return Connections(NetworkPlan(_FIRST_PORT, allow, tuple(routes), (), environ, policy_file), variables)


def _placeholder(name: str) -> str:
    return f"sandboxrun-placeholder-{name.lower().replace('_', '-')}-{os.urandom(10).hex()}"


def _checked_url(name: str, url: str) -> str:
    from sandboxrun.network.urls import parse_url

    try:
        parse_url(url)
    except ValueError as error:
        raise UsageError(f"{name} cannot be used: {error}", "set it to the API's base URL, or unset it") from None
    return url


class Doors:
    """Accepts connections from inside. The proxy's code is loaded at the first, so a run with none never pays."""

    def __init__(self, plan: NetworkPlan, notify: Callable[[Finding], None]) -> None:
        self._plan, self._notify = plan, notify
        self._egress: Egress | None = None

    def open(self, loop: Loop, listener: socket.socket) -> None:
        listener.setblocking(False)
        loop.on_readable(listener.fileno(), lambda: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        from sandboxrun.network.egress import Egress

        self._egress = self._egress or Egress(self._plan, self._notify)
        try:
            connection, _ = listener.accept()
        except OSError:  # the client left first
            return
        self._egress.serve(connection, listener.getsockname()[1])

    def close(self) -> tuple[Contact, ...]:
        egress, self._egress = self._egress, None
        return egress.close() if egress else ()
