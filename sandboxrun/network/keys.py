"""The keys that the proxy adds for their hosts: the policy's credentials, and those in the user's masked settings."""

import os
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from sandboxrun.errors import PolicyError
from sandboxrun.network.authority import current_authority
from sandboxrun.network.plan import HostKey, NetworkPlan, placeholder_for, rules_of
from sandboxrun.policy.hosts import bracketed, parse_rules, share_a_host
from sandboxrun.policy.patterns import matches_wildcards
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.settings import as_variables
from sandboxrun.secrets.variables import could_be_secret
from sandboxrun.workspace.survey import Survey
lazy from sandboxrun.network.settings import keys_in_settings


def with_keys(
    plan: NetworkPlan, policy: Policy, environ: Mapping[str, str], survey: Survey, state: str = ""
) -> NetworkPlan:
    """Add the keys. Given the state folder, also add the authority with which TLS is opened for them."""
    keys, variables = list(plan.keys), dict(plan.variables)
    has_model = any(gateway.is_model for gateway in plan.gateways) or any(key.is_model for key in plan.keys)
    git_settings: list[tuple[str, str]] = []
    for rule in (rule for rule in policy.credentials if rule.value.hosts):
        name, rules = rule.value.env, rules_of(rule.value.entries)
        for opaque in policy.network.opaque:
            if any(share_a_host(opaque.value, host) for host in rule.value.hosts):
                problem = (
                    f"{opaque.source}: network.opaque: {name} cannot be added for {opaque.value} without reading it"
                )
                raise PolicyError(problem, "take the host out of one of the two")
        placeholder = variables.setdefault(name, placeholder_for(name))
        keys.append(HostKey(rules, {placeholder: environ.get(name, "").strip()}, has_turns=not has_model))
        git_settings += (setting for host in rule.value.hosts for setting in _for_git(host, placeholder))
    if git_settings:
        variables |= as_variables(*git_settings)
    if survey.masked:
        keys += keys_in_settings(survey)
    guard = replace(plan.guard, given=_given_values(policy, environ))
    authority = current_authority(state) if state and plan.reaches_hosts else plan.authority
    return replace(plan, keys=tuple(keys), variables=variables, guard=guard, authority=authority)


def _for_git(host: str, placeholder: str) -> Iterator[tuple[str, str]]:
    """Have git offer the placeholder as its password, and reach the host's ssh remotes over HTTPS."""
    answer = f"echo username=x-access-token; echo password={placeholder}"
    yield f"credential.https://{host}.helper", f'!f() {{ test "$1" != get || {{ {answer}; }}; }}; f'
    if "*" not in host:
        name = bracketed(parse_rules(host)[0].host)
        yield from ((f"url.https://{host}/.insteadOf", start) for start in (f"git@{name}:", f"ssh://git@{name}/"))


def _given_values(policy: Policy, environ: Mapping[str, str]) -> tuple[bytes, ...]:
    """Return the secrets that the policy's `env` hands to the command by name."""
    lists = policy.env.pass_
    names = (n for n in lists[0].values if all(any(matches_wildcards(p, n) for p in each.values) for each in lists))
    values = (*(environ.get(name, "") for name in names), *(rule.value for rule in policy.env.set.values()))
    return tuple(os.fsencode(value.strip()) for value in values if could_be_secret(value.strip()))
