"""Findings, which are the problems that rules find in a run, and the one table of what each rule means."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from sandboxrun.policy.keys import Limit

type Action = Literal["refuse", "hold", "warn"]
SECRET_RULE = "builtin.secret"


class Finding(Struct, frozen=True):
    rule: str  # the policy key, or builtin.NAME
    action: Action
    message: str
    path: str | None = None
    source: str | None = None  # the file and the line of the policy


class RuleInfo(Struct, frozen=True):
    """What follows from a rule's findings.

    The severity decides about retries. A `soft` refusal may be tried again, and a `final` one cannot be helped by
    trying again. A `security` refusal locks the task, and so does a `leak`, which holds the run instead of refusing it.
    """

    producer: str = "path judge"  # the part of sandboxrun that makes such findings, as the audit trail calls it
    severity: Literal["soft", "final", "security", "leak"] = "soft"
    is_hidden_path: bool = False
    blocks_export: bool = False  # another machine could not make the same finding


# An entry also covers the rules below it, so `limits` covers `limits.memory`.
_RULES = {
    **dict.fromkeys(("users", "requires", "task", "ledger"), RuleInfo("admission")),
    "lockdown": RuleInfo("admission", "final"),
    "quotas": RuleInfo("quota", "final"),
    "checks": RuleInfo("check"),
    **dict.fromkeys(("hide", "builtin.hidden"), RuleInfo(severity="security", is_hidden_path=True, blocks_export=True)),
    **dict.fromkeys(("write.deny", "builtin.policy", "builtin.symlink"), RuleInfo(severity="security")),
    **dict.fromkeys(("builtin.special", "builtin.masked"), RuleInfo(blocks_export=True)),
    SECRET_RULE: RuleInfo("content scan", "security", blocks_export=True),
    **dict.fromkeys(
        ("builtin.eval", "builtin.instructions", "builtin.placeholder", "builtin.dependencies"),
        RuleInfo("content scan"),
    ),
    "commands": RuleInfo("program listener", "security"),
    "limits.commands": RuleInfo("program listener"),
    **dict.fromkeys(("network", "credentials", "builtin.network", "limits.turns"), RuleInfo("network")),
    "network.guard.secrets": RuleInfo("network", "leak"),
    **dict.fromkeys(("limits", "builtin.limit"), RuleInfo("supervisor")),
    **dict.fromkeys(("git", "builtin.history", "builtin.uncommitted", "builtin.filter"), RuleInfo("git")),
    "builtin.conflict": RuleInfo("promotion", "final"),
    "builtin.recovery": RuleInfo("promotion"),
    "recovery": RuleInfo("recovery ladder"),
}


def rule_info(rule: str) -> RuleInfo:
    while rule and rule not in _RULES:
        rule = rule.rpartition(".")[0]
    return _RULES.get(rule) or RuleInfo()


def any_with(action: Action, findings: Iterable[Finding]) -> bool:
    return any(finding.action == action for finding in findings)


def refused_paths(findings: Iterable[Finding]) -> set[str]:
    return {finding.path for finding in findings if finding.action == "refuse" and finding.path}


def limit_reached(limit: Limit) -> Finding:
    return Finding(limit.key, "hold", f"stopped at the limit of {limit.text}", None, limit.source)


def is_security_finding(finding: Finding) -> bool:
    return finding.action != "warn" and rule_info(finding.rule).severity in ("security", "leak")


def correctable_paths(findings: Sequence[Finding]) -> set[str]:
    """Return the paths that stop a landing, and that a command may put back without that counting against it."""
    stopping = {finding.path for finding in findings if finding.path and finding.action != "warn"}
    return stopping.difference(finding.path for finding in findings if is_security_finding(finding))
