"""Kept runs: reducing a workspace to the changes worth keeping, and finding out what has become of them since."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.caller import Caller
from sandboxrun.errors import HostError, SandboxrunError, UsageError
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import ancestors, join, name_of
from sandboxrun.fs.trash import delete_tree
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.refs import GitUpdate, moved_refs, short_name, with_branches
from sandboxrun.judge.builtin import is_git
from sandboxrun.judge.changes import Change, ChangeSet, tree_order
from sandboxrun.judge.findings import SECRET_RULE
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.bases import keep_bases
from sandboxrun.merging.merge import restore_unmerged
from sandboxrun.merging.result import Merge
from sandboxrun.policy.load import Source, parse_policy
from sandboxrun.promotion.journal import PromotionSite
from sandboxrun.promotion.landed import landed
from sandboxrun.promotion.landed import load as load_landed
from sandboxrun.store.runs import ChangedPath, Report, Run, Start, with_outcome
from sandboxrun.workspace.repository import Repository, compile_rules, open_repository

_MAX_HASHED_BYTES = 1 << 28


class KeptRun(Struct, frozen=True):
    run: Run
    start: Start
    report: Report  # as it was when the run ended
    landed: tuple[Change, ...]
    git: tuple[GitUpdate, ...] = ()  # what landed with them
    environ: Mapping[str, str] = {}

    @property
    def site(self) -> PromotionSite:
        return PromotionSite(self.start.repo, self.run.repo_folder, self.run.folder, self.environ)

    @property
    def status(self) -> str:
        """The outcome, or what became of the run since."""
        if self.landed or self.git:
            waiting = {change.path for change in self.report.changes} - {change.path for change in self.landed}
            return "partly applied" if waiting else "promoted"
        if not self.report.changes and any(commit.branch for commit in self.report_as_kept.commits):
            return "promoted"
        return "undone" if self.report.outcome == "promoted" else self.report.outcome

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
        if status == "promoted":  # `apply --only` may have landed discarded files too
            changes = {change.path: change for change in report.changes}
            changes |= {change.path: ChangedPath(change.path, change.op, change.kind) for change in self.landed}
            left = tuple(path for path in report.discarded if path not in changes)
            missed = {path: is_allowed for path, is_allowed in report.left_behind.items() if path not in changes}
            report = replace(report, changes=tuple(changes.values()), discarded=left, left_behind=missed)
            return replace(with_outcome(report, "promoted"), error=None)
        return with_outcome(report, "held") if report.outcome == "promoted" else report

    def waiting_changes(self) -> ChangeSet:
        """Load the changes that have not landed."""
        saved, done = self.run.load_changes(), {change.path for change in self.landed}
        return replace(saved, changes=tuple(change for change in saved.changes if change.path not in done))

    @contextmanager
    def repository(self, caller: Caller, sources: Sequence[Source]) -> Iterator[Repository]:
        """Survey the run's repository as it is now, under these policy layers."""
        rules = compile_rules(parse_policy(sources), self.start.repo, self.start.agent_litter)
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


def load_kept(run: Run, start: Start, environ: Mapping[str, str]) -> KeptRun:
    record = load_landed(run.folder)
    return KeptRun(run, start, run.load_report(), record.changes, record.git, environ)


def describe_run(run: Run) -> RunSummary:
    try:
        start = run.load_start()
        if not run.has_report():
            status = "running" if run.is_live() else "promoted" if landed(run.folder) else "interrupted"
            return RunSummary(run.id, run.started, status, None, start.repo, start.argv)
        kept = load_kept(run, start, {})
    except (SandboxrunError, FileNotFoundError):
        return RunSummary(run.id, run.started, "running" if run.is_live() else "unreadable")
    outcome = kept.current_report.outcome
    return RunSummary(run.id, run.started, kept.status, outcome, start.repo, start.argv, len(kept.report.changes))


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


def save_changes(repository: Repository, run: Run, merge: Merge, verdict: Verdict, *, for_later: bool) -> None:
    """Store what `apply` needs. `for_later` is for changes that do not land now.

    A secret that was found stays a finding, since a later `apply` may no longer know its value.
    """
    change_set = merge.change_set
    changes: Sequence[Change] = verdict.changes
    if verdict.discarded:
        changes = sorted((*changes, *verdict.discarded), key=tree_order)
    if merge.own:
        changes = [merge.own.get(change.path, change) for change in changes]
    if for_later:
        restore_unmerged(run)
        keep_bases(repository, run, (change for change in changes if change.after or change.stale))
        with Tree(repository.path) as repo:
            changes = [_with_base_digest(repo, change) for change in repository.caller.counted("keeping", changes)]
    changed = {change.path for change in change_set.changes}
    touches = tuple(touch for touch in change_set.touches if touch.path not in changed)
    secrets = [f for f in verdict.findings if f.rule == SECRET_RULE]
    findings = dict.fromkeys((*change_set.findings, *secrets))
    run.save_changes(replace(change_set, changes=tuple(changes), touches=touches, findings=tuple(findings)))


def prune_workspace(run: Run, kept: Sequence[Change]) -> None:
    """Delete the run's scratch folder, and every file of its workspace that is not among the kept changes."""
    if os.path.isdir(run.files):
        with Tree(run.files) as files:
            _keep_only(files, kept, run.scratch)
    delete_tree(run.scratch, run.repo_folder)


def _with_base_digest(repo: Tree, change: Change) -> Change:
    """Add the digest of the repository's file, so that saving it again unchanged does not cause a conflict later."""
    before = change.before
    if change.stale or not before or before.kind != "file" or before.content or before.size > _MAX_HASHED_BYTES:
        return change
    with log.best_effort("hash a file of the repository"):
        digest, status = repo.digest(change.path), repo.stat(change.path)
        if status and (status.st_ino, status.st_ctime_ns) == (before.inode, before.ctime_ns):
            return replace(change, before=replace(before, content=digest))
    return change


def _keep_only(files: Tree, changes: Iterable[Change], trash: str) -> None:
    """Move everything but the changes to `trash`. Sync the changes, because the overlay was mounted volatile."""
    kept = {change.path: change.kind for change in changes if change.after}
    folders = {"", *(folder for path in kept for folder in ancestors(path))}
    folders.update(path for path, kind in kept.items() if kind == "dir" and not is_git(name_of(path)))
    with Barrier() as barrier:
        for folder in sorted(folders):
            for name in files.names(folder):
                path = join(folder, name)
                if path in folders:
                    continue
                parent = files.folder(folder)
                mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
                if path not in kept:
                    if stat.S_ISDIR(mode):
                        os.chmod(name, 0o700, dir_fd=parent)  # moving a folder writes to it
                    os.rename(name, f"{trash}/{os.urandom(8).hex()}", src_dir_fd=parent)
                elif stat.S_ISREG(mode):
                    barrier.file(files, path)
            if kept:
                barrier.folder(files, folder)
