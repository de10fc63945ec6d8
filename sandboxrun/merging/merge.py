"""Bringing a run's changes up to date with the repository, by merging each file that the user has changed too.

A merged file takes the place of the run's own in its `files`, so that it is judged and landed like any other. The run's
own version waits in `unmerged`, and comes back unless the merge lands.
"""

import os

from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.changes import ChangeSet, Entry
from sandboxrun.merging.result import Merge, versions_of
from sandboxrun.promotion.landed import landed
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.listing import files_below
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.merging.files import FileMerger


def merge_changes(repository: Repository, run: RunFolder, change_set: ChangeSet, *, markers: bool = False) -> Merge:
    """Merge what can be merged. Whatever else the user has changed is left for promotion to report as a conflict."""
    restore_unmerged(run)
    edits = [c for c in change_set.changes if c.before and c.before.kind == c.kind == "file"]
    if not edits and not markers:
        return Merge(change_set)
    with Tree(repository.path) as repo:
        merge = Merge(change_set, versions=versions_of(repo, (change.path for change in edits)))
        moved = [c for c in edits if c.stale or (c.before and merge.versions[c.path] != _version_of(c.before))]
        added = [c for c in change_set.changes if markers and not c.before and c.kind == "file" and repo.stat(c.path)]
        if moved or added:
            FileMerger(repository, run, repo, merge, markers).merge_all([*moved, *added])
    return merge


def restore_unmerged(run: RunFolder) -> None:
    """Put the run's own version back in place of each merged file that is not in the repository."""
    if not os.path.isdir(run.unmerged):
        return
    done = {change.path for change in landed(run.folder)}
    with Tree(run.unmerged) as own, Tree(run.files) as files, Barrier() as barrier:
        for path in [path for top in own.names("") for path, _ in files_below(own, top) if path not in done]:
            (source, name), (target, _) = own.at(path), files.at(path, create=True)
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
            remove(name, source)  # the rename does nothing if a crash has left both names on one inode
            barrier.parent(files, path)


def _version_of(entry: Entry) -> tuple[int, int]:
    return entry.inode, entry.ctime_ns
