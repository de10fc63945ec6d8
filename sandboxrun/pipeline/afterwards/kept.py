"""Finding a kept run, and what state it is in."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun.errors import HostError, SandboxrunError, UsageError
from sandboxrun.fs.lock import locked
from sandboxrun.fs.tree import remove
from sandboxrun.judge.changes import Change, ChangeSet
from sandboxrun.pipeline.admission.admit import compile_rules
from sandboxrun.pipeline.admission.env_file import with_env_file
from sandboxrun.pipeline.appraisal import settle
from sandboxrun.pipeline.appraisal.secrets import redacted
from sandboxrun.pipeline.confinement import history
from sandboxrun.pipeline.place import find_repository, refuse_nesting
from sandboxrun.pipeline.recovery import recover_if_needed
from sandboxrun.pipeline.request import Caller
from sandboxrun.pipeline.scene import Scene, open_scene
from sandboxrun.policy.load import Source, fingerprint, named_path, parse_policy
from sandboxrun.promotion.landed import landed
from sandboxrun.promotion.site import Site
from sandboxrun.store.report import ChangedPath, Program, Report, with_outcome
from sandboxrun.store.runs import Run, Start, find_run, list_runs
from sandboxrun.store.state import repository_folder, state_path
from sandboxrun.workspace.baseline import load_baseline
from sandboxrun.workspace.git.host import open_checkouts
from sandboxrun.workspace.scan import scan


class Kept(Struct, frozen=True):
    run: Run
    start: Start
    report: Report  # as the run ended
    landed: tuple[Change, ...]

    @property
    def site(self) -> Site:
        return Site(self.start.repo, self.run.repo_folder, self.run.folder)

    @property
    def status(self) -> str:
        """The outcome, or what became of the run since."""
        if self.landed:
            waiting = {change.path for change in self.report.changes} - {change.path for change in self.landed}
            return "partly applied" if waiting else "promoted"
        if not self.report.changes and any(commit.branch for commit in self.report.commits):
            return "promoted"
        return "undone" if self.report.outcome == "promoted" else self.report.outcome

    @property
    def current_report(self) -> Report:
        status, report = self.status, self.report
        if status == "promoted":  # `apply --only` may have fetched what was left behind
            changes = {c.path: c for c in (*report.changes, *self.landed_paths)}
            left = tuple(path for path in report.discarded if path not in changes)
            report = replace(report, changes=tuple(changes.values()), discarded=left)
            return replace(with_outcome(report, "promoted"), error=None)
        return with_outcome(report, "held") if status != self.report.outcome == "promoted" else report

    @property
    def landed_paths(self) -> tuple[ChangedPath, ...]:
        return tuple(ChangedPath(change.path, change.op, change.kind) for change in self.landed)


class Listed(Struct, frozen=True):
    run: str
    started: float
    status: str
    outcome: str | None = None
    repo: str | None = None
    argv: tuple[str, ...] = ()
    changes: int = 0


def own_folder(caller: Caller) -> tuple[str, str]:
    """The state folder, and this repository's part of it, with any crash there cleared up."""
    refuse_nesting()
    state, repo = state_path(caller.environ, caller.cwd), find_repository(caller)
    recover_if_needed(caller, repo, repository_folder(state, repo))
    return state, repository_folder(state, repo)


def describe_runs(caller: Caller, *, everywhere: bool, limit: int | None) -> list[Listed]:
    """The newest first."""
    state, folder = own_folder(caller)
    return [_describe(run) for run in list_runs(state, None if everywhere else folder)[::-1][:limit]]


def _describe(run: Run) -> Listed:
    try:
        start = run.load_start()
        if not run.has_report():
            status = "running" if run.is_live() else "promoted" if landed(run.folder) else "interrupted"
            return Listed(run.id, run.started, status, None, start.repo, start.argv)
        kept = Kept(run, start, run.load_report(), landed(run.folder))
    except (SandboxrunError, FileNotFoundError):
        return Listed(run.id, run.started, "running" if run.is_live() else "unreadable")
    outcome = kept.current_report.outcome
    return Listed(run.id, run.started, kept.status, outcome, start.repo, start.argv, len(kept.report.changes))


