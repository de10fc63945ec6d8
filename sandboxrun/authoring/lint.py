"""`sandboxrun check`: finding the rules that load, but can never have the effect that their author meant."""

from collections.abc import Iterator
from typing import Any

from sandboxrun.admission.ineffective import ineffective_lines, line_warning
from sandboxrun.agents.profile import find_agent
from sandboxrun.authoring.inspection import rules_for
from sandboxrun.caller import Caller
from sandboxrun.checks.reading import Unreadable
from sandboxrun.errors import PolicyError
from sandboxrun.fs.paths import ancestors
from sandboxrun.judge import builtin
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.rules import Rules
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.load import Source, profile_names, with_profile
from sandboxrun.policy.patterns import components, patterns_overlap
from sandboxrun.policy.schema import Policy
from sandboxrun.secrets.variables import is_secret_variable
lazy from sandboxrun.checks.schemas import schema_faults

_ANY = "q0z0q"  # stands for a wildcard: a rule that matches this name matches every name
type _Warning = tuple[Rule[Any], str]


def check_policy(caller: Caller, sources: tuple[Source, ...]) -> list[Finding]:
    """Return the warnings on a policy and on each of its profiles. What would stop a run raises an error."""
    profiles = sorted({name for source in sources for name in profile_names(source)})
    findings = []
    for stack in (sources, *(with_profile(sources, name) for name in profiles)):
        rules = rules_for(caller, stack)
        _load_references(caller, rules.policy, stack)
        repo = caller.find_repository()
        warnings = (*_warnings(rules, repo), *ineffective_lines(rules.policy, repo, caller.cwd_in(repo)))
        findings += [line_warning(rule, message) for rule, message in warnings]
    return list(dict.fromkeys(findings))


def _load_references(caller: Caller, policy: Policy, sources: tuple[Source, ...]) -> None:
    find_agent(policy, ["true"], caller.environ)
    for profile in filter(None, (Policy([layer]).recovery.reduce_to for layer in policy.layers)):
        with_profile(sources, profile)
    rules: tuple[Rule[Any], ...] = (*policy.checks, *policy.requires)
    for rule in rules:
        try:
            if isinstance(rule.value.schema, dict):
                list(schema_faults(rule.value.schema, {}))
        except Unreadable as error:
            raise PolicyError(f"{rule.source}: {rule.key}: {error}", "correct it") from None


def _warnings(rules: Rules, repo: str) -> Iterator[_Warning]:
    layers = rules.policy.layers
    for alone in (Policy([layer]) for layer in layers):
        yield from _dead_patterns(rules, alone, repo)
        for rule in alone.env.pass_[0].rules:
            if "*" in rule.value and is_secret_variable(rule.value.replace("*", _ANY)):
                yield rule, "never matches: a wildcard passes no secret-looking name; spell the name out"
        for rule in alone.reveal:
            if hide := rules.hide.match(_sample(rule.value)):
                yield rule, f"has no effect: hide has '{hide.value}', and reveal lifts only the built-in secrets"


def _dead_patterns(rules: Rules, alone: Policy, repo: str) -> Iterator[_Warning]:
    """Yield the patterns that match nothing. `alone` is one layer of the policy by itself."""
    allow = alone.write.allow[0].rules
    for rule in (*allow, *alone.write.deny, *alone.write.review, *alone.write.discard, *alone.hide):
        if rule.value.startswith(repo + "/") and repo.count("/") > 1:
            yield rule, "never matches: write it from the repository's top, not from the machine's"
    for rule in allow:
        if reason := _why_blocked(rules, _sample(rule.value)):
            yield rule, f"never matches: {reason}"
        elif "?" in rule.value:
            yield rule, "matches only a real '?': the wildcards here are * and **"
    if allow or alone.layers[0] is rules.policy.layers[0]:
        for rule in alone.write.review:  # it ignores case, and without a slash it matches at any depth
            is_anchored = "/" in rule.value.rstrip("/")
            if is_anchored and not any(patterns_overlap(rule.value.lower(), each.value.lower()) for each in allow):
                yield rule, "never matches: write.allow permits no such path"
        for rule in _triggers(alone):
            if not any(patterns_overlap(rule.value, each.value) for each in allow):
                yield rule, "never matches: write.allow permits no such path"


def _sample(pattern: str) -> str:
    """Return a path that stands for everything that the pattern permits."""
    path = "/".join(components(pattern)) + "/**" * pattern.endswith("/")
    return path.replace("**", f"{_ANY}/{_ANY}").replace("*", _ANY)


def _why_blocked(rules: Rules, path: str) -> str | None:
    if any(map(builtin.is_git, path.split("/"))):
        return ".git is never promoted; see `git: follow`"
    if rule := rules.hide.match(path) or rules.deny.match(path):
        return f"{rule.key} has '{rule.value}' ({rule.source}), which wins"
    if any(rules.hides(place, place != path) for place in (path, *ancestors(path))):
        return "it is a built-in secret; list it under reveal if it holds none"
    return None


def _triggers(policy: Policy) -> Iterator[Rule[str]]:
    """Yield the patterns of the files that checks and quotas apply to."""
    for check in policy.checks:
        if not check.value.beside:
            for pattern in check.value.patterns:
                yield Rule(check.key, pattern, check.source)
    for quota in policy.quotas:
        if quota.value.creates:
            yield Rule(quota.key, quota.value.creates, quota.source)
