"""Grants: what the user adds to the default policy, for one repository or for one run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import Damaged, UsageError
from sandboxrun.fs import stored
from sandboxrun.fs.host import identity_of
from sandboxrun.fs.paths import is_within, is_within_any, relative_to
from sandboxrun.policy.hints import GRANT_KEYS, GrantKind
from sandboxrun.policy.hosts import parse_rules
from sandboxrun.policy.items import Credential
from sandboxrun.policy.keys import Layer
from sandboxrun.policy.schema import Policy
from sandboxrun.policy.values import check_exact_path, check_variable
from sandboxrun.repo.state import Location, config_folder, home_folder, path_digest

_NARROW_IT = "name only the folder that the command needs"
_CREDENTIALS = {  # the variable of each, its hosts, and the command that prints it
    "github": ("GH_TOKEN", ("github.com", "api.github.com", "uploads.github.com"), ("gh", "auth", "token"))
}


class UserGrants(Struct, frozen=True, omit_defaults=True):
    host: tuple[str, ...] = ()
    mount: tuple[str, ...] = ()  # absolute paths
    reveal: tuple[str, ...] = ()  # paths from the top of the repository
    env: tuple[str, ...] = ()  # NAME passes a variable on, and NAME=VALUE sets it
    credential: tuple[str, ...] = ()  # names, such as github

    def __iter__(self) -> Iterator[tuple[GrantKind, str]]:
        return ((kind, value) for kind in GRANT_KEYS for value in getattr(self, kind))

    def __bool__(self) -> bool:
        return any(self)

    def __or__(self, later: UserGrants) -> UserGrants:
        grants = self
        for kind, value in later:
            grants = grants.without(kind, value)
            grants = replace(grants, **{kind: (*getattr(grants, kind), value)})
        return grants

    def without(self, kind: GrantKind, value: str) -> UserGrants:
        rest = (each for each in getattr(self, kind) if subject_of(kind, each) != subject_of(kind, value))
        return replace(self, **{kind: tuple(rest)})

    @property
    def descriptions(self) -> tuple[str, ...]:
        return tuple(f"{kind} {subject_of(kind, value)}" for kind, value in self)


NO_GRANTS = UserGrants()


def named_credentials() -> dict[str, Credential]:
    """Return the credentials that `allow credential` offers."""
    return {name: Credential(env, hosts=hosts, from_command=argv) for name, (env, hosts, argv) in _CREDENTIALS.items()}


def subject_of(kind: GrantKind, value: str) -> str:
    """Return what a grant is about. This leaves out a variable's value, which may be a secret."""
    return value.partition("=")[0] if kind == "env" else value


def resolve_grant(kind: GrantKind, value: str, cwd: str, repo: str, environ: Mapping[str, str]) -> str:
    """Return a value as it is stored: a mount as an absolute path, and a revealed file from the repository's top."""
    if kind == "mount":
        path = home_folder(environ) + value[1:] if value.partition("/")[0] == "~" else value
        return os.path.normpath(os.path.join(cwd, path))
    if kind == "reveal":
        start = os.path.realpath(cwd)
        path = os.path.normpath(os.path.join(start if is_within(start, repo) else repo, value))
        return relative_to(path, repo) if is_within(path, repo) else path
    return value


def validate_grants(given: UserGrants, cwd: str, location: Location, environ: Mapping[str, str]) -> UserGrants:
    """Return the grants as they are stored, or raise an error that names the first one which cannot be given."""
    grants = NO_GRANTS
    for kind, typed in given:
        value = resolve_grant(kind, typed, cwd, location.repo, environ)
        try:
            _check(kind, value if typed else "", location, environ)
        except ValueError as error:
            raise UsageError(f"the {kind} '{subject_of(kind, typed)}' cannot be allowed", str(error)) from None
        grants |= UserGrants(**{kind: (value,)})
    return grants


def grants_file(repo: str, environ: Mapping[str, str]) -> str:
    """Return the path of a repository's grants. It stays the same after a move, and differs for a new clone."""
    anchor = f"{repo}/.git" if os.path.isdir(f"{repo}/.git") and not os.path.islink(f"{repo}/.git") else repo
    name = identity_of(anchor) or f"{os.stat(anchor).st_ino}-{path_digest(repo)}"
    return f"{config_folder(environ)}/grants/{name}.json"


