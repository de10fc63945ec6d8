"""What follows an attempt, and what one attempt hands to the next."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.judge.findings import Finding, rule_info
from sandboxrun.policy.schema import Policy
from sandboxrun.workspace.states import Patch

Step = Literal["finish", "reprompt", "reduce", "escalate", "terminate"]


class Attempt(Struct, frozen=True):
    """One try at a command. Each is a run of its own."""

    number: int = 1
    on_refusal: Step = "finish"  # what follows if this one is refused for a reason that the command could mend
    notes: tuple[str, ...] = ()  # what became of the earlier ones
    feedback: str = ""  # why the previous one was refused
    carried: Patch | None = None  # its permitted changes, on which this one starts

    def marking_stale(self, change_set: ChangeSet) -> ChangeSet:
        """A carried change was made against the repository as it was then, so an edit since then is a conflict."""
        if not self.carried:
            return change_set
        earlier = {change.path: change for change in self.carried.changes}
        changes = (replace(c, stale=True) if _has_moved_on(earlier.get(c.path), c) else c for c in change_set.changes)
        return replace(change_set, changes=tuple(changes))


def _has_moved_on(then: Change | None, now: Change) -> bool:
    if then is None or now.kind == "dir":
        return False
    versions = {entry and (entry.inode, entry.ctime_ns) for entry in (then.before, now.before)}
    return then.stale or len(versions) > 1


def planned_steps(policy: Policy) -> list[Step]:
    """List what a soft refusal leads to after the first attempt, the second, and so on."""
    steps: list[Step] = ["reprompt"] * int(policy.recovery.reprompt.value if policy.recovery.reprompt else 0)
    if policy.recovery.reduce_to:
        steps.append("reduce")
    return [*steps, "escalate"] if steps else ["finish"]


def next_step(findings: Iterable[Finding], on_refusal: Step) -> Step:
    """Decide by the severity of the findings, which the table of rules gives."""
    stopping = {(finding.action, rule_info(finding.rule).severity) for finding in findings if finding.action != "warn"}
    if stopping & {("refuse", "security"), ("refuse", "leak"), ("hold", "leak")}:
        return "terminate"
    return on_refusal if ("refuse", "soft") in stopping and ("refuse", "final") not in stopping else "finish"
