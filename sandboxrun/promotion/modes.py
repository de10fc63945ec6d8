"""Modes of the repository's paths: those that the run changed, and those that would lock their owner out."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change
from sandboxrun.promotion.journal import Mode
from sandboxrun.promotion.site import parent_of


def access(folder: bool) -> int:
    """The bits that everything in a run's folder has, whatever its true mode."""
    return stat.S_IRWXU if folder else stat.S_IRUSR


def paths_to_enter(changes: Sequence[Change]) -> list[str]:
    """Every path whose mode could get in the way, parents first."""
    paths = {""}
    for change in changes:
        before = change.before
        closed = before and (before.kind == "dir" or not before.mode & stat.S_IRUSR)
        path = change.path if closed else parent_of(change.path)
        while path not in paths:
            paths.add(path)
            path = parent_of(path)
    return sorted(paths)


def find_closed(repo: Tree, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Those of our own paths that lack access, as far as can be seen without opening any."""
    closed, user = {}, os.geteuid()
    for path in paths:
        try:
            status = repo.stat(path)
        except PermissionError:
            continue
        if status and status.st_uid == user and ~status.st_mode & access(stat.S_ISDIR(status.st_mode)):
            closed[path] = status
    return closed


def lend(repo: Tree, modes: Iterable[Mode]) -> None:
    for mode in sorted(modes, key=lambda mode: mode.path):
        with _pinned(repo, mode) as (handle, now):
            if now and ~now & access(stat.S_ISDIR(now)):
                os.chmod(handle, stat.S_IMODE(now) | access(stat.S_ISDIR(now)))


def settle(repo: Tree, modes: Iterable[Mode], barrier: Barrier, *, forward: bool) -> None:
    """Follows `lend`. Children come first, since a folder may close."""
    for mode in sorted(modes, key=lambda mode: mode.path, reverse=True):
        wanted = mode.after if forward else mode.before
        with _pinned(repo, mode) as (handle, now):
            if now and stat.S_IMODE(now) != wanted:
                (barrier.folder if stat.S_ISDIR(now) else barrier.file)(repo, mode.path)
                os.chmod(handle, wanted)


@contextmanager
def _pinned(repo: Tree, mode: Mode) -> Iterator[tuple[str, int]]:
    """A name for the inode that no link can redirect, and its st_mode: 0 where it is gone or someone else set it."""
    if repo.stat(mode.path) is None:
        yield "", 0
        return
    parent, name = repo.at(mode.path)
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent) if mode.path else os.dup(parent)
    try:
        status = os.fstat(fd)
        lent = access(stat.S_ISDIR(status.st_mode))
        ours = stat.S_IMODE(status.st_mode) in (mode.before, mode.after, mode.before | lent, mode.after | lent)
        same = status.st_ino == mode.inode and not stat.S_ISLNK(status.st_mode)
        yield f"/proc/self/fd/{fd}", status.st_mode if ours and same else 0
    finally:
        os.close(fd)
