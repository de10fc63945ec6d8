"""Bases: the version of each file on which the run's change builds. Only those that may be needed are stored."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial

from sandboxrun import log
from sandboxrun.fs.paths import ancestors, relative_to
from sandboxrun.fs.tree import NEW_FILE, Tree, opened, remove
from sandboxrun.git.filters import checked_out
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.linux.libc import write_all
from sandboxrun.repo.edits import diff_tree, parse_edits
from sandboxrun.repo.git import LITERAL_PATHS, Checkout, GitError, nearest_checkout
from sandboxrun.repo.state import RunFolder
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.snapshot import MAX_BASE_BYTES, Snapshot, copy_if, load_snapshot
from sandboxrun.workspace.states import entry_at
from sandboxrun.workspace.survey import Survey

_MAX_VERSIONS = 50


def keep_bases(repository: Repository, run: RunFolder, changes: Iterable[Change]) -> None:
    """Store the base of each of these files that has none yet.

    It is copied from the repository if the file is unchanged there, and otherwise taken from the run's snapshot.
    """
    os.makedirs(run.bases, 0o700, exist_ok=True)
    with Tree(repository.path) as repo, Tree(run.bases) as bases:
        wanted = (c for c in changes if c.before and c.before.kind == "file" and not bases.stat(c.path))
        visible = (change for change in wanted if not repository.survey.is_hidden(change.path))
        changed = [c.path for c in visible if c.stale or not copy_if(repo, bases, c.path, partial(_is_before, c))]
        if changed and (snapshot := load_snapshot(run)):
            as_at_start = (path for path in changed if path not in repository.survey.synced.ctimes)
            paths = [path for path in as_at_start if _is_in_same_folder(repository.survey, repo, path)]
            _keep_from_snapshot(repository, run, snapshot, paths, repo, bases)


def copy_bases(folder: str, run: RunFolder, paths: Iterable[str]) -> set[str]:
    """Make the files of another folder the bases of these paths. Return the paths that it has."""
    os.makedirs(run.bases, 0o700, exist_ok=True)
    if not os.path.isdir(folder):
        return set()
    with Tree(folder) as source, Tree(run.bases) as bases:
        found = [path for path in paths if source.stat(path)]
        for path in found:
            parent, name = bases.at(path, create=True)
            remove(name, parent)
        return {path for path in found if copy_if(source, bases, path, bool)}


def find_base(repository: Repository, run: RunFolder, path: str, digest: str, mode: int) -> None:
    """Store the base of an imported file, if one of its latest versions in git has this SHA-256."""
    checkout = nearest_checkout(repository.checkouts, path)
    if not checkout or not digest or repository.survey.is_hidden(path):
        return
    own = relative_to(path, checkout.path)
    os.makedirs(run.bases, 0o700, exist_ok=True)
    with log.best_effort(f"search the history of {path}", GitError), Tree(run.bases) as bases:
        commits = checkout.lines("rev-list", f"--max-count={_MAX_VERSIONS}", "HEAD", "--", own, **LITERAL_PATHS)
        output = diff_tree(checkout, "-r", "--stdin", "--root", "--no-commit-id", "--", own, given=commits)
        edits = parse_edits(output)
        for blob in dict.fromkeys(id_ for edit in edits if edit.path == own for id_ in (edit.id, edit.old_id)):
            content = _committed_version(checkout, blob, path)
            if content is not None and hashlib.sha256(content).hexdigest() == digest:
                _write_base(bases, path, content, mode)
                return


def base_of(run: RunFolder, path: str) -> Entry | None:
    if not os.path.isdir(run.bases):
        return None
    with Tree(run.bases) as bases:
        return entry if (entry := entry_at(bases, path)) and entry.kind == "file" else None


def _committed_version(checkout: Checkout, blob: str, path: str) -> bytes | None:
    """Return a blob as git would write it to a path of the repository, if it is present and can be a base."""
    with log.best_effort(f"read the committed version of {path}", GitError):
        if checkout.sizes([blob]).get(blob, MAX_BASE_BYTES + 1) <= MAX_BASE_BYTES:
            return checked_out(checkout, blob, relative_to(path, checkout.path))
    return None


def _write_base(bases: Tree, path: str, content: bytes, mode: int) -> None:
    """Store a base whose mode is known only by its execute bit. Permissions that either side lacks then stay off."""
    parent, name = bases.at(path, create=True)
    with opened(name, NEW_FILE, parent) as fd:
        write_all(fd, content)
        os.fchmod(fd, 0o777 if mode & 0o100 else 0o666)


def _is_before(change: Change, status: os.stat_result) -> bool:
    before = change.before
    return before is not None and (status.st_ino, status.st_ctime_ns) == (before.inode, before.ctime_ns)


def _is_in_same_folder(survey: Survey, repo: Tree, path: str) -> bool:
    """Tell whether the folders above a path are still those that the run started with."""
    statuses = ((survey.folders.get(folder), repo.stat(folder)) for folder in ("", *ancestors(path)))
    return all(start and now and start[0] == now.st_ino for start, now in statuses)


def _keep_from_snapshot(
    repository: Repository, run: RunFolder, snapshot: Snapshot, paths: list[str], repo: Tree, bases: Tree
) -> None:
    with Tree(f"{run.snapshot}/files") as copies:
        for path in paths:
            if path in snapshot.dirty:
                copy_if(copies, bases, path, bool)
            # If the host changed the file while git looked, we cannot tell whether it was committed at the start.
            elif (status := repo.stat(path)) and status.st_ctime_ns > snapshot.finished:
                _keep_committed(repository, snapshot, path, bases)


def _keep_committed(repository: Repository, snapshot: Snapshot, path: str, bases: Tree) -> None:
    checkout = nearest_checkout(repository.checkouts, path)
    if not checkout or checkout.path not in snapshot.heads:
        return
    own = relative_to(path, checkout.path)
    with log.best_effort(f"find the base of {path}", GitError):
        # Git calls a file clean without looking if it is marked assume-unchanged or skip-worktree.
        is_unwatched = checkout.git("ls-files", "-v", "--", own, variables=LITERAL_PATHS).startswith((b"h", b"s", b"S"))
        row = checkout.git("ls-tree", snapshot.heads[checkout.path], "--", own, variables=LITERAL_PATHS).split()
        if is_unwatched or not row or not row[0].startswith(b"100"):
            return
        if (content := _committed_version(checkout, row[2].decode(), path)) is not None:
            _write_base(bases, path, content, int(row[0], 8))


def drop_bases(run: RunFolder, paths: Iterable[str]) -> None:
    os.makedirs(run.bases, 0o700, exist_ok=True)
    with Tree(run.bases) as bases:
        for path in paths:
            if bases.stat(path):
                parent, name = bases.at(path)
                remove(name, parent)
                bases.forget()
