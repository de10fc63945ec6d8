"""The one decision on where the command may go, for the proxy and for `explain`. Nothing here uses the network."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from sandboxrun.judge.findings import Action
from sandboxrun.network.plan import LOOPBACK, Gateway, NetworkPlan, parse_url
from sandboxrun.network.routes import RequestLine, rules_fault
from sandboxrun.policy import hosts
from sandboxrun.policy.hints import grant_command, grant_hint
from sandboxrun.policy.hosts import Destination, is_internal


class Refusal(Exception):
    """A refused request. The command sees only the status. The message is for the user, and never holds a key."""

    def __init__(
        self,
        status: int,
        message: str,
        to: Destination | None = None,
        rule: str = "builtin.network",
        action: Action = "warn",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.to = to
        self.rule = rule
        self.action = action  # what happens to the run's changes


class Permit(Struct, frozen=True):
    """Proof that a destination's name and port are allowed. Nothing is resolved or dialled without one."""

    to: Destination
    any_address: bool = False
    any_protocol: bool = False
    key: str = "network.allow"  # the policy key that permits it
    is_opaque: bool = False  # TLS to it is relayed without being read
    is_limited: bool = False  # only some methods or paths are permitted


def denied(to: Destination, reason: str) -> Refusal:
    return Refusal(403, f"denied {to}: {reason}", to, "network.allow")


def unreachable(to: Destination, reason: str) -> Refusal:
    return Refusal(502, f"cannot reach {to}: {reason}", to, "network.allow")


def malformed(reason: str, status: int = 400) -> Refusal:
    return Refusal(status, f"refused a request: {reason}")


def cause(error: OSError) -> str:
    return error.strerror or str(error)


def admit_destination(plan: NetworkPlan, to: Destination) -> Permit:
    """Decide by the destination's name and port. This raises a Refusal for one that the command may not reach."""
    if to.host in LOOPBACK and to.port in plan.forwards:
        return Permit(to, any_address=True, any_protocol=True, key="network.forward", is_opaque=True)
    keys = [key for key in plan.keys if hosts.permits((key.rules,), to)]
    is_limited = not hosts.permits_anything(plan.allow, to)
    is_opaque = not is_limited and hosts.permits((plan.opaque,), to) and not any(key.is_required for key in keys)
    if hosts.lists_exactly(plan.allow, to):
        is_raw = is_opaque or not (is_limited or keys)
        return Permit(to, any_address=True, any_protocol=is_raw, is_opaque=is_raw, is_limited=is_limited)
    if to in _upstreams(plan):
        is_listed = any(hosts.permits((rules,), to) for rules in plan.allow)
        return Permit(to, any_address=True, key="credentials", is_limited=is_limited and is_listed)
    if hosts.permits(plan.allow, to) and not is_internal(to.host):
        return Permit(to, is_opaque=is_opaque, is_limited=is_limited)
    if to.port == 22:
        raise denied(to, "not in network.allow; ssh has no keys inside, so use an https remote for git")
    needs_port = hosts.entry_for(to) == str(to)
    raise denied(to, f"not in network.allow; {_advice(plan, to, needs_port=needs_port)}")


def check_request(plan: NetworkPlan, permit: Permit, request: RequestLine) -> None:
    """Refuse a method or a path that some layer does not permit."""
    for number, rules in enumerate(plan.allow if permit.is_limited else ()):
        is_implied = permit.key == "credentials" and not hosts.permits((rules,), permit.to)
        if not is_implied and (fault := rules_fault(rules, permit.to, request)):
            file = plan.narrowed_by[number - 1] if number else plan.policy_file
            advice = grant_hint("host", hosts.entry_for(permit.to), file)
            raise Refusal(403, f"refused a request to {permit.to}: {fault}; {advice}", rule="network.allow")


def untrusted(plan: NetworkPlan, to: Destination) -> str:
    """Return the hint for a client that has refused our certificate, and so cannot have its TLS inspected."""
    entry = hosts.entry_for(to)
    problem = f"a client gave up on TLS to {to}, perhaps because it pins a certificate or needs HTTP/2"
    line = f"list the host by name under network.allow, and add `opaque: [{entry!r}]` under network in"
    if plan.policy_file:
        return f"{problem}; to let it through unread, {line} {plan.policy_file}"
    return f"{problem}; to let it through unread, {line} a policy, or run: {grant_command('host', str(to))}"


def permit_for(plan: NetworkPlan, to: Destination) -> Permit | None:
    with suppress(Refusal):
        return admit_destination(plan, to)
    return None


def gateway_at(plan: NetworkPlan, to: Destination) -> Gateway | None:
    """Return the gateway at this destination, if any. A client that ignores NO_PROXY asks the proxy for it."""
    return next((gateway for gateway in plan.gateways if to.host in LOOPBACK and to.port == gateway.port), None)


def check_addresses(plan: NetworkPlan, permit: Permit, addresses: Sequence[str]) -> None:
    internal = next(filter(is_internal, addresses), None)
    if internal and not permit.any_address:
        raise denied(permit.to, f"it resolves to {internal}, which is not public; {_advice(plan, permit.to)}")


def check_server_name(permit: Permit, name: str | None) -> None:
    """Refuse TLS for another host. A shared front end picks the site by the server name, not by the address."""
    if name is None and not (hosts.is_address(permit.to.host) or permit.any_address):
        raise denied(permit.to, "its tunnel carries TLS with no server name")
    if name not in (None, permit.to.host):
        raise denied(permit.to, f"its tunnel carries TLS for another host, {name}")


def check_other_protocol(plan: NetworkPlan, permit: Permit) -> None:
    if not permit.any_protocol:
        raise denied(permit.to, f"its tunnel carries neither TLS nor HTTP; {_advice(plan, permit.to)}")


def _upstreams(plan: NetworkPlan) -> Iterator[Destination]:
    for gateway in plan.gateways:
        with suppress(ValueError):  # a bad URL is reported when the gateway is used
            yield parse_url(gateway.upstream).to


def _advice(plan: NetworkPlan, to: Destination, *, needs_port: bool = True) -> str:
    """Name each step that is missing, since every layer with a list must permit the host."""
    entry, is_listed = (str(to), hosts.lists_exactly) if needs_port else (hosts.bracketed(to.host), hosts.permits)
    missing = [not is_listed((rules,), to) for rules in plan.allow]
    files = [file for file, is_missing in zip(plan.narrowed_by, missing[1:], strict=False) if is_missing]
    if files and not missing[0]:
        return grant_hint("host", entry, " and ".join(files))
    rest = f" (and add it to network.allow in {' and '.join(files)})" if files else ""
    return grant_hint("host", entry, plan.policy_file) + rest
