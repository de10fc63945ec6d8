"""How a command reaches its model and other APIs: by keys that stay outside, or by a login."""

import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from sandboxrun import log
from sandboxrun.agents.endpoints import Endpoint
from sandboxrun.agents.profile import NO_AGENT, Agent, load_agent, login_path, needs_no_model, own_files
from sandboxrun.errors import PolicyError, UsageError
from sandboxrun.network.plan import GatewaySpec, HostKey, Signer, credential_gateways, placeholder_for
from sandboxrun.policy.schema import Policy
from sandboxrun.secrets.detectors import Secret
from sandboxrun.secrets.variables import is_secret_variable, secrets_in_environment
lazy from sandboxrun.agents.lending import LentLogin
lazy from sandboxrun.agents.login import login_secrets
lazy from sandboxrun.agents.providers import find_providers


class Access(Struct, frozen=True):
    gateways: tuple[GatewaySpec, ...] = ()
    login: bytes | None = None  # the agent's file of credentials, with placeholders, if the run uses a login
    hosts: tuple[str, ...] = ()  # the hosts that the login needs
    keys: tuple[HostKey, ...] = ()  # the tokens of the login
    endpoints: tuple[Endpoint, ...] = ()  # those of the agent's that the run can use


def find_access(agent: Agent, policy: Policy, argv: Sequence[str], environ: Mapping[str, str], state: str) -> Access:
    granted = list(credential_gateways(policy, environ))
    if agent is NO_AGENT:
        return Access(tuple(granted))
    # A key that the policy ties to an upstream goes nowhere else.
    tied = {name for rule in policy.credentials for name in (rule.value.env, rule.value.url_env) if name}
    try:
        providers = find_providers(agent, argv, environ, tied)
    except UsageError:
        if needs_no_model(argv):
            return Access(tuple(granted))
        raise
    endpoints, free, signers = providers.endpoints, providers.environ, providers.signers
    login, stored = agent.profile.login, login_path(state, agent)
    has_key = any(key in free or environ.get(key, "").strip() for endpoint in endpoints for key in endpoint.keys)
    used = [each for each in endpoints if providers.is_chosen or free.keys() & {*each.keys, *each.url_env}]
    if login and not (has_key or providers.is_chosen) and os.path.exists(stored):
        lent = LentLogin(agent, login, stored)
        own = [_gateway(each, free, (*lent.signers_for(each.upstream), *signers), needs_key=False) for each in used]
        return Access((*own, *granted), lent.shown, login.hosts, tuple(lent.host_keys(signers)), endpoints)
    own = [_gateway(each, free, signers, needs_key=not each.when) for each in used]
    # The policy may pass a key itself, as for a provider that the profile does not know.
    passed = (*policy.env.pass_[0].values, *policy.env.set)
    passed_keys = (name for name in passed if is_secret_variable(name) and "*" not in name)
    if (endpoints or login) and not (own or tied or any(passed_keys) or needs_no_model(argv)):
        raise _no_access(agent)
    return Access((*own, *granted), endpoints=endpoints)


def agent_secrets(environ: Mapping[str, str], state: str) -> Iterator[Secret]:
    """Yield the tokens of stored logins, and the keys that the user's own agent profiles name."""
    if os.path.isdir(f"{state}/logins"):
        yield from login_secrets(state)
    for name in (files := own_files(environ)):
        with log.best_effort(f"read the profile {name}", PolicyError):
            profile = load_agent(name, files).profile
            keys = {key: environ[key] for endpoint in profile.endpoints for key in endpoint.keys if key in environ}
            yield from secrets_in_environment(keys, keys, ())


def _gateway(
    endpoint: Endpoint, environ: Mapping[str, str], signers: tuple[Signer, ...], *, needs_key: bool
) -> GatewaySpec:
    named = next((name for name in endpoint.url_env if name in environ), None)
    upstream = environ[named].strip() if named else endpoint.upstream
    if endpoint.path:
        upstream = upstream.rstrip("/").removesuffix(endpoint.path)
    keys = tuple(key for key in endpoint.keys if key in environ)
    shown = keys or (endpoint.keys[:1] if needs_key else ())  # agents demand a key even if the server needs none
    return GatewaySpec(
        upstream=upstream,
        source=named or "the agent's upstream",
        url_variables=endpoint.url_env,
        keys=keys,
        placeholders={key: placeholder_for(key) for key in shown},
        path=endpoint.path,
        is_model=True,
        routes=endpoint.routes,
        signers=signers,
        environ=environ,
    )


def _no_access(agent: Agent) -> UsageError:
    endpoints = [each for each in agent.profile.endpoints if not each.when]
    ways = [f"run `sandboxrun login {agent.name}`"] if agent.profile.login else []
    if keys := [key for endpoint in endpoints for key in endpoint.keys]:
        ways.append(f"set one of {', '.join(keys)}")
    ways += [f"set {name} to a local model's URL" for endpoint in endpoints[:1] for name in endpoint.url_env[:1]]
    return UsageError(f"{agent.name} has no key and no login inside the sandbox", ", or ".join(ways))
