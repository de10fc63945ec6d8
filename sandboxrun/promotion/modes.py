"""Owners, modes and extended attributes: of new content, and of the repository's paths that would lock us out."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.promotion.journal import ModeChange

Owner = tuple[int, int]
_NOT_OURS_TO_SET = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)
_LABEL = "security.selinux"  # the system's: it can be replaced, never removed
_PRIVILEGE = "security.capability"  # like setuid, it does not pass to new content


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


def lend(repo: Tree, modes: Iterable[ModeChange]) -> None:
    for mode in sorted(modes, key=lambda mode: mode.path):
        with _pinned(repo, mode) as (handle, now):
            if now and ~now & access(stat.S_ISDIR(now)):
                os.chmod(handle, stat.S_IMODE(now) | access(stat.S_ISDIR(now)))


def set_final_modes(repo: Tree, modes: Iterable[ModeChange], barrier: Barrier, *, forward: bool) -> None:
    """Follows `lend`. Children come first, since a folder may close."""
    for mode in sorted(modes, key=lambda mode: mode.path, reverse=True):
        wanted = mode.after if forward else mode.before
        with _pinned(repo, mode) as (handle, now):
            if now and stat.S_IMODE(now) != wanted:
                (barrier.folder if stat.S_ISDIR(now) else barrier.file)(repo, mode.path)
                os.chmod(handle, wanted)


@contextmanager
def _pinned(repo: Tree, mode: ModeChange) -> Iterator[tuple[str, int]]:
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


def handle(tree: Tree, path: str) -> str:
    """A short name for a path of any length, for the calls that take no dir_fd."""
    parent, name = tree.at(path)
    return f"/proc/self/fd/{parent}/{name}"


def attribute_names(name: str) -> list[str]:
    try:
        return os.listxattr(name, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOENT):  # a file that vanished is a conflict, found later
            raise
        return []


def copy_attributes(source: str, target: str, names: list[str]) -> None:
    # An ACL comes last, since it may take away the write permission that the others need.
    for key in sorted(names, key=lambda key: key.startswith("system.")):
        try:
            os.setxattr(target, key, os.getxattr(source, key, follow_symlinks=False), follow_symlinks=False)
        except OSError as error:
            if error.errno not in _NOT_OURS_TO_SET:
                raise


def remove_attributes(target: str, names: list[str]) -> None:
    for key in names:
        if key != _LABEL:
            os.removexattr(target, key, follow_symlinks=False)


def give(target: str, owner: Owner) -> None:
    """As much of the ownership as we may set."""
    for user in (owner[0], -1):
        try:
            return os.chown(target, user, owner[1], follow_symlinks=False)
        except OSError as error:
            if error.errno not in _NOT_OURS_TO_SET:
                raise
    return None


def copy_metadata(source: str, status: os.stat_result, target: str) -> None:
    """Give a copy all that the original has."""
    give(target, (status.st_uid, status.st_gid))
    if not stat.S_ISLNK(status.st_mode):
        remove_attributes(target, attribute_names(target))  # an ACL from the folder that it was made in
        copy_attributes(source, target, attribute_names(source))
        with suppress(PermissionError):  # filesystems without modes
            os.chmod(target, stat.S_IMODE(status.st_mode) | access(stat.S_ISDIR(status.st_mode)))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def inherited_owner(parent: os.stat_result) -> tuple[Owner, int]:
    """The owner of what is new in a folder, and the bit that a new folder there inherits."""
    setgid, user = parent.st_mode & stat.S_ISGID, os.geteuid()
    if user == 0:
        return (parent.st_uid, parent.st_gid), setgid
    return (user, parent.st_gid if setgid else os.getegid()), setgid


def apply_metadata(
    target: str, status: os.stat_result, entry: Entry, owner: Owner, setgid: int, model: str | None
) -> bool:
    """Make staged content fit to land, with no attributes but those of `model`. Says whether its mode changed."""
    if (status.st_uid, status.st_gid) != owner:
        give(target, owner)
    if entry.kind == "symlink":
        return False
    now = was = stat.S_IMODE(status.st_mode)
    wanted = entry.mode | access(entry.kind == "dir") | (setgid if entry.kind == "dir" else 0)
    made_inside = attribute_names(target)
    inherited = [key for key in attribute_names(model) if key != _PRIVILEGE] if model else []
    if (made_inside or inherited) and not now & stat.S_IWUSR:
        now |= stat.S_IWUSR
        os.chmod(target, now)
    remove_attributes(target, made_inside)
    if model and inherited:
        copy_attributes(model, target, inherited)
    if inherited or now != wanted:
        os.chmod(target, wanted)
    return wanted != was