def load_grants(repo: str, environ: Mapping[str, str]) -> UserGrants:
    """Read a repository's stored grants. They are ignored if their file is inside the repository."""
    if not os.path.isdir(f"{config_folder(environ)}/grants"):
        return NO_GRANTS
    if not os.path.exists(path := grants_file(repo, environ)) or is_within(os.path.realpath(path), repo):
        return NO_GRANTS
    try:
        return stored.load(path, UserGrants)
    except Damaged:
        raise UsageError(f"the grants in {path} cannot be read", "delete that file, and allow them again") from None


def spelled_as_in(later: Policy, grants: UserGrants, environ: Mapping[str, str]) -> UserGrants:
    """Spell each granted path as a later layer does. That layer drops every path that it does not list exactly."""
    mounts = {resolve_grant("mount", rule.value, "/", "", environ): rule.value for rule in later.mounts}
    files = {os.path.normpath(rule.value.strip("/")): rule.value for rule in later.reveal}
    mount = tuple(mounts.get(path, path) for path in grants.mount)
    return replace(grants, mount=mount, reveal=tuple(files.get(path, path) for path in grants.reveal))


def widen_layers(layers: Sequence[Layer], grants: UserGrants) -> list[Layer]:
    """Add the grants to the first layer, and to each later layer that has the same key and would drop them."""
    settings = dict(each.split("=", 1) for each in grants.env if "=" in each)
    lists = {key: getattr(grants, kind) for kind, key in GRANT_KEYS.items()}
    lists["env.pass"] = tuple(each for each in grants.env if "=" not in each)
    lists["credentials"] = tuple(named_credentials()[name] for name in grants.credential)
    result = list(layers)
    for number, layer in enumerate(layers):
        values = layer.values
        for key, added in lists.items():
            values = _extended(values, key, added, is_first=not number) if added else values
        if settings and not number:
            env = values.get("env") or {}
            values = values | {"env": env | {"set": (env.get("set") or {}) | settings}}
        result[number] = replace(layer, values=values)
    return result


def _extended(values: dict[str, Any], key: str, added: tuple[Any, ...], *, is_first: bool) -> dict[str, Any]:
    name, _, rest = key.partition(".")
    if values.get(name) is None and not is_first:
        return values
    if rest:
        return values | {name: _extended(values.get(name) or {}, rest, added, is_first=is_first)}
    return values | {name: (*(values.get(name) or ()), *added)}


def _check(kind: GrantKind, value: str, location: Location, environ: Mapping[str, str]) -> None:
    if not subject_of(kind, value) or "\0" in value or value.encode(errors="replace").decode() != value:
        raise ValueError("give a value that is neither empty nor binary")
    if kind == "host":
        parse_rules(value)
    elif kind == "credential":
        if value not in _CREDENTIALS:
            raise ValueError(f"choose from {', '.join(_CREDENTIALS)}, or write a policy with `credentials`")
    elif kind == "env":
        check_variable(subject_of(kind, value))
    elif kind == "reveal":
        if os.path.isabs(value):
            raise ValueError("it is outside the repository; use `mount` for such a path")
        check_exact_path(value)
    elif fault := mount_fault(value, location, environ):
        raise ValueError("; ".join(fault))
    else:  # a policy may mount a folder above the state folder, but a grant is given with less thought
        real, own = os.path.realpath(value), map(os.path.realpath, (config_folder(environ), location.state))
        if any(is_within(real, folder) or is_within(folder, real) for folder in own):
            raise ValueError(f"it overlaps sandboxrun's configuration or state; {_NARROW_IT}")


def mount_fault(path: str, location: Location, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Say why neither a policy nor a grant can mount a path of the host, and what to do instead."""
    real = os.path.realpath(path)
    if not os.path.exists(real):
        return "it does not exist", "check the path"
    if real == "/" or is_within(os.path.realpath(home_folder(environ)), real):
        return "it holds your whole home folder", _NARROW_IT
    if is_within_any(real, location.repo, os.path.realpath(location.state), "/proc", "/dev"):
        return "it is in the repository, the state folder, /proc or /dev", "leave it out"
    if not (os.path.isfile(real) or os.path.isdir(real)):
        return "it is a socket, FIFO or device", "reach a service by allowing the host localhost:PORT"
    return None
