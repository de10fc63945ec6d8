"""How a command reaches its model and other APIs: by keys that stay outside, or by a login."""

import os
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from sandboxrun.agents.profile import Agent, Endpoint
from sandboxrun.errors import PolicyError, UsageError
from sandboxrun.policy.builtin import looks_secret
from sandboxrun.policy.layers import Policy
from sandboxrun.policy.schema import Credential

_NEEDS_NO_MODEL = frozenset({"--version", "-v", "-V", "--help", "-h"})


class Gateway(Struct, frozen=True):
    endpoint: Endpoint
    upstream: str
    source: str  # where the upstream was named
    keys: tuple[str, ...]  # the variables whose real values go there
    placeholders: dict[str, str]


class Access(Struct, frozen=True):
    gateways: tuple[Gateway, ...] = ()
    login: str | None = None  # the stored login, when it is in use
    hosts: tuple[str, ...] = ()  # what a login needs


def login_path(state: str, agent: Agent) -> str:
    return f"{state}/logins/{agent.name}.json"


def find_access(agent: Agent, policy: Policy, argv: Sequence[str], environ: Mapping[str, str], state: str) -> Access:
    granted = list(_credentials(policy, environ))
    # A key that the policy ties to an upstream goes nowhere else.
    tied = {name for gateway in granted for name in (*gateway.keys, *gateway.endpoint.url_env)}
    free = {name: value for name, value in environ.items() if name not in tied and value.strip()}
    login, stored = agent.profile.login, login_path(state, agent)
    has_key = any(environ.get(key, "").strip() for endpoint in agent.profile.endpoints for key in endpoint.keys)
    uses_login = bool(login) and not has_key and os.path.exists(stored)
    own = [
        _gateway(endpoint, free, needs_key=not uses_login)
        for endpoint in agent.profile.endpoints
        if free.keys() & {*endpoint.keys, *endpoint.url_env}
    ]
    if login and uses_login:
        return Access((*own, *granted), stored, login.hosts)
    if (agent.profile.endpoints or login) and not (own or granted or _passes_key(policy) or needs_no_model(argv)):
        raise _no_access(agent)
    return Access((*own, *granted))


def needs_no_model(argv: Sequence[str]) -> bool:
    return not _NEEDS_NO_MODEL.isdisjoint(argv[1:]) or list(argv[1:2]) == ["help"]


def _gateway(endpoint: Endpoint, environ: Mapping[str, str], *, needs_key: bool) -> Gateway:
    named = next((name for name in endpoint.url_env if name in environ), None)
    upstream = environ[named].strip() if named else endpoint.upstream
    upstream = upstream.rstrip("/").removesuffix(endpoint.path) if endpoint.path else upstream
    keys = tuple(key for key in endpoint.keys if key in environ)
    shown = keys or (endpoint.keys[:1] if needs_key else ())  # agents insist on one, even for a server that does not
    return Gateway(endpoint, upstream, named or "the agent's upstream", keys, {key: _placeholder(key) for key in shown})


def _credentials(policy: Policy, environ: Mapping[str, str]) -> Iterator[Gateway]:
    """One gateway for each URL variable."""
    placeholders: dict[str, str] = {}
    by_url: dict[str, tuple[str, list[Credential]]] = {}
    for rule in policy.granted("credentials"):
        credential, where = rule.pattern, f"{rule.source}: credentials"
        assert isinstance(credential, Credential)
        if not environ.get(credential.env, "").strip():
            raise UsageError(f"{where}: {credential.env} is not set", "set it in sandboxrun's own environment")
        placeholders[credential.env] = _placeholder(credential.env)
        group = by_url.setdefault(credential.url_env, (where, []))[1]
        group.append(credential)
        if credential.upstream != group[0].upstream or placeholders.keys() & by_url.keys():
            raise PolicyError(f"{where}: one variable is given two jobs", "give each upstream a url_env of its own")
    for url_env, (where, group) in by_url.items():
        keys, upstream = tuple(credential.env for credential in group), group[0].upstream
        shown = {key: placeholders[key] for key in keys}
        yield Gateway(Endpoint(keys, (url_env,), upstream), upstream, f"{where}: upstream", keys, shown)


def _placeholder(name: str) -> str:
    return f"sandboxrun-placeholder-{name.lower().replace('_', '-')}-{os.urandom(10).hex()}"


def _passes_key(policy: Policy) -> bool:
    """Whether the policy hands over a key itself, as for a provider that the profile does not know."""
    env = policy.base.settings.env
    return any(looks_secret(name) and "*" not in name for name in (*(env.pass_ or ()), *env.set))


def _no_access(agent: Agent) -> UsageError:
    endpoints = agent.profile.endpoints
    ways = [f"run `sandboxrun login {agent.name}`"] if agent.profile.login else []
    if keys := [key for endpoint in endpoints for key in endpoint.keys]:
        ways.append(f"set one of {', '.join(keys)}")
    ways += [f"set {name} to a local model's URL" for endpoint in endpoints[:1] for name in endpoint.url_env[:1]]
    return UsageError(f"{agent.name} has no key and no login inside the sandbox", ", or ".join(ways))
