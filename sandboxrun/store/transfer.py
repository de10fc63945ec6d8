"""Taking the changes of a run from a bundle."""

import hashlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from sandboxrun.errors import UsageError
from sandboxrun.fs.tree import NEW_FILE, Tree, opened
from sandboxrun.git.results import collect_git_results
from sandboxrun.judge.changes import Change, ChangeSet, Entry, protect_hidden, tree_order
from sandboxrun.linux.libc import write_all
from sandboxrun.merging.bases import find_base
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store.bundle import BundleEntry, BundleItem, BundleReader
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey
lazy from sandboxrun.store.transfer_git import import_commits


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
            import_commits(repository, run, reader)
            change_set, more = collect_git_results(repository, run, change_set, None, review=False)
            notes += more
    gap = "what the command did beside these changes, and secrets that only its machine knows"
    return Execution(ending=Ending(0), change_set=replace(change_set, gaps=(gap,)), notes=tuple(notes))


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
