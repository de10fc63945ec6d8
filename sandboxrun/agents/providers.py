"""The provider that the user has chosen for an agent, such as Bedrock. It is served or it is an error."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
lazy from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.agents.endpoints import Endpoint, ProviderChoice, field_of
from sandboxrun.agents.formats import merged, parse_settings
from sandboxrun.agents.profile import Agent, expand
from sandboxrun.errors import UsageError
from sandboxrun.fs.host import head
from sandboxrun.network.plan import Signer
from sandboxrun.repo.state import home_folder
from sandboxrun.secrets.variables import is_secret_variable, looks_random
lazy from sandboxrun.network.clouds import BedrockSigner, FixedHeaders, VertexSigner

_MAX_BYTES = 1 << 22
_TRUE = ("1", "true", "yes", "on")


class Providers(Struct, frozen=True):
    endpoints: tuple[Endpoint, ...]  # those that the run can use
    environ: Mapping[str, str]  # holds their keys
    signers: tuple[Signer, ...] = ()  # what is added to a request besides a key
    is_chosen: bool = True  # the user has chosen the one endpoint, so no key or login decides


def find_providers(agent: Agent, argv: Sequence[str], environ: Mapping[str, str], tied: Container[str]) -> Providers:
    """Read the user's variables and settings. The variables in `tied` belong to the policy, and do not count."""
    choice = agent.profile.provider or ProviderChoice("")
    settings = _user_settings(choice, argv, home_folder(environ)) if choice.file else {}
    if isinstance(variables := field_of(settings, choice.env), dict):
        environ = {**environ, **{name: str(value) for name, value in variables.items() if value is not None}}
    environ = {name: value for name, value in environ.items() if name not in tied and value.strip()}
    found = _choose(agent, choice, settings, environ)
    if (variable := agent.profile.headers_env) and variable in found.environ:
        return replace(found, signers=(*_custom_headers(variable, found.environ[variable]), *found.signers))
    return found


def _choose(agent: Agent, choice: ProviderChoice, settings: Any, environ: Mapping[str, str]) -> Providers:
    on = {name for name, value in environ.items() if value.strip().lower() in _TRUE}
    if choice.name and (name := field_of(settings, choice.name)) not in (None, *choice.usual):
        if str(name) not in choice.names:
            return _from_table(agent, choice, str(name), field_of(settings, choice.tables), environ)
        on.add(choice.names[name])
    if unserved := on.intersection(choice.unserved):
        problem = f"{min(unserved)} chooses a provider that sandboxrun cannot serve"
        raise UsageError(problem, f"unset it, or make it an endpoint in a copy of {agent.name}'s profile")
    endpoints = agent.profile.endpoints
    if endpoint := next((each for each in endpoints if each.when and on.issuperset(each.when)), None):
        return _from_endpoint(endpoint, environ)
    return Providers(tuple(each for each in endpoints if not each.when), environ, is_chosen=False)


def _custom_headers(variable: str, text: str) -> tuple[Signer, ...]:
    """Return what adds the headers of a variable that holds one `Name: value` on each line."""
    lines = [line.partition(":") for line in text.splitlines() if line.strip()]
    if not all(colon and re.fullmatch(r"[\w-]+", name.strip(), re.ASCII) for name, colon, _ in lines):
        raise UsageError(f"{variable} has a line that is no header", "write one `Name: value` on each line")
    return _fixed({name.strip(): value.strip() for name, _, value in lines})


def _fixed(headers: Mapping[str, str]) -> tuple[Signer, ...]:
    return (FixedHeaders(headers, _secrets_in(headers)),) if headers else ()


def _secrets_in(headers: Mapping[str, str]) -> Iterable[str]:
    """Yield only what looks secret. Masking a plain word such as "production" would damage the model's replies."""
    for name, value in headers.items():
        if is_secret_variable(name.replace("-", "_")) or looks_random(value):
            yield from (value, re.sub(r"(?i)^(bearer|basic|token) +", "", value))