@contextmanager
def hold_run(caller: Caller, reference: str) -> Iterator[Run]:
    run = find_run(*own_folder(caller), reference)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(run.folder, wait=run.has_report()))
        except BlockingIOError:
            raise UsageError(f"run {run.id} is still running", "wait for it to end") from None
        yield run


@contextmanager
def open_kept(caller: Caller, reference: str) -> Iterator[Kept]:
    with hold_run(caller, reference) as run, _explaining_losses(run):
        start = run.load_start()
        recover_if_needed(caller, start.repo, run.repo_folder)
        if not run.has_report():
            run.save_report(_salvage(as_at_the_start(caller, start), run, start))
        yield Kept(run, start, run.load_report(), landed(run.folder))


@contextmanager
def _explaining_losses(run: Run) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if str(error.filename).startswith(run.folder):
            problem = f"run {run.id} is damaged: {error.filename} is missing"
            raise HostError(problem, f"restore it, or delete the run with `sandboxrun drop {run.id}`") from None
        if not os.path.isdir(repo := run.load_start().repo):
            hint = f"move it back, or `sandboxrun export {run.id} -o FILE` and `import` that where it is now"
            raise UsageError(f"the repository of run {run.id} is no longer at {repo}", hint) from None
        raise


@contextmanager
def revisit(caller: Caller, kept: Kept, sources: tuple[Source, ...]) -> Iterator[Scene]:
    """The run's repository as it is now."""
    repo = kept.start.repo
    try:
        yield open_scene(caller, kept.run, repo, compile_rules(parse_policy(sources), repo, kept.start.droppings))
    finally:
        remove(kept.run.scratch)


def as_at_the_start(caller: Caller, start: Start) -> Caller:
    """The run's --env-file may name its secrets, its quotas' limits, its ledger and its sinks' tokens."""
    return with_env_file(caller, start.env_file) if start.env_file and os.path.isfile(start.env_file) else caller


def _salvage(caller: Caller, run: Run, start: Start) -> Report:
    """Do for an interrupted run what sandboxrun was killed before doing."""
    report = Report(
        run=run.id,
        command=Program(start.argv),
        repo=start.repo,
        user=start.user,
        parents=start.parents,
        policy=named_path(start.sources),
        policy_hash=fingerprint(start.sources),
        notes=("sandboxrun was interrupted before it could finish this run",),
    )
    rules = compile_rules(parse_policy(start.sources), start.repo, start.droppings)
    if os.path.exists(run.changes_file) or not run.has_begun():
        change_set = run.load_changes()
        scene = open_scene(caller, run, start.repo, rules)
        verdict = settle.verdict_on(scene, change_set)
    else:
        workspace, survey = load_baseline(run.baseline, run.listing)
        scene = Scene(caller, run, rules, survey, open_checkouts(start.repo, survey.checkouts, caller.environ))
        change_set = history.conclude(scene, scan(workspace, survey, rules))
        verdict = settle.appraise(scene, change_set, thorough=False)
        settle.save_changes(scene, change_set, verdict, for_later=True)
        report = replace(report, not_checked=("touches that were undone",))
    settle.tidy(scene, () if landed(run.folder) and not verdict.discarded else verdict.changes + verdict.discarded)
    report = settle.with_commits(scene, settle.with_verdict(report, verdict), judged=False)
    return redacted(scene, with_outcome(report, "failed"))


def waiting_changes(kept: Kept) -> ChangeSet:
    stored, done = kept.run.load_changes(), {change.path for change in kept.landed}
    return replace(stored, changes=tuple(change for change in stored.changes if change.path not in done))
