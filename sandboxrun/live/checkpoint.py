"""Copying a live run's changes out of its workspace. Only the copy, which the command cannot reach, is ever landed."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.errors import HostError
from sandboxrun.fs import clock
from sandboxrun.fs.copying import copy_file
from sandboxrun.fs.paths import is_within, join, name_of, relative_to
from sandboxrun.fs.tree import NEW_FILE, Tree, opened, remove
from sandboxrun.git import refs
from sandboxrun.git.results import is_worktree
from sandboxrun.git.scratch import ORIGIN, GitBaseline, load_git_baselines
from sandboxrun.judge.builtin import MOVING, VIRTUALENV_MARK, is_git, is_too_deep
from sandboxrun.judge.changes import Change, ChangeSet, tree_order
from sandboxrun.judge.paths import PathJudge
from sandboxrun.linux.pausing import paused
from sandboxrun.live.quiet import QuietFolders
from sandboxrun.merging.bases import copy_bases, keep_bases
from sandboxrun.repo.git import nearest_checkout
from sandboxrun.repo.state import RunFolder
from sandboxrun.sandbox.observers import Observers
from sandboxrun.workspace.listing import files_below
from sandboxrun.workspace.repository import Repository
from sandboxrun.workspace.scan import compare, with_moves_and_credentials
from sandboxrun.workspace.states import create_entry, entry_at
from sandboxrun.workspace.versions import SyncStep

_LARGE_BYTES = 1 << 20  # before a larger file is copied, we ask whether it would be discarded
_GIT_FILES = ("HEAD", "packed-refs", "refs", "logs/HEAD", refs.STASHES, ORIGIN)
_RETRIES = 5


class Checkpoint(Struct, frozen=True):
    change_set: ChangeSet
    steps: dict[str, SyncStep]  # what each changed path is in the workspace, to be recorded once it has landed
    same: list[SyncStep]  # the files that the command wrote, and that equal the user's
    put_back: list[SyncStep]  # those that are their bases again, while the user's have changed
    git: dict[str, refs.RefFiles]  # the references of each checkout


class Checkpointer:
    def __init__(self, repository: Repository, run: RunFolder, observers: Observers) -> None:
        self._repository, self._run, self._observers = repository, run, observers
        self._is_skipped: dict[str, bool] = {}  # the rules never change, so neither do these answers
        self._left_out: set[str] = set()  # new worktrees and virtualenvs
        with Tree(run.files) as files:
            self._quiet = QuietFolders(files, observers.sandbox.view)

    def close(self) -> None:
        self._quiet.close()

    def take(self, part: RunFolder, *, whole: bool = False) -> Checkpoint:
        """Copy the changes into `part`. Unless `whole`, folders that are discarded anyway wait for the end."""
        for _ in range(_RETRIES):
            with log.best_effort("copy the changes out", FileNotFoundError, NotADirectoryError, BlockingIOError):
                return self._take(part, whole)
            remove(part.files)
            os.mkdir(part.files, 0o700)
        return self._take(part, whole)

    def _take(self, part: RunFolder, whole: bool) -> Checkpoint:
        repository, observers = self._repository, self._observers
        self._folders_to_skip(set(), set())  # so that git is asked about new folders before the pause
        watched, unwatched = set[str](), set[str]()
        began = time.monotonic()
        with Tree(self._run.files) as files, Tree(part.files) as copy, paused(observers.sandbox.pid):
            skipped = set[str]() if whole else self._folders_to_skip(watched, unwatched)
            found = compare(repository, observers.workspace, skipped)
            busy = [*(change.path for change in (*found.changes, *found.same)), *(f.path or "" for f in found.findings)]
            self._quiet.add(watched - skipped, [*busy, *unwatched])
            if found.removed_folders and skipped:  # ignored folders may have moved with one
                found = compare(repository, observers.workspace, ())
            if any(MOVING in change.path for change in found.changes):
                raise BlockingIOError("a folder is being renamed")
            found.changes = [change for change in found.changes if whole or not self._is_large_output(change)]
            found.changes = [_copied(files, copy, change) for change in sorted(found.changes, key=tree_order)]
            git = {baseline.path: _copy_git(files, copy, baseline) for baseline in load_git_baselines(self._run)}
            touches = observers.watcher.collect()
            clock.stamp(self._run.scratch)  # so that the command's next write gets another ctime
        log.debug(f"paused the command for {1000 * (time.monotonic() - began):.1f} ms")
        with Tree(part.files) as copy, Tree(repository.path) as repo:
            steps = {change.path: _step(copy, change) for change in found.changes}
            same = [
                replace(_step(repo, c), ctime=c.before.ctime_ns) for c in found.same if c.before and repo.stat(c.path)
            ]
            put_back = [replace(steps[c.path], ctime=0) for c in self._as_their_bases(found.changes, steps)]
        unchanged = {step.path for step in put_back}
        found.changes = [change for change in found.changes if change.path not in unchanged]
        change_set = observers.completed(with_moves_and_credentials(repository, part, found), touches)
        copy_bases(self._run.bases, part, (change.path for change in change_set.changes))
        return Checkpoint(replace(change_set, left_out=frozenset(self._left_out)), steps, same, put_back, git)

    def _as_their_bases(self, changes: list[Change], steps: dict[str, SyncStep]) -> Iterator[Change]:
        if not (stale := [c for c in changes if c.stale and c.before and c.after and c.kind == "file"]):
            return
        keep_bases(self._repository, self._run, stale)
        with Tree(self._run.bases) as bases:
            for change in stale:
                base, stamp = entry_at(bases, change.path), steps[change.path].stamp
                is_like = base and change.after and not (base.mode ^ change.after.mode) & 0o100
                if is_like and stamp and bases.digest(change.path) == stamp[2]:
                    yield change

    def _folders_to_skip(self, watched: set[str], unwatched: set[str]) -> set[str]:
        """Return the folders that need no scan, because nothing was written there or nothing there can land.

        Each other folder is added to `watched` if a watch could be put on it, and otherwise to `unwatched`.
        """
        skipped, level, survey = set[str](), [""], self._repository.survey
        self._quiet.read_events()
        with Tree(self._run.files) as files:
            while level:
                for folder in level:
                    (watched if self._quiet.watch(files, folder) else unwatched).add(folder)
                below = [path for folder in level for path in _subfolders(files, folder)]
                level = [path for path in below if path not in self._quiet]
                self._classify(dict.fromkeys(level, True))
                self._left_out.difference_update(level)
                new = (path for path in level if path not in survey.folders and self._is_unrestricted(path))
                self._left_out.update(p for p in new if is_worktree(files, p) or files.stat(f"{p}/{VIRTUALENV_MARK}"))
                level = [path for path in level if not (self._is_skipped[path] or path in self._left_out)]
                skipped.update(set(below).difference(level))
        return skipped

    def _is_large_output(self, change: Change) -> bool:
        if not change.after or change.after.size < _LARGE_BYTES:
            return False
        self._classify({change.path: False})
        return self._is_skipped[change.path]

    def _classify(self, paths: dict[str, bool]) -> None:
        repository = self._repository
        if not (unknown := {path: is_dir for path, is_dir in paths.items() if path not in self._is_skipped}):
            return
        with Tree(repository.path) as tree:
            judge = PathJudge(repository.rules, repository.facts(tree, unknown))
            for path, is_dir in unknown.items():
                status = judge.status(path, is_dir)
                is_discarded = status.discard and not status.hidden and self._is_unrestricted(path)
                self._is_skipped[path] = bool(is_discarded) and not self._holds_wanted(path)

    def _is_unrestricted(self, path: str) -> bool:
        """Tell whether nothing at or below a discarded path could refuse the run."""
        return not (self._repository.rules.deny.reaches(path) or self._repository.rules.hide.reaches(path))

    def _holds_wanted(self, folder: str) -> bool:
        checkout = nearest_checkout(self._repository.checkouts, folder)
        own = f"{relative_to(folder, checkout.path)}/" if checkout else ""
        is_named = any(is_within(path, folder) for path in self._repository.rules.allow[0].literals)
        is_old = checkout and folder in self._repository.survey.folders
        return is_named or bool(checkout and is_old and any(path.startswith(own) for path in checkout.tracked))


def _subfolders(files: Tree, folder: str) -> list[str]:
    with suppress(OSError), os.scandir(files.folder(folder)) as entries:  # the command is running
        paths = (join(folder, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False))
        return [path for path in paths if not is_git(name_of(path)) and not is_too_deep(path)]
    return []


def _copied(files: Tree, copy: Tree, change: Change) -> Change:
    """Copy what a change leaves at its path, and return the change with the size that the copy has."""
    if not (after := change.after):
        return change
    parent, name = copy.at(change.path, create=True)
    try:
        create_entry(files, change.path, replace(after, mode=after.mode | 0o400), parent, name)
    except PermissionError:
        hint = "have the command make it readable, or wait for the run to end"
        raise HostError(f"{change.path} cannot be read while the command runs", hint) from None
    if after.kind != "file":
        return change
    return replace(change, after=replace(after, size=os.stat(name, dir_fd=parent).st_size))


def _step(content: Tree, change: Change) -> SyncStep:
    if not (after := change.after):
        return SyncStep(change.path, False)
    if after.kind == "dir":
        return SyncStep(change.path, True, folder=(0, after.mode))
    digest = content.digest(change.path) if after.kind == "file" else ""
    return SyncStep(change.path, True, (after.inode, after.ctime_ns, digest))


def _copy_git(files: Tree, copy: Tree, baseline: GitBaseline) -> refs.RefFiles:
    """Copy the references of a scratch .git, and its objects if any reference has moved."""
    top = join(baseline.path, ".git")
    if not files.is_folder(top):
        return baseline.refs

    def copy_all(*names: str) -> None:
        for path, _ in [found for name in names for found in files_below(files, f"{top}/{name}")]:
            copy_file(files.at(path), copy.at(path, create=True), 0o600)

    copy_all(*_GIT_FILES, *(f"worktrees/{name}/HEAD" for name in files.names(f"{top}/worktrees")))
    for name in (name for name in refs.OPERATIONS if files.stat(f"{top}/{name}")):
        copy.folder(f"{top}/{name}", create=True)
    with opened("config", NEW_FILE, copy.folder(top, create=True)) as fd:  # its atime tells whether git was used
        os.utime(fd, ns=(config.st_atime_ns if (config := files.stat(f"{top}/config")) else 1, 0))
    with Tree(f"{copy.root}/{top}") as git_dir:
        ended = refs.written_refs(git_dir)
    if refs.differ(ended, baseline.refs):
        copy_all("objects", "lfs/objects")
    return ended
