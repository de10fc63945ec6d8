"""The parts of a profile that say how an agent reaches its model: endpoints, the choice of one, and a login."""

import re
from functools import reduce
from typing import Annotated, Any, Literal

from msgspec import Struct

from sandboxrun.network.plan import parse_url
from sandboxrun.policy.hosts import HostEntry, parse_rules
from sandboxrun.policy.values import Variable
lazy from sandboxrun.network.routes import check_route


def _check_home_path(path: str) -> None:
    if {"", ".", "..", "~"} & set(path.split("/")):
        raise ValueError("write a plain path below the home folder, such as .config/tool/settings.json")


def _check_route(text: str) -> None:
    check_route(re.sub(r"\$\{\w+\}", "x", text))


HomePath = Annotated[str, _check_home_path]
Hosts = tuple[Annotated[str, parse_rules], ...]
HomeSettings = dict[HomePath, dict[str, Any]]  # settings to merge into JSON or TOML files of the private home


class Endpoint(Struct, frozen=True):
    """A model provider. It is in use when one of its keys or URL variables is set, unless it has `when`."""

    keys: tuple[Variable, ...]  # each one that is set becomes a placeholder
    url_env: tuple[Variable, ...]  # the first that is set overrides `upstream`; inside, all name the gateway
    upstream: str
    path: str = ""  # what this agent expects a base URL to end in
    routes: tuple[Annotated[str, _check_route], ...] = ()  # the only requests that get the key, if any are listed
    env: dict[Variable, str] = {}
    home: HomeSettings = {}

    when: tuple[Variable, ...] = ()  # if all of these are on, the user has chosen this endpoint, and no other is used
    sign: Literal["key", "aws", "google", "none"] = "key"  # what a chosen endpoint uses if none of its keys is set
    values: dict[str, tuple[Variable, ...]] = {}  # each ${name} in `upstream`, `routes` and `env`, and its variables
    defaults: dict[str, str] = {}  # for those values
    upstreams: dict[str, str] = {}  # for each ${region} that `upstream` does not fit


class SettingsLayer(Struct, frozen=True):
    """A file of settings that an option of the agent puts on top of the usual one."""

    options: tuple[str, ...]
    file: HomePath  # ${name} stands for the option's value


class ProviderChoice(Struct, frozen=True):
    """Where the user's own settings choose a provider. A field is dotted."""

    file: HomePath
    layer: SettingsLayer | None = None
    env: str = ""  # the field that holds variables
    name: str = ""  # the field that names the provider
    usual: tuple[str, ...] = ()  # the names that leave the choice to keys and logins
    names: dict[str, Variable] = {}  # the names that stand for a variable in `when`
    tables: str = ""  # the field that describes providers by their names, as codex's `model_providers` does
    unserved: tuple[Variable, ...] = ()  # variables that choose a provider for which there is no endpoint


class Refresh(Struct, frozen=True):
    """How an OAuth token is renewed. A field of the login's file is dotted."""

    url: Annotated[str, parse_url]
    saves: dict[str, str]  # the field that holds each token of the reply
    fields: dict[str, str] = {}  # what is sent besides the grant type and the refresh token
    format: Literal["form", "json"] = "form"
    expires: str = ""  # the field with the time of expiry in milliseconds; without it, a JWT's own is used

    def __post_init__(self) -> None:
        if not {"access_token", "refresh_token"} <= self.saves.keys():
            raise ValueError("`saves` must name the fields of access_token and refresh_token")


class LoginKey(Struct, frozen=True):
    """An access token or a key in a login's file, and the only requests that get it."""

    field: str
    model: tuple[Annotated[str, parse_rules] | HostEntry, ...]
    account: tuple[HostEntry, ...] = ()  # requests that count as no turn
    refresh: Refresh | None = None


class Login(Struct, frozen=True):
    command: tuple[str, ...]
    file: HomePath  # the JSON file that the command writes
    keys: tuple[LoginKey, ...] = ()
    tokens: tuple[str, ...] = ()  # more fields that hold a secret, though their names do not say so
    claims: tuple[str, ...] = ()  # what the agent reads from a JWT
    hosts: Hosts = ()
    sign_in_hosts: Hosts = ()  # more hosts, which only the login command may reach


def field_of(content: Any, field: str) -> Any:
    """Return the value of a dotted field, or None."""
    return reduce(lambda node, name: node.get(name) if isinstance(node, dict) else None, field.split("."), content)
