"""The one declaration of each policy key: its type in a file, its default, and how layers combine.

Loading, the resolved `Policy`, the warnings of `sandboxrun check` and the JSON Schema all come from these lines.
"""

from functools import cached_property
from typing import Annotated, Any, Literal

from sandboxrun.policy.hosts import HostEntry, SingleHost, parse_rules, share_a_host
from sandboxrun.policy.items import Check, Credential, Quota, Requirement, Sink, Users
from sandboxrun.policy.keys import (
    Allowlists,
    Concatenated,
    EveryGiven,
    FirstGiven,
    FirstLayerList,
    FirstLayerMapping,
    Group,
    Intersected,
    Lowest,
    Section,
    Strictest,
)
from sandboxrun.policy.patterns import matches_wildcards, patterns_overlap
from sandboxrun.policy.values import (
    Command,
    Count,
    ExactPath,
    HostPath,
    Pattern,
    Port,
    Size,
    Time,
    Variable,
    VariablePattern,
    parse_size,
    parse_time,
)

LAND_CHOICES = ("exit", "turn", "auto")


class Write(Section):
    allow = Allowlists[str](Pattern, patterns_overlap)
    deny = Concatenated[str](Pattern)
    review = Concatenated[str](Pattern)
    discard = FirstLayerList[str](Pattern)
    ignored = Strictest("discard", "judge", default="discard")
    undone = Strictest("warn", "refuse", default="refuse")
    hidden = Strictest("discard", "refuse", default="refuse")
    merge = Strictest("clean", "off", default="clean")
    union = FirstLayerList[str](Pattern)
    max_deletes = Lowest(Count, default=50)


class Env(Section):
    pass_ = Allowlists[str](VariablePattern, lambda later, first: "*" in later or matches_wildcards(first, later))
    set = FirstLayerMapping(dict[Variable, str])


class GuardSettings(Section):
    secrets = Strictest("off", "passive", "enforce", default="enforce")
    injection = Strictest("off", "passive", "enforce", default="passive")
    ssrf = Strictest("off", "passive", "enforce", default="passive")
    requests_per_minute = Lowest(Count)
    max_body = Lowest(Size, parse_size)
    content_types = EveryGiven[tuple[str, ...]](tuple[str, ...])
    ban_after = Lowest(Count)


class Network(Section):
    allow = Allowlists[str | HostEntry](Annotated[str, parse_rules] | HostEntry, share_a_host)
    opaque = Intersected[str](SingleHost)
    forward = Intersected[int](Port)
    publish = Intersected[int](Port)
    guard = Group(GuardSettings)


class Limits(Section):
    timeout = Lowest(Time, parse_time)
    memory = Lowest(Size, parse_size)
    processes = Lowest(Count)
    disk = Lowest(Size, parse_size)
    commands = Lowest(Count)
    turns = Lowest(Count)
    tokens = Lowest(Count)


class Commands(Section):
    allow = EveryGiven[tuple[str, ...]](tuple[Command, ...])
    deny = Concatenated[str](Command)


class Retries(Section):
    reprompt = Lowest(Literal[0, 1, 2])
    reduce_to = FirstGiven[str](str)


class Audit(Section):
    sinks = Concatenated[Sink](Sink)
    programs = Strictest(False, True, default=True, kind=bool)


class Policy(Section):
    """The combined result of a stack of layers."""

    write = Group(Write)
    hide = Concatenated[str](Pattern)
    reveal = Intersected[str](ExactPath)
    env = Group(Env)
    mounts = Intersected[str](HostPath)
    network = Group(Network)
    credentials = Intersected[Credential](Credential)
    git = Strictest("follow", "commits", "scratch", default="scratch")
    land = Strictest("exit", default="exit", kind=Literal[LAND_CHOICES])
    isolation = Strictest("auto", "bwrap", default="auto")
    limits = Group(Limits)
    agent = Strictest("none", default="auto", kind=str)
    home = Strictest("keep", "fresh", default="fresh")
    users = EveryGiven[Users](Users)
    requires = Concatenated[Requirement](Requirement)
    quotas = Concatenated[Quota](Quota)
    checks = Concatenated[Check](Check)
    commands = Group(Commands)
    recovery = Group(Retries)
    audit = Group(Audit)

    @property
    def controls_programs(self) -> bool:
        return bool(self.limits.commands or self.commands.allow or self.commands.deny)

    @cached_property
    def secret_variables(self) -> set[str]:
        """The variables that the policy names as holding a key or token, also where a later layer withholds one."""
        keys = {rule.value.env for rule in Policy(self.layers[:1]).credentials}
        return keys | {name for sink in self.audit.sinks for name in sink.value.variables}


class PolicyFile(Policy):
    """The keys that only the top of a file has."""

    version = FirstGiven[int](Literal[1], is_required=True)
    extends = FirstGiven[str](str)
    profiles = FirstGiven[dict[str, dict[str, Any]]](dict[str, Policy])