def _user_settings(choice: ProviderChoice, argv: Sequence[str], home: str) -> Any:
    """Return the user's settings, with those on top that an option of the command selects."""
    files, settings = [choice.file], dict[str, Any]()
    if layer := choice.layer:
        options = "|".join(map(re.escape, layer.options))
        names = re.findall(rf"\0(?:{options})[\0=]?([\w.-]+)(?![^\0])", "\0".join(argv))
        files += (expand(layer.file, {"name": name}) for name in names[-1:])
    for file in files:
        with suppress(OSError, ValueError, RecursionError):  # carrying the settings reports a damaged file
            settings = merged(settings, parse_settings(file, head(f"{home}/{file}", _MAX_BYTES)))
    return settings


def _from_endpoint(endpoint: Endpoint, environ: Mapping[str, str]) -> Providers:
    values = {name: _first_set(environ, variables) for name, variables in endpoint.values.items()}
    signers: tuple[Signer, ...] = ()
    has_key = bool(_first_set(environ, endpoint.keys))
    if not has_key and endpoint.sign == "aws":
        aws = BedrockSigner(environ, values.get("region", ""))
        aws.region = values["region"] = aws.region or endpoint.defaults.get("region", "")
        signers = (aws,)
    elif not has_key and endpoint.sign == "google":
        google = VertexSigner(environ)
        values["project"], signers = values.get("project") or google.project, (google,)
    elif not has_key and endpoint.sign == "key":
        problem = f"{endpoint.when[0]} chooses a provider that sandboxrun can serve only with a key"
        raise UsageError(problem, f"set {' or '.join(endpoint.keys)}")
    values = endpoint.defaults | {name: value for name, value in values.items() if value}
    upstream = _first_set(environ, endpoint.url_env) or endpoint.upstreams.get(values.get("region", ""))
    upstream = upstream or endpoint.upstream
    for name in re.findall(r"\$\{(\w+)\}", " ".join((upstream, *endpoint.routes))):
        if not re.fullmatch(r"[\w.:-]+", values.get(name, ""), re.ASCII):
            variables = " or ".join(endpoint.values.get(name, ()))
            raise UsageError(f"{endpoint.when[0]} chooses a provider that needs a {name}", f"set {variables}")
    upstream, routes, env = expand((upstream, endpoint.routes, endpoint.env), values)
    return Providers((replace(endpoint, upstream=upstream, routes=tuple(routes), env=env),), environ, signers)


def _from_table(agent: Agent, choice: ProviderChoice, name: str, tables: Any, environ: Mapping[str, str]) -> Providers:
    """Serve a provider that is described as codex's `model_providers` do it, through the profile's first endpoint."""
    table = tables.get(name) if isinstance(tables, dict) else None
    problem = f"your settings of {agent.name} choose the provider '{name}'"
    if not (isinstance(table, dict) and isinstance(table.get("base_url"), str)):
        hint = f"give it a base_url under {choice.tables}" if choice.tables else f"change {choice.name}"
        raise UsageError(f"{problem}, which sandboxrun cannot serve", f"{hint} in ~/{choice.file}")
    if unserved := next((key for key in ("auth", "aws", "requires_openai_auth") if table.get(key)), None):
        raise UsageError(f"{problem}, whose `{unserved}` sandboxrun cannot serve", "give it an env_key instead")
    query, headers, named = (
        {key: str(value) for key, value in table[part].items()} if isinstance(table.get(part), dict) else {}
        for part in ("query_params", "http_headers", "env_http_headers")
    )
    headers |= {header: environ[variable].strip() for header, variable in named.items() if variable in environ}
    endpoint, variable = agent.profile.endpoints[0], table.get("env_key")
    if variable and variable not in environ:
        raise UsageError(f"{problem}, whose key is not set", f"set {variable}")
    key = environ[variable] if variable else table.get("experimental_bearer_token")
    upstream = table["base_url"] + f"?{urlencode(query)}" * bool(query)
    keys = {endpoint.keys[0]: str(key)} if key else {}
    return Providers((replace(endpoint, upstream=upstream),), keys, _fixed(headers))


def _first_set(environ: Mapping[str, str], variables: Iterable[str]) -> str:
    return next((environ[name].strip() for name in variables if name in environ), "")
