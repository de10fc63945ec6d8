"""Exporting a run as a bundle for another machine to judge, and taking the changes of a run from a bundle."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from typing import BinaryIO

from msgspec.structs import replace

from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, ChangeSet, Entry, sparing_hidden, tree_order
from sandboxrun.judge.findings import rule_info
from sandboxrun.linux.libc import write_all
from sandboxrun.promotion.landed import locate
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store import bundle
from sandboxrun.store.bundle import BundleEntry, BundleItem, BundleReader, Manifest
from sandboxrun.store.kept import KeptRun
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey


class NotExportable(SandboxrunError):
    exit_code = 120


def export_run(caller: Caller, kept: KeptRun, output: str) -> Manifest:
    """What the run would land, or has landed. Its discarded files and its commits stay here."""
    with ExitStack() as stack:
        _check_exportable(kept)
        tree_at = cache(lambda root: stack.enter_context(Tree(root)))
        landed, listed = {change.path for change in kept.landed}, {change.path for change in kept.report.changes}
        changes = {c.path: c for c in kept.run.load_changes().changes if c.path in listed}
        if len(changes) < len(listed):  # the report has the name redacted
            raise NotExportable(f"run {kept.run.id} cannot be exported: a path's name holds a secret", "apply it here")

        def item(change: Change) -> BundleItem:
            before, (old, new) = change.before, locate(kept.site, change, change.path in landed)
            if before and old and before.kind == "file" and change.path in landed and not before.content:
                before = replace(before, content=tree_at(old[0]).digest(old[1]))
            if (
                change.after
                and new
                and change.kind == "file"
                and tree_at(new[0]).digest(new[1]) != change.after.content
            ):
                raise UsageError(f"{change.path} has changed since the run", "run the command again, with --review")
            # With no record of what the command saw, the base can match nothing.
            return BundleItem(
                change.path, BundleEntry("file", 0, "") if change.stale else _side(before), _side(change.after)
            )

        def open_content(item: BundleItem) -> int:
            root, path = locate(kept.site, changes[item.path], item.path in landed)[1] or ("", "")
            return tree_at(root).open(path)

        manifest = Manifest(bundle.VERSION, kept.run.id, kept.report.command.argv, tuple(map(item, changes.values())))
        with _created(caller, output) as file:
            bundle.write(file, manifest, open_content)
        return manifest


def _created(caller: Caller, output: str) -> BinaryIO:
    try:
        return open(os.path.join(caller.cwd, output), "wb")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}", "give -o another path") from None


def _check_exportable(kept: KeptRun) -> None:
    """The other machine knows neither this one's secrets nor what the scan left out."""
    changed = {change.path for change in kept.report.changes}
    for finding in kept.report.findings:
        if finding.rule == "builtin.limit" or (rule_info(finding.rule).blocks_export and finding.path in changed):
            problem = f"run {kept.run.id} cannot be exported: {finding.path}: {finding.message}"
            raise NotExportable(problem, f"take the rest here with `sandboxrun apply {kept.run.id} --only-allowed`")


def _side(entry: Entry | None) -> BundleEntry | None:
    if entry is None or entry.kind == "special":
        return None
    return BundleEntry(entry.kind, entry.mode, entry.content)


def import_bundle(repository: Repository, run: Run, name: str) -> Execution:
    """Take a run's changes from a bundle, in place of running a command."""
    try:
        file = open(os.path.join(repository.caller.cwd, name), "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}", "check the path") from None
    with file:
        reader = BundleReader(file, name)
        change_set = sparing_hidden(_unpack(repository, run, reader), repository.survey.private)
    gap = "what the command did beside these changes, and secrets that only its machine knows"
    note = f"imported; the bundle says that it is run {reader.manifest.run[:20]}"
    return Execution(ending=Ending(0), change_set=replace(change_set, gaps=(gap,)), notes=(note,))


def _unpack(repository: Repository, run: Run, reader: BundleReader) -> ChangeSet:
    """What is here before each change comes from the repository. Where the bundle says otherwise, it is stale."""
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
    return ChangeSet(tuple(sorted(changes, key=tree_order)))


def _write(files: Tree, item: BundleItem, chunks: Iterator[bytes]) -> int:
    parent, name = files.at(item.path, create=True)
    digest, size = hashlib.sha256(), 0
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
    try:
        for chunk in chunks:
            digest.update(chunk)
            write_all(fd, chunk)
            size += len(chunk)
    finally:
        os.close(fd)
    if not item.after or digest.hexdigest() != item.after.content:
        raise UsageError(f"the bundle is damaged: {item.path} is not what its manifest says", "export the run again")
    return size


def _change(survey: Survey, repo: Tree, item: BundleItem, size: int) -> list[Change]:
    before = entry_at(repo, item.path)
    side = item.after
    after = Entry(side.kind, side.mode, size, "" if side.kind == "dir" else side.content) if side else None
    if before and before.kind == "file" and not survey.is_hidden(item.path):
        before = replace(before, content=repo.digest(item.path))
    is_base = _is_same(before, item.before)
    if (
        is_base
        and before
        and after
        and item.before
        and (item.before.kind, item.before.mode) == (after.kind, after.mode)
    ):
        after = replace(after, mode=before.mode)  # the run left the mode alone, and checkouts differ by their umask
    # Already so: deleted here too, or a folder that was made here too.
    if not (before or after) or (before and after and before.kind == after.kind == "dir" and not item.before):
        return []
    return [Change(item.path, before, after, stale=not is_base)]


def _is_same(here: Entry | None, claimed: BundleEntry | None) -> bool:
    if here is None or claimed is None:
        return here is None and claimed is None
    return (here.kind, here.content, here.mode & 0o100) == (claimed.kind, claimed.content, claimed.mode & 0o100)
