"""The lines of a later layer that try to grant something, which only the first layer and the user's grants can."""

import os
from collections.abc import Iterator
from typing import Any

from sandboxrun.judge.findings import Finding
from sandboxrun.policy.hints import GRANT_KEYS, grant_hint
from sandboxrun.policy.items import Credential
from sandboxrun.policy.keys import Rule
from sandboxrun.policy.load import REPOSITORY_FILE
from sandboxrun.policy.schema import Policy


def ineffective_lines(policy: Policy, repo: str, cwd: str) -> Iterator[tuple[Rule[Any], str]]:
    """Yield each value with which a later layer tries to grant something, and say what can grant it instead."""
    first, kinds = policy.layers[0], {key: kind for kind, key in GRANT_KEYS.items()}
    for layer in policy.layers[1:]:
        for rule in Policy([first, layer]).ineffective():
            value, kind = rule.value, kinds.get(rule.key) if layer.name == REPOSITORY_FILE else None
            if rule.key == "env.set" and layer.name == REPOSITORY_FILE:
                value, kind = f"{value}={layer.values['env']['set'][value]}", "env"
            elif not isinstance(value, str):  # no grant has keys of its own
                kind = None
            elif kind == "reveal":
                value = os.path.relpath(f"{repo}/{value}", cwd)
            advice = grant_hint(kind, value, None) if kind else f"grant it in {first.name}"
            yield rule, f"has no effect: a later layer can only narrow; {advice}"


def line_warning(rule: Rule[Any], message: str) -> Finding:
    value = rule.value.env if isinstance(rule.value, Credential) else rule.value
    return Finding(rule.key, "warn", f"'{value}' {message}", None, rule.source)
