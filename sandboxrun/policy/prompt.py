"""A policy as text for an agent's system prompt."""

import json
from collections.abc import Iterable, Iterator

import msgspec

from sandboxrun.policy.checks import Check
from sandboxrun.policy.layers import Layer, Policy
from sandboxrun.policy.rules import Rules

_FORBIDDING = {
    "write.deny": "Never change",
    "hide": "Hidden from you; do not look for or create",
    "write.review": "A person must approve changes to",
    "commands.deny": "Never run",
}
_PERMITTING = {
    "write.allow": "Create, change or delete only (from the repository's top)",
    "network.allow": "Beside your own model, reach only",
}
_TESTS = {
    "forbid": "must not set",
    "expect": "must set",
    "schema": "must fit the JSON Schema",
    "require_text": "must hold text that matches",
    "added_lines": "may gain only lines that match",
    "removed_lines": "may lose only lines that match",
    "run": "this command must succeed:",
}


def prompt_lines(rules: Rules) -> Iterator[str]:
    policy = rules.policy
    yield "You work on a private copy of this repository. Your changes land together, and only if all of this holds:"
    for key, lead in _PERMITTING.items():
        lists = dict.fromkeys(_listed(layer.get(key) or ()) for layer in policy.permitting(key))
        yield f"- {lead}: {'; and of those only: '.join(lists)}."
    for key, lead in _FORBIDDING.items():
        if found := policy.forbidding(key):
            yield f"- {lead}: {_listed(rule.pattern for rule in found)}."
    if rules.refuses_undone:
        yield "- Touching any other path counts even if you undo it. Put scratch files in $TMPDIR or /tmp."
    yield "- Secret files such as .env are absent. Do not create them, or write a secret into any file."
    yield "- CI workflows, git hooks and editor or agent settings wait for a person, unless they are named above."
    yield "- Do not stash, reset or otherwise undo work that was uncommitted when you began."
    for layer in policy.layers:
        yield from _layer_lines(layer)
    yield from _limit_lines(policy)


def _listed(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`" for item in items) or "nothing"


def _layer_lines(layer: Layer) -> Iterator[str]:
    if (allowed := layer.settings.commands.allow) is not None:
        yield f"- Start only these programs: {_listed(allowed)}."
    for quota in layer.settings.quotas:
        if quota.creates:
            yield f"- New files that match `{quota.creates}` are limited: by default {quota.max} per {quota.per}."
    yield from map(_check_line, layer.settings.checks)


def _check_line(check: Check) -> str:
    subject = _listed(check.patterns) if check.patterns else "any change"
    if check.beside:
        subject = f"`{check.beside}`, which must exist beside {subject}"
    values = {key: value for key in _TESTS if (value := getattr(check, key))}
    tests = (f"{_TESTS[key]} `{v if isinstance(v, str) else json.dumps(v, default=str)}`" for key, v in values.items())
    return f"- Check '{check.title}', on {subject}: {'; '.join(tests) or 'no more'}."


def _limit_lines(policy: Policy) -> Iterator[str]:
    for layer in policy.layers:
        limits = msgspec.structs.asdict(layer.settings.limits) | {"deleted files": layer.settings.write.max_deletes}
        if given := [f"{name} {value}" for name, value in limits.items() if value is not None]:
            yield f"- Limits: {', '.join(given)}."
