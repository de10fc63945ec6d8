"""The recovery ladder: what follows an attempt."""

from collections.abc import Iterable
from typing import Literal

from sandboxrun.judge.findings import Finding
from sandboxrun.policy.layers import Policy

Grade = Literal["passed", "soft", "final", "security"]
Step = Literal["finish", "reprompt", "reduce", "escalate", "terminate"]

_SECURITY = ("hide", "write.deny", "builtin.hidden", "builtin.policy", "builtin.secret", "commands.", "builtin.symlink")
_FINAL = ("quotas", "lockdown", "builtin.conflict")  # no change of the agent's mind lifts these

# By the attempt's grade, and the next rung that the policy has left.
_STEPS: dict[tuple[Grade, Step], Step] = {
    ("soft", "reprompt"): "reprompt",
    ("soft", "reduce"): "reduce",
    ("soft", "escalate"): "escalate",
    **{("security", rung): "terminate" for rung in ("finish", "reprompt", "reduce", "escalate")},
}


def grade(findings: Iterable[Finding]) -> Grade:
    findings = list(findings)
    refusals = [finding.rule for finding in findings if finding.action == "refuse"]
    has_leaked = any(f.rule == "network.guard.secrets" and f.action != "warn" for f in findings)
    if has_leaked or any(rule.startswith(_SECURITY) for rule in refusals):
        return "security"
    return "final" if any(rule.startswith(_FINAL) for rule in refusals) else "soft" if refusals else "passed"


def rungs(policy: Policy) -> list[Step]:
    """What a soft refusal leads to after the first attempt, the second, and so on."""
    limit = policy.lowest("recovery.reprompt")
    steps: list[Step] = ["reprompt"] * int(limit.value if limit else 0)
    if reduced_profile(policy):
        steps.append("reduce")
    return [*steps, "escalate"] if steps else ["finish"]


def reduced_profile(policy: Policy) -> str | None:
    return next(filter(None, (layer.settings.recovery.reduce_to for layer in policy.layers)), None)


def next_step(attempt: Grade, rung: Step) -> Step:
    return _STEPS.get((attempt, rung), "finish")
