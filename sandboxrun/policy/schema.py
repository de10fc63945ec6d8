"""The keys of a policy file."""

from typing import Annotated, Literal

from msgspec import Struct, field

from sandboxrun.policy.checks import Check, Requirement
from sandboxrun.policy.hosts import parse_rules
from sandboxrun.policy.sinks import Audit
from sandboxrun.policy.values import (
    Command,
    Count,
    Pattern,
    Patterns,
    Size,
    Time,
    Variable,
    check_exact_path,
    check_host_path,
    check_port,
    check_variable_pattern,
)


class Write(Struct, frozen=True):
    allow: Patterns | None = None
    deny: Patterns = ()
    review: Patterns = ()
    discard: Patterns = ()
    ignored: Literal["discard", "judge"] | None = None
    undone: Literal["refuse", "warn"] | None = None
    max_deletes: Count | None = None


class Env(Struct, frozen=True):
    pass_: tuple[Annotated[str, check_variable_pattern], ...] | None = field(default=None, name="pass")
    set: dict[Variable, str] = {}


class Guard(Struct, frozen=True):
    secrets: Literal["enforce", "passive", "off"] | None = None
    injection: Literal["enforce", "passive", "off"] | None = None
    ssrf: Literal["enforce", "passive", "off"] | None = None
    requests_per_minute: Count | None = None
    max_body: Size | None = None
    content_types: tuple[str, ...] | None = None
    ban_after: Count | None = None


class Network(Struct, frozen=True):
    allow: tuple[Annotated[str, parse_rules], ...] | None = None
    forward: tuple[Annotated[int, check_port], ...] | None = None
    guard: Guard = Guard()


class Credential(Struct, frozen=True):
    env: Variable
    upstream: str
    url_env: Variable


class Limits(Struct, frozen=True):
    timeout: Time | None = None
    memory: Size | None = None
    processes: Count | None = None
    disk: Size | None = None
    commands: Count | None = None
    turns: Count | None = None


class Users(Struct, frozen=True):
    allow: tuple[str, ...] = ()
    from_env: Variable | None = None


class Quota(Struct, frozen=True):
    name: str
    max: Count
    per: Time
    creates: Pattern | None = None  # without it, the quota counts runs
    field: str | None = None  # of each created file, for the audit trail
    max_from_env: Variable | None = None
    per_user: bool = False


class Commands(Struct, frozen=True):
    allow: tuple[Command, ...] | None = None
    deny: tuple[Command, ...] = ()


class Recovery(Struct, frozen=True):
    reprompt: Literal[0, 1, 2] | None = None
    reduce_to: str | None = None


class Settings(Struct, frozen=True):
    """What one layer says. None stands for a key that it leaves out."""

    write: Write = Write()
    hide: Patterns = ()
    reveal: tuple[Annotated[str, check_exact_path], ...] | None = None
    env: Env = Env()
    mounts: tuple[Annotated[str, check_host_path], ...] | None = None
    network: Network = Network()
    credentials: tuple[Credential, ...] | None = None
    git: Literal["scratch", "commits"] | None = None
    isolation: Literal["auto", "bwrap"] | None = None
    limits: Limits = Limits()
    agent: str | None = None
    home: Literal["fresh", "keep"] | None = None
    users: Users | None = None
    requires: tuple[Requirement, ...] = ()
    quotas: tuple[Quota, ...] = ()
    checks: tuple[Check, ...] = ()
    commands: Commands = Commands()
    recovery: Recovery = Recovery()
    audit: Audit = Audit()


class PolicyFile(Settings, frozen=True, kw_only=True):
    version: Literal[1]
    extends: str | None = None
    profiles: dict[str, Settings] = {}
