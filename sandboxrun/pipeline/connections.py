"""The run's way out: what it may reach, the keys that stay outside, and the doors on the sandbox's loopback."""

import socket
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from msgspec import Struct

from sandboxrun.agents.access import Gateway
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


class DoorPlan(NetworkPlan, frozen=True):
    quiet: tuple[str, ...] = ()  # hosts that the agent always tries: still denied and recorded, but with no warning


class Connections(Struct, frozen=True):
    plan: DoorPlan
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
    environ, policy = grant.request.caller.environ, grant.policy
    forwards = tuple(dict.fromkeys(int(rule.pattern) for rule in policy.granted("network.forward")))
    ports = (port for port in count(_FIRST_PORT) if port not in forwards)
    proxy_port = next(ports)
    variables = proxy_variables(proxy_port)
    routes = []
    for gateway, port in zip(grant.access.gateways, ports, strict=False):
        secrets = {fake: environ[name].strip() for name, fake in gateway.placeholders.items() if name in gateway.keys}
        routes.append(Route(port, _checked_url(gateway), secrets))
        url = f"http://127.0.0.1:{port}{gateway.endpoint.path}"
        variables |= gateway.placeholders | dict.fromkeys(gateway.endpoint.url_env, url)
    implied = tuple(rule for entry in grant.access.hosts for rule in parse_rules(entry))
    allow = tuple(rules + implied for rules in allowlist(policy, grant.request.allow_hosts))
    policy_file = policy.base.name if grant.request.policy or grant.parents else None
    plan = DoorPlan(proxy_port, allow, tuple(routes), forwards, environ, policy_file, grant.agent.profile.quiet_hosts)
    return Connections(plan, variables)


def _checked_url(gateway: Gateway) -> str:
    from sandboxrun.network.urls import parse_url

    try:
        parse_url(gateway.upstream)
    except ValueError as error:
        raise UsageError(f"{gateway.source} cannot be used: {error}", "give the API's base URL") from None
    return gateway.upstream


class Doors:
    """Accepts connections from inside. The proxy's code is loaded at the first, so a run with none never pays."""

    def __init__(self, plan: DoorPlan, notify: Callable[[Finding], None]) -> None:
        self._plan, self._notify = plan, notify
        self._egress: Egress | None = None

    def open(self, loop: Loop, listener: socket.socket) -> None:
        listener.setblocking(False)
        loop.on_readable(listener.fileno(), lambda: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        from sandboxrun.network.egress import Egress

        self._egress = self._egress or Egress(self._plan, self._tell)
        try:
            connection, _ = listener.accept()
        except OSError:  # the client left first
            return
        self._egress.serve(connection, listener.getsockname()[1])

    def _tell(self, finding: Finding) -> None:
        expected = tuple(f"denied {host}:443: not in network.allow" for host in self._plan.quiet)
        if not finding.message.startswith(expected):
            self._notify(finding)

    def close(self) -> tuple[Contact, ...]:
        egress, self._egress = self._egress, None
        return egress.close() if egress else ()
