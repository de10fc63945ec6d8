"""The renames of a transaction, forwards and backwards. Going back looks at where things are, so it can be repeated."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from sandboxrun.fs.copying import copy_content
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import Tree
from sandboxrun.linux import libc
from sandboxrun.promotion.conflicts import CHANGED, CREATED, DELETED, Conflict, conflict
from sandboxrun.promotion.journal import (
    SPARED,
    Journal,
    OpenTrees,
    Stamps,
    Swap,
    differences,
    is_folder,
    stamp,
    stamp_tree,
)
from sandboxrun.promotion.modes import copy_metadata, handle

_RACES = {errno.EEXIST: CREATED, errno.ENOENT: DELETED, errno.ENOTDIR: CHANGED, errno.ELOOP: CHANGED}
NOREPLACE, EXCHANGE = 1, 2


def swap_in(trees: OpenTrees, swap: Swap, barrier: Barrier) -> None:
    try:
        _trade(trees, swap, barrier, repo_full=bool(swap.old), slot_full=bool(swap.new))
    except OSError as error:
        if error.errno in _RACES:
            raise Conflict([conflict(swap.path, _RACES[error.errno])]) from error
        raise


def keep_displaced(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> list[str]:
    """Keep what a swap displaced. Returns the paths in it that someone changed after they were checked."""
    tree, slot = trees.slot(swap)
    if edited := differences(swap.path, stamp_tree(tree, slot), swap.old):
        return edited
    kept = f"{journal.sink}/{swap.path}"
    make_parents(trees.run, kept, barrier)
    if not swap.in_repo:
        try:
            rename(tree, slot, trees.run, kept)
            return []
        except FileExistsError:
            pass  # a folder, part of which is there already
    clone(tree, slot, trees.run, kept, swap.old, barrier)
    return differences(swap.path, stamp_tree(tree, slot), swap.old)


def swap_back(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> list[str]:
    """Returns the paths that stay as they are, because someone has changed them since the swap."""
    tree, slot = trees.slot(swap)
    kept = f"{journal.sink}/{swap.path}"
    if _holds(tree, slot, swap.new):
        return []
    if not swap.in_repo and not tree.stat(slot) and _holds(trees.run, kept, swap.old):
        barrier.parent(trees.run, kept)
        rename(trees.run, kept, tree, slot)
    displaced = bool(swap.old and tree.stat(slot))
    if not displaced and not swap.new:
        return []
    if displaced:
        delete(trees.run, kept, swap.old)  # a clone, if anything
    found = stamp_tree(trees.repo, swap.path)
    if not displaced and found == swap.old:
        return []
    edited = differences(swap.path, found, swap.new)
    if edited or displaced != bool(swap.old) or not _has_parent(trees.repo, swap.path):
        if displaced:
            _set_aside(trees, journal, swap, barrier)
        return _withdraw(trees, swap, found, barrier) or [swap.path]
    _trade(trees, swap, barrier, repo_full=bool(swap.new), slot_full=displaced)
    return []


def _trade(trees: OpenTrees, swap: Swap, barrier: Barrier, *, repo_full: bool, slot_full: bool) -> None:
    tree, slot = trees.slot(swap)
    barrier.parent(trees.repo, swap.path)
    make_parents(tree, slot, barrier)
    if slot_full:
        rename(tree, slot, trees.repo, swap.path, EXCHANGE if repo_full else NOREPLACE)
    else:
        rename(trees.repo, swap.path, tree, slot)


def _set_aside(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> None:
    """The old content cannot go back, and must not be taken for the run's own."""
    tree, slot = trees.slot(swap)
    aside = f"{SPARED}/{journal.id}/{swap.path}"
    make_parents(trees.run, aside, barrier)
    if swap.in_repo:
        clone(tree, slot, trees.run, aside, stamp_tree(tree, slot), barrier)
    elif not trees.run.stat(aside):
        rename(tree, slot, trees.run, aside)


def _withdraw(trees: OpenTrees, swap: Swap, found: Stamps, barrier: Barrier) -> list[str]:
    """Take back what nobody touched from a new folder. Returns what somebody did touch."""
    tree, slot = trees.slot(swap)
    untouched = {member: mark for member, mark in found.items() if swap.new.get(member) == mark}
    for member, mark in untouched.items():
        barrier.parent(trees.repo, swap.path + member)
        if not swap.slot:  # it was moved, so the run has no other copy
            make_parents(tree, slot + member, barrier)
            if is_folder(mark):
                tree.folder(slot + member, create=True)
            else:
                rename(trees.repo, swap.path + member, tree, slot + member)
    delete(trees.repo, swap.path, untouched)
    return sorted(swap.path + member for member in found if member not in untouched)


def _holds(tree: Tree, path: str, stamps: Stamps) -> bool:
    status = tree.stat(path) if stamps else None
    return status is not None and stamp(status)[0] == stamps[""][0]


def _has_parent(tree: Tree, path: str) -> bool:
    status = tree.stat(parent_of(path))
    return status is not None and is_folder(stamp(status))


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
            copy_metadata(original, status, copy)
        else:
            with suppress(FileNotFoundError):
                os.unlink(copy)
            if status.st_nlink > 1 or not _link(original, copy):
                _copy(original, status, copy)
                copy_metadata(original, status, copy)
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
