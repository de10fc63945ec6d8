"""What follows an attempt, and what one attempt hands to the next."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.evaluation.evaluate import Proposal, judge_paths
from sandboxrun.judge.changes import Change, ChangeSet, changes_without
from sandboxrun.judge.findings import Finding, refused_paths, rule_info
from sandboxrun.merging.bases import copy_bases
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import Patch

Step = Literal["finish", "reprompt", "reduce", "escalate", "terminate"]


class Attempt(Struct, frozen=True):
    """One try at a command. Each is a run of its own."""

    number: int = 1
    on_refusal: Step = "finish"  # what follows if this one is refused for a reason that the command could mend
    notes: tuple[str, ...] = ()  # what became of the earlier ones
    feedback: str = ""  # why the previous one was refused
    carried: Patch | None = None  # its permitted changes, on which this one starts
    bases: str = ""  # the folder with their bases

    def permitted_in(self, repository: Repository) -> "Attempt":
        """Leave out the carried changes that the policy refuses. It may be narrower than for the previous attempt."""
        if not (carried := self.carried):
            return self
        findings = judge_paths(repository, Proposal(ChangeSet(tuple(carried.changes)), carried.files)).findings
        permitted = changes_without(carried.changes, refused_paths(findings))
        return replace(self, carried=Patch(permitted, carried.files))

    def marking_stale(self, change_set: ChangeSet, run: RunFolder) -> ChangeSet:
        """Mark each carried change whose file the user has edited since the last attempt, and give it its old base."""
        if not self.carried:
            return change_set
        earlier = {change.path: change for change in self.carried.changes}
        edited = {change.path for change in change_set.changes if _was_edited(earlier.get(change.path), change)}
        has_base = copy_bases(self.bases, run, (path for path in edited if not earlier[path].stale))
        changes = (replace(change, stale=True) if change.path in edited else change for change in change_set.changes)
        unknown = dict.fromkeys(edited - has_base, 0)
        return replace(change_set, changes=tuple(changes), changed_first=change_set.changed_first | unknown)


def planned_steps(policy: Policy) -> list[Step]:
    """List what a soft refusal leads to after the first attempt, the second, and so on."""
    steps: list[Step] = ["reprompt"] * int(policy.recovery.reprompt.value if policy.recovery.reprompt else 0)
    if policy.recovery.reduce_to:
        steps.append("reduce")
    return [*steps, "escalate"] if steps else ["finish"]


def next_step(findings: Iterable[Finding], on_refusal: Step) -> Step:
    """Choose what follows an attempt, by the severity that the table of rules gives to its findings."""
    stopping = {(finding.action, rule_info(finding.rule).severity) for finding in findings if finding.action != "warn"}
    if stopping & {("refuse", "security"), ("refuse", "leak"), ("hold", "leak")}:
        return "terminate"
    return on_refusal if ("refuse", "soft") in stopping and ("refuse", "final") not in stopping else "finish"


def _was_edited(then: Change | None, now: Change) -> bool:
    if then is None or now.kind == "dir":
        return False
    versions = {entry and (entry.inode, entry.ctime_ns) for entry in (then.before, now.before)}
    return then.stale or len(versions) > 1
