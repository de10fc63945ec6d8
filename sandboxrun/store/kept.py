"""Kept runs: opening them, and finding out what has become of them since they ended."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.caller import Caller
from sandboxrun.errors import HostError, SandboxrunError, UsageError
from sandboxrun.fs.paths import ancestors
from sandboxrun.fs.tree import remove
from sandboxrun.git.refs import GitUpdate, moved_refs, short_name, with_branches
from sandboxrun.judge.changes import Change, ChangeSet, net_changes
from sandboxrun.policy.load import parse_policy
from sandboxrun.policy.schema import Policy
from sandboxrun.promotion.journal import PromotionSite
from sandboxrun.promotion.landed import landed
from sandboxrun.promotion.landed import load as load_landed
from sandboxrun.repo.state import Location
from sandboxrun.sandbox.programs import Program
from sandboxrun.store.runs import ChangedPath, Report, Run, Start, changed_paths, with_outcome
from sandboxrun.workspace.repository import Repository, compile_rules, open_repository, register_secrets

_ORIGIN = ("run", "command", "repo", "user", "labels", "task", "parents", "required", "isolation", "workspace")


class KeptRun(Struct, frozen=True):
    run: Run
    start: Start
    report: Report  # as it was when the run ended
    landed: tuple[Change, ...]
    git: tuple[GitUpdate, ...] = ()  # what landed with them
    environ: Mapping[str, str] = {}

    @property
    def location(self) -> Location:
        return Location(self.start.repo, self.run.state)

    @property
    def policy(self) -> Policy:
        return parse_policy(self.start.sources, self.location.policy_cache)

    @property
    def site(self) -> PromotionSite:
        return PromotionSite(self.start.repo, self.run.repo_folder, self.run.folder, self.environ)

    def landings(self) -> list[KeptRun]:
        """Open each landing that the run made while it was going as a kept run of its own, the oldest first."""
        parts = []
        for part in Run(self.run.top).landings() if "/landings/" not in self.run.folder[len(self.run.top) :] else ():
            record = load_landed(part.folder)
            if record.transaction:
                changes = changed_paths(record.changes or part.load_changes().changes)
                origin = {name: getattr(self.report, name) for name in _ORIGIN}
                report = Report(outcome="promoted", exit_code=0, changes=changes, **origin)
                parts.append(KeptRun(part, self.start, report, record.changes, record.git, self.environ))
        return parts

    def undone_landings(self) -> list[KeptRun]:
        """Return the landings that have been undone and can be applied again, in their order."""
        undone = (part for part in self.landings() if not (part.landed or part.git))
        return [part for part in undone if not os.path.exists(part.run.withdrawn)]

    @property
    def has_waiting_changes(self) -> bool:
        return bool({change.path for change in self.report.changes} - {change.path for change in self.landed})

    def earlier_parts(self) -> list[KeptRun]:
        """Return the landings that were made while the run was going, and that a command on the run should cover.

        There are none if work still waits and no landing was undone, since only the waiting work is meant then.
        """
        if self.has_waiting_changes and not self.undone_landings():
            return []
        return [part for part in self.landings() if not os.path.exists(part.run.withdrawn)]

    @property
    def status(self) -> str:
        """The outcome, or what became of the run since."""
        report, landings = self.report, self.landings()
        if report.outcome == "running":
            return "running"
        waiting = self.has_waiting_changes
        if self.landed or self.git:
            return "partly applied" if waiting else "promoted"
        if any(part.landed or part.git for part in landings):
            is_complete = not (waiting or self.undone_landings())
            return report.outcome if is_complete or report.outcome != "promoted" else "partly applied"
        if not report.changes and any(commit.branch for commit in self.report_as_kept.commits):
            return "promoted"
        return "undone" if report.outcome == "promoted" else report.outcome

    @property
    def report_as_kept(self) -> Report:
        """The stored report without the references that landed, which an undo may have taken back."""
        moved, report = {short_name(each.ref) for each in self.report.refs}, self.report
        replayed = {c.branch for c in report.commits if str(c.branch).startswith(f"sandboxrun/{self.run.id}")} - moved
        commits = tuple(c if c.branch in replayed else replace(c, branch=None) for c in report.commits)
        return replace(report, commits=commits, refs=())

    @property
    def current_report(self) -> Report:
        status, report = self.status, self.report_as_kept
        report = replace(report, commits=with_branches(report.commits, self.git), refs=moved_refs(self.git))
        if landings := [part for part in self.landings() if part.landed or part.git]:
            report = replace(
                report, landed=changed_paths(net_changes((), (c for part in landings for c in part.landed)))
            )
        report = replace(report, landings=len(landings), landed=report.landed if landings else ())
        if status == "promoted":  # `apply --only` may have landed discarded files too
            changes = {change.path: change for change in report.changes}
            changes |= {change.path: ChangedPath(change.path, change.op, change.kind) for change in self.landed}
            left = tuple(path for path in report.discarded if path not in changes)
            emptied = {f for path in changes for f in ancestors(path)} - {f for path in left for f in ancestors(path)}
            missed = {path: may for path, may in report.left_behind.items() if not (path in changes or path in emptied)}
            report = replace(report, changes=tuple(changes.values()), discarded=left, left_behind=missed)
            return replace(with_outcome(report, "promoted"), error=None)
        return with_outcome(report, "held") if report.outcome == "promoted" else report

    def waiting_changes(self) -> ChangeSet:
        """Load the changes that have not landed."""
        saved, done = self.run.load_changes(), {change.path for change in self.landed}
        return replace(saved, changes=tuple(change for change in saved.changes if change.path not in done))

    @contextmanager
    def repository(self, caller: Caller, policy: Policy) -> Iterator[Repository]:
        """Survey the run's repository as it is now, under this policy."""
        rules = compile_rules(policy, self.start.repo, self.start.agent_litter)
        try:
            yield open_repository(caller, self.start.repo, rules, self.run)
        finally:
            remove(self.run.scratch)


