"""Rules that load, but can never have the effect that their author meant."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from sandboxrun.policy import builtin
from sandboxrun.policy.hosts import DEFAULT_PORTS, Destination, parse_rules
from sandboxrun.policy.layers import Layer, Policy
from sandboxrun.policy.patterns import Permitting, Rule, ancestors, is_within
from sandboxrun.policy.rules import Rules
from sandboxrun.policy.units import parse_size, parse_time

Doubt = tuple[Rule, str]
_ANY = "q0z0q"  # stands for a wildcard: a rule that takes this name takes every name
_STRICT = {
    "git": "scratch",
    "home": "fresh",
    "agent": "none",
    "isolation": "bwrap",
    "write.ignored": "judge",
    "write.undone": "refuse",
    **{f"network.guard.{name}": "enforce" for name in ("secrets", "injection", "ssrf")},
}
_LIMITS: dict[str, Callable[[Any], float]] = {
    "limits.timeout": parse_time,
    "limits.memory": parse_size,
    "limits.disk": parse_size,
    **dict.fromkeys(("limits.processes", "limits.commands", "limits.turns", "write.max_deletes"), float),
    "network.guard.max_body": parse_size,
    "network.guard.requests_per_minute": float,
}


def doubts(rules: Rules, repo: str) -> Iterator[Doubt]:
    policy = rules.policy
    for layer in policy.layers:
        yield from _dead_paths(rules, layer, repo)
        for rule in layer.rules("env.pass"):
            if "*" in rule.pattern and builtin.looks_secret(rule.pattern.replace("*", _ANY)):
                yield rule, "never matches: a wildcard passes no secret-looking name; spell the name out"
        for rule in layer.rules("reveal"):
            if hide := rules.hide.match(_sample(rule.pattern)):
                yield rule, f"has no effect: hide has '{hide.pattern}', and reveal lifts only the built-in secrets"
    for layer in policy.layers[1:]:
        for rule in _widenings(policy, layer):
            yield rule, f"has no effect: a later layer can only narrow; grant it in {policy.base.name}"


def _dead_paths(rules: Rules, layer: Layer, repo: str) -> Iterator[Doubt]:
    for key in ("write.allow", "write.deny", "write.review", "write.discard", "hide"):
        for rule in layer.rules(key):
            if rule.pattern.startswith(repo + "/") and repo.count("/") > 1:
                yield rule, "never matches: write it from the repository's top, not from the machine's"
    for rule in layer.rules("write.allow"):
        if reason := _shadow(rules, _sample(rule.pattern)):
            yield rule, f"never matches: {reason}"
        elif "?" in rule.pattern:
            yield rule, "matches only a real '?': the wildcards here are * and **"
    if layer is rules.policy.base or layer.settings.write.allow:
        triggers = [*layer.rules("write.review"), *_triggers(layer)]
        for rule in triggers:
            is_anchored = rule.key != "write.review" or "/" in rule.pattern.rstrip("/")
            if is_anchored and not any(_overlap(rule, allow) for allow in layer.rules("write.allow")):
                yield rule, "never matches: write.allow permits no such path"


def _triggers(layer: Layer) -> Iterator[Rule]:
    for n, check in enumerate(layer.settings.checks):
        if not check.beside:
            yield from (Rule("checks", pattern, layer.source(f"checks[{n}]")) for pattern in check.patterns)
    for n, quota in enumerate(layer.settings.quotas):
        if quota.creates:
            yield Rule("quotas", quota.creates, layer.source(f"quotas[{n}].creates"))


def _names(pattern: str) -> list[str]:
    return pattern.strip("/").removeprefix("./").split("/")


def _sample(pattern: str) -> str:
    """A path that stands for all that the pattern permits."""
    path = "/".join(_names(pattern)) + "/**" * pattern.endswith("/")
    return path.replace("**", f"{_ANY}/{_ANY}").replace("*", _ANY)


def _shadow(rules: Rules, path: str) -> str | None:
    if any(map(builtin.is_git, path.split("/"))):
        return ".git is never promoted; see `git: commits`"
    if rule := rules.hide.match(path) or rules.deny.match(path):
        return f"{rule.key} has '{rule.pattern}' ({rule.source}), which wins"
    if any(rules.hides(place, place != path) for place in (path, *ancestors(path))):
        return "it is a built-in secret; list it under reveal if it holds none"
    return None


def _overlap(one: Rule, other: Rule) -> bool:
    """False only where no path can match both."""
    first, second = (
        "/".join(takewhile(lambda name: not set(name) & set("*?["), _names(rule.pattern))) for rule in (one, other)
    )
    if one.key == "write.review":
        first, second = first.lower(), second.lower()
    elif "*" in one.pattern and "**" not in one.pattern and "/" not in one.pattern and "/" in second:
        return False  # `*.py` is anchored at the top
    return is_within(first, second) or is_within(second, first)


def _widenings(policy: Policy, layer: Layer) -> Iterator[Rule]:
    base = policy.base
    for rule in layer.rules("write.allow"):
        if not any(_overlap(rule, granted) for granted in base.rules("write.allow")):
            yield rule
    for key in ("mounts", "reveal", "network.forward", "credentials", "write.discard"):
        for rule in layer.rules(key):
            if rule.pattern not in (base.get(key) or ()):
                yield Rule(key, str(getattr(rule.pattern, "env", rule.pattern)), rule.source)
    passed = Permitting(base.rules("env.pass"), lambda _: False)
    yield from (rule for rule in layer.rules("env.pass") if "*" not in rule.pattern and not passed.match(rule.pattern))
    for name, value in layer.settings.env.set.items():
        if base.settings.env.set.get(name) != value:
            yield Rule("env.set", name, layer.source(f"env.set.{name}"))
    for rule in layer.rules("network.allow"):
        if not any(_share_a_host(rule.pattern, entry) for entry in base.get("network.allow") or ()):
            yield rule
    yield from _looser_values(base, layer)


def _looser_values(base: Layer, layer: Layer) -> Iterator[Rule]:
    for key, strict in _STRICT.items():
        value = layer.get(key)
        is_default = base.get(key) is None and value in ("auto", "discard")
        if value not in (None, strict, base.get(key)) and not is_default and base.get(key) != "off":
            yield Rule(key, value, layer.source(key))
    for key, parse in _LIMITS.items():
        if None not in (layer.get(key), base.get(key)) and parse(layer.get(key)) > parse(base.get(key)):
            yield Rule(key, str(layer.get(key)), layer.source(key))


def _share_a_host(one: str, other: str) -> bool:
    return any(
        wide.matches(Destination(f"{_ANY}." * narrow.wildcard + narrow.host, port))
        for first, second in ((one, other), (other, one))
        for wide in parse_rules(first)
        for narrow in parse_rules(second)
        for port in ((narrow.port,) if narrow.port else DEFAULT_PORTS)
    )
