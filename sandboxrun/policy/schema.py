"""The keys of a policy file. An Annotated function checks the value, and raises ValueError with the fix."""

import re
from typing import Annotated, Literal

from msgspec import Struct, field

from sandboxrun.policy.hosts import parse_rules
from sandboxrun.policy.patterns import check_pattern
from sandboxrun.policy.units import parse_size, parse_time


def _check_exact_path(path: str) -> None:
    check_pattern(path)
    if "*" in path:
        raise ValueError("this key takes exact paths; list each one")


def _check_variable(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name has only letters, digits and _")


def _check_variable_pattern(name: str) -> None:
    _check_variable(name.replace("*", "_"))


def _check_host_path(path: str) -> None:
    if not path.startswith(("/", "~/")):
        raise ValueError("a host path starts with / or ~/")


def _check_count(number: int) -> None:
    if number < 0:
        raise ValueError("it cannot be negative")


def _check_port(port: int) -> None:
    if not 1024 <= port <= 65535:
        raise ValueError("a forwarded port is between 1024 and 65535; list others under network.allow")


Count = Annotated[int, _check_count]
Size = Annotated[str, parse_size]
Time = Annotated[str, parse_time]
Pattern = Annotated[str, check_pattern]
Patterns = tuple[Pattern, ...]
Variable = Annotated[str, _check_variable]


class Write(Struct, frozen=True):
    allow: Patterns | None = None
    deny: Patterns = ()
    review: Patterns = ()
    discard: Patterns = ()
    ignored: Literal["discard", "judge"] | None = None
    undone: Literal["refuse", "warn"] | None = None
    max_deletes: Count | None = None


class Env(Struct, frozen=True):
    pass_: tuple[Annotated[str, _check_variable_pattern], ...] | None = field(default=None, name="pass")
    set: dict[Variable, str] = {}


class Network(Struct, frozen=True):
    allow: tuple[Annotated[str, parse_rules], ...] | None = None
    forward: tuple[Annotated[int, _check_port], ...] | None = None


class Credential(Struct, frozen=True):
    env: Variable
    upstream: str
    url_env: Variable


class Limits(Struct, frozen=True):
    timeout: Time | None = None
    memory: Size | None = None
    processes: Count | None = None
    disk: Size | None = None


class Settings(Struct, frozen=True):
    """What one layer says. None stands for a key that it leaves out."""

    write: Write = Write()
    hide: Patterns = ()
    reveal: tuple[Annotated[str, _check_exact_path], ...] | None = None
    env: Env = Env()
    mounts: tuple[Annotated[str, _check_host_path], ...] | None = None
    network: Network = Network()
    credentials: tuple[Credential, ...] | None = None
    git: Literal["scratch", "commits"] | None = None
    limits: Limits = Limits()
    agent: str | None = None
    home: Literal["fresh", "keep"] | None = None


class PolicyFile(Settings, frozen=True, kw_only=True):
    version: Literal[1]