class RunSummary(Struct, frozen=True):
    run: str
    started: float
    status: str
    outcome: str | None = None
    repo: str | None = None
    argv: tuple[str, ...] = ()
    changes: int = 0


def running_report(run: Run, start: Start) -> Report:
    """Return what is known of a live run without asking it."""
    command = Program(start.argv)
    return Report(
        run=run.id, outcome="running", command=command, repo=start.repo, user=start.user, parents=start.parents
    )


def load_kept(run: Run, start: Start, environ: Mapping[str, str]) -> KeptRun:
    record = load_landed(run.folder)
    return KeptRun(run, start, run.load_report(), record.changes, record.git, environ)


def describe_run(run: Run) -> RunSummary:
    try:
        start = run.load_start()
        if not run.has_report():
            status = "running" if run.is_live() else "promoted" if landed(run.folder) else "interrupted"
            return RunSummary(
                run.id, run.started, status, "running" if status == "running" else None, start.repo, start.argv
            )
        kept = load_kept(run, start, {})
    except SandboxrunError, FileNotFoundError:
        return RunSummary(run.id, run.started, "running" if run.is_live() else "unreadable")
    report = kept.current_report
    paths = {change.path for change in (*kept.report.changes, *report.landed)}
    return RunSummary(run.id, run.started, kept.status, report.outcome, start.repo, start.argv, len(paths))


@contextmanager
def explaining_losses(run: Run) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if str(error.filename).startswith(run.folder):
            problem = f"run {run.id} is damaged: {error.filename} is missing"
            raise HostError(problem, f"restore it, or delete the run with `sandboxrun drop {run.id}`") from None
        if not os.path.isdir(repo := run.load_start().repo):
            hint = f"change to its new place and try again; failing that, what the command wrote is in {run.files}"
            if run.has_report() and not landed(run.folder):
                hint = f"move it back, or `sandboxrun export {run.id} -o FILE` and `import` that where it is now"
            raise UsageError(f"the repository of run {run.id} is no longer at {repo}", hint) from None
        raise


def register_secrets_of(caller: Caller, kept: KeptRun) -> None:
    """Make the caller redact the secrets that the run knew, as far as they can still be read."""
    with log.best_effort("read the run's --env-file", SandboxrunError):
        reload_env_file(caller, kept.start)
    register_secrets(caller, kept.location, kept.policy)


def reload_env_file(caller: Caller, start: Start) -> None:
    """Load the run's --env-file again. It may hold secrets, the limits of quotas, the ledger and tokens for sinks."""
    if start.env_file and os.path.isfile(start.env_file):
        caller.load_env_file(start.env_file)
