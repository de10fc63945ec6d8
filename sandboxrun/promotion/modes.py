"""Owners, modes and extended attributes, both of new content and of repository paths whose modes deny us access."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from sandboxrun.fs import nfs
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Change, Entry
from sandboxrun.promotion.journal import ModeChange
from sandboxrun.promotion.volumes import is_widened

type Owner = tuple[int, int]
_NOT_PERMITTED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)
_SELINUX_LABEL = "security.selinux"  # it can be replaced, but never removed
_CAPABILITIES = "security.capability"  # like setuid, these must not pass to new content


def owner_bits(st_mode: int) -> int:
    """Return the permissions that we need. Everything in a run's folder has them, whatever its true mode."""
    return stat.S_IRWXU if stat.S_ISDIR(st_mode) else stat.S_IRUSR


def paths_to_enter(changes: Sequence[Change]) -> list[str]:
    """List every path whose mode could deny us access, parents first."""
    paths = {""}
    for change in changes:
        before = change.before
        may_deny = before and (before.kind == "dir" or not before.mode & stat.S_IRUSR)
        path = change.path if may_deny else parent_of(change.path)
        while path not in paths:
            paths.add(path)
            path = parent_of(path)
    return sorted(paths)


def find_denied(repo: Tree, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Find the paths that we own but cannot access. Those inside such a folder are not seen yet."""
    denied, user = {}, os.geteuid()
    for path in paths:
        try:
            status = repo.stat(path)
        except PermissionError:
            continue
        if status and status.st_uid == user and ~status.st_mode & owner_bits(status.st_mode):
            denied[path] = status
    return denied


def grant_access(repo: Tree, modes: Iterable[ModeChange]) -> None:
    for mode in sorted(modes, key=lambda mode: mode.path):
        with _pinned(repo, mode) as (name, now):
            if now and ~now & owner_bits(now):
                os.chmod(name, stat.S_IMODE(now) | owner_bits(now))


def set_final_modes(repo: Tree, modes: Iterable[ModeChange], barrier: Barrier, *, forward: bool) -> None:
    """Set the modes for a commit or a rollback. Children go first, because a folder may deny us access afterwards."""
    for mode in sorted(modes, key=lambda mode: mode.path, reverse=True):
        wanted = mode.after if forward else mode.before
        with _pinned(repo, mode) as (name, now):
            if now and stat.S_IMODE(now) != wanted:
                sync = barrier.folder if stat.S_ISDIR(now) else barrier.file
                sync(repo, mode.path)
                os.chmod(name, wanted)


def proc_path(tree: Tree, path: str) -> str:
    """Return a short name under /proc for a path of any length, for the calls that take no dir_fd."""
    parent, name = tree.at(path)
    return f"/proc/self/fd/{parent}/{name}"


def copy_metadata(source: str, status: os.stat_result, target: str) -> None:
    """Give a copy the original's owner, extended attributes, mode and times."""
    _set_owner(target, (status.st_uid, status.st_gid))
    if not stat.S_ISLNK(status.st_mode):
        _remove_attributes(target, _list_attributes(target))  # it may have inherited an ACL from its folder
        _copy_attributes(source, target, _list_attributes(source))
        with suppress(PermissionError):  # some filesystems have no modes
            os.chmod(target, stat.S_IMODE(status.st_mode) | owner_bits(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def inherited_owner(parent: os.stat_result) -> tuple[Owner, int]:
    """Return the owner for new files in a folder, and the setgid bit that new folders there inherit."""
    setgid, user = parent.st_mode & stat.S_ISGID, os.geteuid()
    if user == 0:
        return (parent.st_uid, parent.st_gid), setgid
    return (user, parent.st_gid if setgid else os.getegid()), setgid


def apply_metadata(
    target: str, status: os.stat_result, entry: Entry, owner: Owner, setgid: int, replaced: str | None
) -> None:
    """Give staged content its owner, its mode, and no extended attributes but those of `replaced`."""
    if (status.st_uid, status.st_gid) != owner:
        _set_owner(target, owner)
    if entry.kind == "symlink":
        return
    now = stat.S_IMODE(status.st_mode)
    wanted = entry.mode | owner_bits(status.st_mode) | (setgid if entry.kind == "dir" else 0)
    made_inside = _list_attributes(target)
    inherited = [key for key in _list_attributes(replaced) if key != _CAPABILITIES] if replaced else []
    if (made_inside or inherited) and not now & stat.S_IWUSR:
        now |= stat.S_IWUSR
        os.chmod(target, now)
    _remove_attributes(target, made_inside)
    if replaced and inherited:
        _copy_attributes(replaced, target, inherited)
    if inherited or now != wanted or nfs.ACL in made_inside:
        os.chmod(target, wanted)


@contextmanager
def _pinned(repo: Tree, mode: ModeChange) -> Iterator[tuple[str, int]]:
    """Yield a name for the inode that no link can redirect, and its st_mode, or 0 if someone else has changed it."""
    if repo.stat(mode.path) is None:
        yield "", 0
        return
    parent, name = repo.at(mode.path)
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent) if mode.path else os.dup(parent)
    try:
        status = os.fstat(fd)
        added = owner_bits(status.st_mode)
        known = (mode.before, mode.after, mode.before | added, mode.after | added)
        ours = stat.S_IMODE(status.st_mode) in known or any(is_widened(repo, status.st_mode, each) for each in known)
        same = status.st_ino == mode.inode and not stat.S_ISLNK(status.st_mode)
        yield f"/proc/self/fd/{fd}", status.st_mode if ours and same else 0
    finally:
        os.close(fd)


def _list_attributes(name: str) -> list[str]:
    try:
        return os.listxattr(name, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOENT):  # a file that vanished is a conflict, found later
            raise
        return []


def _copy_attributes(source: str, target: str, names: list[str]) -> None:
    # An ACL comes last, since it may take away the write permission that the others need.
    for key in sorted(names, key=lambda key: key.startswith("system.")):
        try:
            os.setxattr(target, key, os.getxattr(source, key, follow_symlinks=False), follow_symlinks=False)
        except OSError as error:
            if error.errno not in _NOT_PERMITTED:
                raise


def _remove_attributes(target: str, names: list[str]) -> None:
    for key in names:
        if key == nfs.ACL:
            nfs.clear_acl(target)
        elif key != _SELINUX_LABEL and not key.startswith("system.nfs4_"):  # these are other views of that ACL
            os.removexattr(target, key, follow_symlinks=False)


def _set_owner(target: str, owner: Owner) -> None:
    """Set the user and the group, or only the group, as far as we are permitted to."""
    for user in (owner[0], -1):
        try:
            return os.chown(target, user, owner[1], follow_symlinks=False)
        except OSError as error:
            if error.errno not in _NOT_PERMITTED:
                raise
    return None
