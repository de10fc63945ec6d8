"""The last stage of a run, an apply or an undo: building its report, and recording that in the audit trail."""

import hashlib
import os
import signal
from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from sandboxrun import log
from sandboxrun.audit import trail
from sandboxrun.caller import Caller
from sandboxrun.errors import Interrupted, SandboxrunError
from sandboxrun.fs.paths import outermost
from sandboxrun.git.refs import GitUpdate, moved_refs, with_branches
from sandboxrun.judge.changes import Change, ChangeSet, NewCommit
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.result import Merge
from sandboxrun.policy.load import Source, fingerprint, grants_in, named_path
from sandboxrun.policy.schema import Policy
from sandboxrun.retries.steps import Step
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.programs import Program
from sandboxrun.store.runs import EXIT_CODES, Outcome, Problem, Report, changed_paths
from sandboxrun.workspace.repository import EarlierLandings

_NOT_EVALUATED = Verdict()


class Origin(Struct, frozen=True, kw_only=True):
    """Who asked for a run, where, and under which policy. The fields are those of the report."""

    run: str | None = None
    command: Program
    repo: str | None = None
    policy: str | None = None
    policy_hash: str | None = None
    user: str | None = None
    labels: dict[str, str] = {}
    task: str | None = None
    parents: tuple[str, ...] = ()
    required: dict[str, str] = {}
    attempt: int = 1
    git: str | None = None
    grants: tuple[str, ...] = ()

    def under(self, sources: tuple[Source, ...], policy: Policy) -> Origin:
        """Return a copy that names the policy which these layers make up."""
        named = replace(self, policy=named_path(sources), policy_hash=fingerprint(sources))
        return replace(named, git=policy.git.value, grants=grants_in(sources).descriptions)


class Decision(Struct, frozen=True):
    """How a run, an apply or an undo ends."""

    outcome: Outcome
    findings: Sequence[Finding] = ()  # those that are not in the verdict
    notes: tuple[str, ...] = ()
    step: Step = "finish"
    error: SandboxrunError | None = None
    exit_code: int | None = None  # where the outcome does not decide it


class Reporter(Struct, frozen=True):
    """The results of the stages so far. They become a report once the decision is known."""

    caller: Caller
    state: str | None  # None where there is no state folder to keep a record in
    event: str  # as the audit trail calls it
    origin: Origin
    execution: Execution = field(default_factory=Execution)
    verdict: Verdict = _NOT_EVALUATED
    commits: tuple[NewCommit, ...] = ()
    merge: Merge = field(default_factory=lambda: Merge(ChangeSet()))
    earlier: EarlierLandings | None = None  # for the report at a run's end
    git: Sequence[GitUpdate] = ()  # what lands with the files, or is taken back with them

    def record(self, decision: Decision) -> Report:
        """Write the audit record, and return the redacted report. This raises if the record cannot be written."""
        if self.caller.interrupts:
            self.caller.interrupts.is_deferred = True  # the outcome is known, so it must be reported
        log.debug(f"the outcome of this {self.event} is {decision.outcome}")
        report = self._build(decision)
        return trail.record(self.caller, self.state, self.event, report) if self.state else self.caller.redact(report)

    def conclude(self, decision: Decision) -> Report:
        """Record an outcome that changes nothing. If even the record fails, the report says so."""
        try:
            return self.record(decision)
        except SandboxrunError as error:
            return replace(self, state=None).record(decision if decision.error else failure(self.caller, error))

    def _build(self, decision: Decision) -> Report:
        execution, verdict, error = self.execution, self.verdict, decision.error
        creations = chain.from_iterable(verdict.creations.values()) if decision.outcome == "promoted" else ()
        git = self.git if decision.outcome in ("promoted", "undone") else ()
        changed = {change.path for change in verdict.changes} if self.merge.merged else ()
        landings = self.earlier.count if self.earlier else 0
        command = Program(self.origin.command.argv, execution.ending.exit_code)
        return Report(
            **asdict(replace(self.origin, command=command)),
            outcome="promoted" if landings and decision.outcome == "unchanged" else decision.outcome,
            exit_code=decision.exit_code or EXIT_CODES.get(decision.outcome, command.exit_code or 1),
            uid=os.getuid(),
            step=decision.step,
            isolation=execution.isolation,
            workspace=execution.workspace,
            changes=changed_paths(verdict.changes),
            landings=landings,
            landed=changed_paths(self.earlier.changes.values() if self.earlier else ()),
            digest=None if verdict is _NOT_EVALUATED else _digest(verdict.changes),
            merged=tuple(path for path in self.merge.merged if path in changed),
            marked=tuple(path for path in self.merge.marked if path in changed),
            creations=tuple(creations),
            touched=verdict.undone,
            discarded=tuple(outermost(change.path for change in (*verdict.discarded, *verdict.litter))),
            left_behind=verdict.left_behind,
            commits=with_branches(self.commits, git),
            refs=moved_refs(git),
            findings=tuple(dict.fromkeys((*verdict.findings, *execution.warnings, *decision.findings))),
            commands=execution.programs,
            network=tuple(map(asdict, execution.contacts)),
            usage=execution.usage,
            checked=verdict.checked,
            not_checked=(*execution.change_set.gaps, *verdict.not_checked),
            notes=(*execution.notes, *decision.notes),
            error=Problem(error.message, error.hint) if error else None,
        )


def failure(caller: Caller, error: Exception | Interrupted) -> Decision:
    """Turn an error or a signal into the decision that reports it."""
    if isinstance(error, Interrupted):
        note = f"interrupted by {signal.Signals(error.number).name}"
        return Decision("failed", notes=(note,), exit_code=128 + error.number)
    explained = caller.explain(error)
    return Decision("error", error=explained, exit_code=explained.exit_code)


def _digest(changes: Iterable[Change]) -> str:
    lines = (
        f"{c.path}\0{c.after.kind} {c.after.mode:o} {c.after.content}" if c.after else f"{c.path}\0" for c in changes
    )
    return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()
