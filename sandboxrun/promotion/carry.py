"""Take content from one place to another: by renaming, or else by cloning and later deleting the original."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from sandboxrun.fs import libc
from sandboxrun.fs.content import copy_content
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree
from sandboxrun.promotion.metadata import handle, imitate
from sandboxrun.promotion.site import parent_of
from sandboxrun.promotion.stamps import Stamps, is_folder

NOREPLACE, EXCHANGE = 1, 2


class CannotExchange(Exception):
    """The filesystem, such as NFS, has no flags for rename."""


def rename(source: Tree, old: str, target: Tree, new: str, how: int = NOREPLACE) -> None:
    """Never overwrites. Afterwards neither tree holds a folder open that has moved."""
    (old_parent, old_name), (new_parent, new_name) = source.at(old), target.at(new)
    try:
        libc.call("renameat2", old_parent, os.fsencode(old_name), new_parent, os.fsencode(new_name), how)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise
        if how == EXCHANGE:
            raise CannotExchange from error
        if target.stat(new):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        os.rename(old_name, new_name, src_dir_fd=old_parent, dst_dir_fd=new_parent)


def make_parents(tree: Tree, path: str, barrier: Barrier) -> None:
    try:
        tree.at(path)
    except FileNotFoundError:
        make_parents(tree, parent_of(path), barrier)
        barrier.parent(tree, parent_of(path))
        tree.at(path, create=True)
    barrier.parent(tree, path)


def clone(source: Tree, old: str, target: Tree, new: str, members: Iterable[str], barrier: Barrier) -> None:
    """Folders merge with those that are there. A file is linked where that is safe and possible, else copied."""
    for member in members:
        original, copy = handle(source, old + member), handle(target, new + member)
        status = os.lstat(original)
        if stat.S_ISDIR(status.st_mode):
            with suppress(FileExistsError):
                os.mkdir(copy, 0o700)
            imitate(original, status, copy)
        else:
            with suppress(FileNotFoundError):
                os.unlink(copy)
            if status.st_nlink > 1 or not _link(original, copy):
                _copy(original, status, copy)
                imitate(original, status, copy)
        barrier.parent(target, new + member)
        if stat.S_ISREG(status.st_mode):
            barrier.file(target, new + member)


def delete(tree: Tree, top: str, members: Stamps) -> None:
    """Delete these and no more: a folder stays while it holds anything else."""
    for member, mark in reversed(members.items()):
        status = tree.stat(top + member)
        if status and stat.S_ISDIR(status.st_mode) == is_folder(mark):
            parent, name = tree.at(top + member)
            try:
                (os.rmdir if is_folder(mark) else os.unlink)(name, dir_fd=parent)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise


def _link(original: str, copy: str) -> bool:
    try:
        os.link(original, copy, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOTSUP):
            raise
        return False
    return True


def _copy(original: str, status: os.stat_result, copy: str) -> None:
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(original), copy)
    elif not stat.S_ISREG(status.st_mode):
        os.mknod(copy, status.st_mode, status.st_rdev)
    else:
        reader = os.open(original, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            writer = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                copy_content(reader, writer, status)
            finally:
                os.close(writer)
        finally:
            os.close(reader)
