"""What follows an attempt, and what one attempt hands to the next."""

from collections.abc import Collection, Container, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.evaluation.evaluate import Proposal, judge_paths
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, changes_without
from sandboxrun.judge.findings import Finding, refused_paths, rule_info
from sandboxrun.merging.bases import copy_bases
from sandboxrun.policy.schema import Policy
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import Patch, WorkingTree

type Step = Literal["finish", "reprompt", "reduce", "escalate", "terminate"]


class Attempt(Struct, frozen=True):
    """One try at a command. Each is a run of its own."""

    number: int = 1
    on_refusal: Step = "finish"  # what follows if this one is refused for a reason that the command could mend
    notes: tuple[str, ...] = ()  # what became of the earlier ones
    feedback: str = ""  # why the previous one was refused
    carried: Patch | None = None  # its permitted changes, on which this one starts
    earlier: RunFolder | None = None  # the run that made them
    unknown_bases: Container[str] = ()  # the paths among them whose bases are not known
    pardoned: Collection[str] = ()  # the refused paths among them, which the command may put back
    findings: tuple[Finding, ...] = ()  # what counts against this attempt from the start

    def permitted_in(self, repository: Repository) -> Attempt:
        """Leave out the carried changes that the policy refuses. It may be narrower than for the previous attempt.

        A run that a person starts with --from gets all of the work, so that its command can correct it.
        """
        if self.number == 1 or not (carried := self.carried):
            return self
        findings = judge_paths(repository, Proposal(ChangeSet(tuple(carried.changes)), carried.files)).findings
        permitted = changes_without(carried.changes, refused_paths(findings))
        return replace(self, carried=Patch(permitted, carried.files))

    def mark_stale(self, repository: Repository, run: RunFolder) -> None:
        """Prepare a merge for each carried change whose file the user has edited since the earlier run.

        The file is marked as stale, and gets the base that it had in the earlier run.
        """
        if not (self.carried and self.earlier):
            return
        with Tree(repository.path) as repo:
            edited = [change.path for change in self.carried.changes if _was_edited(change, WorkingTree(repo))]
        copy_bases(self.earlier.bases, run, (path for path in edited if path not in self.unknown_bases))
        repository.survey.synced.ctimes |= dict.fromkeys(edited, 0)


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


def _was_edited(change: Change, now: WorkingTree) -> bool:
    versions = {entry and (entry.inode, entry.ctime_ns) for entry in (change.before, now.lookup(change.path))}
    return change.kind != "dir" and (change.stale or len(versions) > 1)
