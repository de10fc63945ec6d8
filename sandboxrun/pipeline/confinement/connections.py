"""The run's way out: what it may reach, and the keys that stay outside."""

from itertools import count

from msgspec import Struct

from sandboxrun.agents.access import Gateway
from sandboxrun.errors import UsageError
from sandboxrun.network.plan import LOOPBACK, NetworkPlan, Route
from sandboxrun.pipeline.admission.admit import Grant
from sandboxrun.policy.hosts import Allowlist, Destination, lists_exactly, parse_rules
from sandboxrun.policy.layers import Policy
from sandboxrun.sandbox.environment import proxy_variables

_FIRST_PORT = 61808  # above the ports that the kernel hands out


class Connections(Struct, frozen=True):
    plan: NetworkPlan
    variables: dict[str, str]  # what tells the command of them

    @property
    def ports(self) -> tuple[int, ...]:
        plan = self.plan
        return (plan.proxy_port, *(route.port for route in plan.routes), *plan.forwards, *plan.local)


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
    listed = allowlist(policy, grant.request.allow_hosts)
    local = {
        rule.port: rule.host
        for rule in listed[0]
        if rule.host in LOOPBACK and rule.port and rule.port not in forwards
        if lists_exactly(listed, Destination(rule.host, rule.port))
    }
    ports = (port for port in count(_FIRST_PORT) if port not in (*forwards, *local))
    proxy_port = next(ports)
    variables = proxy_variables(proxy_port)
    routes, models = [], grant.agent.profile.endpoints
    has_model = any(gateway.endpoint in models for gateway in grant.access.gateways)
    if (turns := policy.lowest("limits.turns")) and grant.access.login and not has_model:
        problem = f"{turns.source}: limits.turns cannot be counted, since a login reaches the model through TLS"
        raise UsageError(problem, "give the agent a key or a long-lived token, or use limits.timeout")
    for gateway, port in zip(grant.access.gateways, ports, strict=False):
        secrets = {fake: environ[name].strip() for name, fake in gateway.placeholders.items() if name in gateway.keys}
        is_model = gateway.endpoint in models
        routes.append(Route(port, _checked_url(gateway), secrets, is_model, has_turns=is_model or not has_model))
        url = f"http://127.0.0.1:{port}{gateway.endpoint.path}"
        variables |= gateway.placeholders | dict.fromkeys(gateway.endpoint.url_env, url)
    implied = tuple(rule for entry in grant.access.hosts for rule in parse_rules(entry))
    allow = tuple(rules + implied for rules in listed)
    policy_file = policy.base.name if grant.request.policy or grant.parents else None
    plan = NetworkPlan(
        proxy_port, allow, tuple(routes), forwards, environ, policy_file, grant.agent.profile.quiet_hosts, local=local
    )
    return Connections(plan, variables)


def _checked_url(gateway: Gateway) -> str:
    from sandboxrun.network.urls import parse_url

    try:
        parse_url(gateway.upstream)
    except ValueError as error:
        raise UsageError(f"{gateway.source} cannot be used: {error}", "give the API's base URL") from None
    return gateway.upstream
