"""Owners, modes and extended attributes of content that is still in our own folders."""

import errno
import os
import stat
from contextlib import suppress

from sandboxrun.fs.tree import Tree
from sandboxrun.judge.changes import Entry
from sandboxrun.promotion.modes import access

Owner = tuple[int, int]
_NOT_OURS_TO_SET = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)
_LABEL = "security.selinux"  # the system's: it can be replaced, never removed
_PRIVILEGE = "security.capability"  # like setuid, it does not pass to new content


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


def imitate(source: str, status: os.stat_result, target: str) -> None:
    """Give a copy all that the original has."""
    give(target, (status.st_uid, status.st_gid))
    if not stat.S_ISLNK(status.st_mode):
        remove_attributes(target, attribute_names(target))  # an ACL from the folder that it was made in
        copy_attributes(source, target, attribute_names(source))
        with suppress(PermissionError):  # filesystems without modes
            os.chmod(target, stat.S_IMODE(status.st_mode) | access(stat.S_ISDIR(status.st_mode)))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def heritage(parent: os.stat_result) -> tuple[Owner, int]:
    """The owner of what is new in a folder, and the bit that a new folder there inherits."""
    setgid, user = parent.st_mode & stat.S_ISGID, os.geteuid()
    if user == 0:
        return (parent.st_uid, parent.st_gid), setgid
    return (user, parent.st_gid if setgid else os.getegid()), setgid


def dress(target: str, status: os.stat_result, entry: Entry, owner: Owner, setgid: int, model: str | None) -> bool:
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
