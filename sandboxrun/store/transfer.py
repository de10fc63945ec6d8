"""Exporting a run as a bundle for another machine to judge, and taking the changes of a run from a bundle."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache

from msgspec.structs import replace

from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.fs.tree import NEW_FILE, Tree, opened
from sandboxrun.git.results import collect_git_results
from sandboxrun.judge.changes import Change, ChangeSet, Entry, protect_hidden, tree_order
from sandboxrun.judge.findings import rule_info
from sandboxrun.linux.libc import write_all
from sandboxrun.merging.bases import base_of, find_base
from sandboxrun.promotion.landed import locate
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store import bundle
from sandboxrun.store.bundle import BundleCommits, BundleEntry, BundleItem, BundleReader, Manifest
from sandboxrun.store.kept import KeptRun
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey

_UNKNOWN_BASE = BundleEntry("file", 0, "")  # it matches no file, since we do not know what the command saw


class NotExportable(SandboxrunError):
    exit_code = 120


def export_run(caller: Caller, kept: KeptRun, output: str) -> Manifest:
    """Write a bundle of what the run would land, or has landed. Ignored files are left out."""
    with ExitStack() as stack:
        _check_exportable(kept)
        tree_at = cache(lambda root: stack.enter_context(Tree(root)))
        landed = {change.path for change in kept.landed}
        saved = kept.run.load_changes()
        listed = {change.path for change in kept.report.changes} - saved.moved_along
        merged = {c.path: c for c in kept.landed if os.path.lexists(f"{kept.run.unmerged}/{c.path}")}
        changes = {change.path: merged.get(change.path, change) for change in saved.changes if change.path in listed}
        if len(changes) < len(listed):  # the report has the name redacted
            raise NotExportable(f"run {kept.run.id} cannot be exported: a path's name holds a secret", "apply it here")

        def item(change: Change) -> BundleItem:
            before, after = change.before, change.after
            old, new = locate(kept.site, change, change.path in landed)
            if before and old and before.kind == "file" and change.path in landed and not before.content:
                before = replace(before, content=tree_at(old[0]).digest(old[1]))
            if after and new and change.kind == "file" and tree_at(new[0]).digest(new[1]) != after.content:
                raise UsageError(f"{change.path} has changed since the run", "run the command again, with --review")
            return BundleItem(
                change.path, _base_side(kept.run, saved, change) if change.stale else _side(before), _side(after)
            )

        def open_content(item: BundleItem) -> int:
            root, path = locate(kept.site, changes[item.path], item.path in landed)[1] or ("", "")
            return tree_at(root).open(path)

        items = tuple(map(item, changes.values()))
        commits, members = _commits_of(caller, kept, stack)
        manifest = Manifest(bundle.VERSION, kept.run.id, kept.report.command.argv, items, commits)
        try:
            file = stack.enter_context(open(os.path.join(caller.cwd, output), "wb"))
        except OSError as error:
            raise UsageError(f"cannot write {output}: {error.strerror}", "give -o another path") from None
        bundle.write(file, manifest, open_content, members)
        return manifest


def import_bundle(repository: Repository, run: Run, name: str) -> Execution:
    """Take a run's changes from a bundle, in place of running a command."""
    try:
        file = open(os.path.join(repository.caller.cwd, name), "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}", "check the path") from None
    with file:
        reader = BundleReader(file, name)
        change_set = protect_hidden(_unpack(repository, run, reader), repository.survey.private)
        notes = [f"imported; the bundle says that it is run {reader.manifest.run[:20]}"]
        if reader.manifest.commits and repository.policy.git.value != "scratch":
            from sandboxrun.store.transfer_git import import_commits

            import_commits(repository, run, reader)
            change_set, more = collect_git_results(repository, run, change_set, None, review=False)
            notes += more
    gap = "what the command did beside these changes, and secrets that only its machine knows"
    return Execution(ending=Ending(0), change_set=replace(change_set, gaps=(gap,)), notes=tuple(notes))


