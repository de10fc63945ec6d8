"""Reducing a workspace to the changes that are worth keeping, and storing what `apply` needs."""

import os
import stat
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import ancestors, join, name_of
from sandboxrun.fs.trash import delete_tree
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.judge.builtin import is_git
from sandboxrun.judge.changes import Change, tree_order
from sandboxrun.judge.findings import SECRET_RULE
from sandboxrun.judge.verdict import Verdict
from sandboxrun.merging.bases import keep_bases
from sandboxrun.merging.merge import restore_unmerged
from sandboxrun.merging.result import Merge
from sandboxrun.store.runs import Run
from sandboxrun.workspace.repository import Repository
lazy from sandboxrun.workspace.warm import WarmCopy, keep_warm

_MAX_HASHED_BYTES = 1 << 28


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


def prune_workspace(run: Run, kept: Sequence[Change], warm: WarmCopy | None = None) -> None:
    """Delete the run's scratch folder, and every file of its workspace that is not among the kept changes."""
    remove(run.baseline)  # after a crash, a scan would take what we remove here for the command's deletions
    if warm:
        with log.best_effort("keep the copy warm"):
            keep_warm(run, warm, (change.path for change in kept))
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