def _commits_of(caller: Caller, kept: KeptRun, stack: ExitStack) -> tuple[tuple[BundleCommits, ...], dict[str, str]]:
    if not os.path.isdir(kept.run.commits):
        return (), {}
    from sandboxrun.store.transfer_git import export_commits

    repository = stack.enter_context(kept.repository(caller, kept.start.sources))
    if not os.path.exists(kept.run.commit_secrets):
        return export_commits(repository, kept.run)
    if repository.policy.git.value == "follow":
        hint = f"take its files here with `sandboxrun apply {kept.run.id} --only-allowed`"
        raise NotExportable(f"run {kept.run.id} cannot be exported: a commit holds a secret", hint)
    return (), {}


def _base_side(run: Run, saved: ChangeSet, change: Change) -> BundleEntry:
    if change.path in saved.changed_first or not (base := base_of(run, change.path)):
        return _UNKNOWN_BASE
    with Tree(run.bases) as bases:
        return BundleEntry("file", base.mode, bases.digest(change.path))


def _check_exportable(kept: KeptRun) -> None:
    """Refuse findings that the other machine could not repeat: it lacks our secrets, and what the scan left out."""
    changed = {change.path for change in kept.report.changes}
    for finding in kept.report.findings:
        if finding.rule == "builtin.limit" or (rule_info(finding.rule).blocks_export and finding.path in changed):
            problem = f"run {kept.run.id} cannot be exported: {finding.path}: {finding.message}"
            raise NotExportable(problem, f"take the rest here with `sandboxrun apply {kept.run.id} --only-allowed`")


def _side(entry: Entry | None) -> BundleEntry | None:
    if entry is None or entry.kind == "special":
        return None
    return BundleEntry(entry.kind, entry.mode, entry.content)


def _unpack(repository: Repository, run: Run, reader: BundleReader) -> ChangeSet:
    """Write the bundle's content into the run. A change is stale if the repository differs from the bundle's base."""
    os.mkdir(run.files, 0o700)
    with Tree(run.files) as files, Tree(repository.path) as repo:
        sizes = {item.path: _write(files, item, chunks) for item, chunks in reader.contents()}
        changes = []
        for item in reader.manifest.items:
            if item.after and item.after.kind == "dir":
                files.folder(item.path, create=True)
            elif item.after and item.after.kind == "symlink":
                parent, name = files.at(item.path, create=True)
                os.symlink(item.after.content, name, dir_fd=parent)
            changes += _change(repository.survey, repo, item, sizes.get(item.path, 0))
            if changes and changes[-1].stale and changes[-1].path == item.path and item.before:
                find_base(repository, run, item.path, item.before.content, item.before.mode)
    return ChangeSet(tuple(sorted(changes, key=tree_order)))


def _write(files: Tree, item: BundleItem, chunks: Iterator[bytes]) -> int:
    parent, name = files.at(item.path, create=True)
    digest, size = hashlib.sha256(), 0
    with opened(name, NEW_FILE, parent) as fd:
        for chunk in chunks:
            digest.update(chunk)
            write_all(fd, chunk)
            size += len(chunk)
    if not item.after or digest.hexdigest() != item.after.content:
        raise UsageError(f"the bundle is damaged: {item.path} is not what its manifest says", "export the run again")
    return size


def _change(survey: Survey, repo: Tree, item: BundleItem, size: int) -> list[Change]:
    before = entry_at(repo, item.path)
    side = item.after
    after = Entry(side.kind, side.mode, size, "" if side.kind == "dir" else side.content) if side else None
    if before and before.kind == "file" and not survey.is_hidden(item.path):
        before = replace(before, content=repo.digest(item.path))
    base = item.before
    is_base = _is_same(before, base)
    if is_base and before and after and base and (base.kind, base.mode) == (after.kind, after.mode):
        after = replace(after, mode=before.mode)  # the run left the mode alone, and checkouts differ by their umask
    # There is nothing to do if the path was deleted here too, or the folder was made here too.
    if not (before or after) or (before and after and before.kind == after.kind == "dir" and not base):
        return []
    return [Change(item.path, before, after, stale=not is_base)]


def _is_same(here: Entry | None, claimed: BundleEntry | None) -> bool:
    if here is None or claimed is None:
        return here is None and claimed is None
    return (here.kind, here.content, here.mode & 0o100) == (claimed.kind, claimed.content, claimed.mode & 0o100)
