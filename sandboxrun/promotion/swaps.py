"""The renames of a transaction, forwards and backwards. A rollback checks where things are, so it can be repeated."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from sandboxrun.fs.copying import copy_content
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import NEW_FILE, Tree, opened
from sandboxrun.linux import libc
from sandboxrun.promotion.conflicts import CHANGED, CREATED, DELETED, Conflict, conflict
from sandboxrun.promotion.journal import SPARED, Journal, OpenTrees, Stamps, Swap, is_folder, is_same_stamp, stamp_tree
from sandboxrun.promotion.modes import copy_metadata, proc_path

_RACES = {errno.EEXIST: CREATED, errno.ENOENT: DELETED, errno.ENOTDIR: CHANGED, errno.ELOOP: CHANGED}
_RACES |= {errno.ENOTEMPTY: CHANGED}
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2


class CannotExchange(Exception):
    """The filesystem, such as NFS, does not support the flags of renameat2."""


class CannotRenameFolder(Exception):
    """The folder lies in a lower layer of an overlay, as in a container's image."""


def swap_in(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> None:
    try:
        if swap.by_rmdir:
            _remove_folder(trees, swap.path, f"{journal.sink}/{swap.path}", barrier)
        else:
            _exchange(trees, swap, barrier, repo_full=bool(swap.old), slot_full=bool(swap.new))
    except OSError as error:
        if error.errno == errno.EXDEV and swap.old and is_folder(swap.old[""]):
            raise CannotRenameFolder from error
        if error.errno in _RACES:
            raise Conflict([conflict(swap.path, _RACES[error.errno])]) from error
        raise


def keep_displaced(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> list[str]:
    """Keep what a swap replaced. Return the paths in it that someone changed after the conflict check."""
    tree, slot = trees.slot(swap)
    if edited := _differences(swap.path, stamp_tree(tree, slot), swap.old):
        return edited
    kept = f"{journal.sink}/{swap.path}"
    make_parents(trees.run, kept, barrier)
    if not swap.in_repo:
        try:
            _rename(tree, slot, trees.run, kept)
            return []
        except FileExistsError:
            pass  # part of this folder was kept earlier, so the two are merged below
    clone(tree, slot, trees.run, kept, swap.old, barrier)
    return _differences(swap.path, stamp_tree(tree, slot), swap.old)


def swap_back(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> list[str]:
    """Reverse a swap. Return the paths that are left alone because someone has changed them since."""
    tree, slot = trees.slot(swap)
    kept = f"{journal.sink}/{swap.path}"
    if swap.by_rmdir:
        if not trees.repo.stat(swap.path) and trees.run.is_folder(kept) and trees.repo.is_folder(parent_of(swap.path)):
            clone(trees.run, kept, trees.repo, swap.path, [""], barrier)
        return []
    if _has_same_inode(tree, slot, swap.new):
        return []
    if not swap.in_repo and not tree.stat(slot) and _has_same_inode(trees.run, kept, swap.old):
        barrier.parent(trees.run, kept)
        _rename(trees.run, kept, tree, slot)
    displaced = bool(swap.old and tree.stat(slot))
    if not displaced and not swap.new:
        return []
    if displaced:
        delete(trees.run, kept, swap.old)  # anything that is there is only a clone
    found = stamp_tree(trees.repo, swap.path)
    for recorded in (swap.old, swap.new):
        found |= {m: recorded[m] for m, mark in found.items() if is_same_stamp(trees.repo, mark, recorded.get(m))}
    if not displaced and found == swap.old:
        return []
    edited = _differences(swap.path, found, swap.new)
    if edited or displaced != bool(swap.old) or not trees.repo.is_folder(parent_of(swap.path)):
        if displaced:
            _set_aside(trees, journal, swap, barrier)
        return _remove_untouched(trees, swap, found, barrier) or [swap.path]
    _exchange(trees, swap, barrier, repo_full=bool(swap.new), slot_full=displaced)
    return []


def make_parents(tree: Tree, path: str, barrier: Barrier) -> None:
    try:
        tree.at(path)
    except FileNotFoundError:
        make_parents(tree, parent_of(path), barrier)
        barrier.parent(tree, parent_of(path))
        tree.at(path, create=True)
    barrier.parent(tree, path)


def clone(source: Tree, old: str, target: Tree, new: str, members: Iterable[str], barrier: Barrier) -> None:
    """Hard-link each member where that is safe and possible, or else copy it. Folders merge with existing ones."""
    for member in members:
        original, copy = proc_path(source, old + member), proc_path(target, new + member)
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
    """Delete only these members. A folder stays if it holds anything else."""
    for member, mark in reversed(members.items()):
        status = tree.stat(top + member)
        if status and stat.S_ISDIR(status.st_mode) == is_folder(mark):
            parent, name = tree.at(top + member)
            try:
                (os.rmdir if is_folder(mark) else os.unlink)(name, dir_fd=parent)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise


def _exchange(trees: OpenTrees, swap: Swap, barrier: Barrier, *, repo_full: bool, slot_full: bool) -> None:
    tree, slot = trees.slot(swap)
    barrier.parent(trees.repo, swap.path)
    make_parents(tree, slot, barrier)
    if slot_full:
        _rename(tree, slot, trees.repo, swap.path, _RENAME_EXCHANGE if repo_full else _RENAME_NOREPLACE)
    else:
        _rename(trees.repo, swap.path, tree, slot)


def _remove_folder(trees: OpenTrees, path: str, kept: str, barrier: Barrier) -> None:
    with Barrier() as first:  # a rollback makes the folder again from this
        make_parents(trees.run, kept, first)
        clone(trees.repo, path, trees.run, kept, [""], first)
    barrier.parent(trees.repo, path)
    parent, name = trees.repo.at(path)
    os.rmdir(name, dir_fd=parent)


def _set_aside(trees: OpenTrees, journal: Journal, swap: Swap, barrier: Barrier) -> None:
    """Keep old content that cannot go back, in a place where it is not mistaken for the run's own."""
    tree, slot = trees.slot(swap)
    aside = f"{SPARED}/{journal.id}/{swap.path}"
    make_parents(trees.run, aside, barrier)
    if swap.in_repo:
        clone(tree, slot, trees.run, aside, stamp_tree(tree, slot), barrier)
    elif not trees.run.stat(aside):
        _rename(tree, slot, trees.run, aside)


def _remove_untouched(trees: OpenTrees, swap: Swap, found: Stamps, barrier: Barrier) -> list[str]:
    """Take the files that nobody edited back out of a new folder. Return the paths that someone did edit."""
    tree, slot = trees.slot(swap)
    untouched = {member: mark for member, mark in found.items() if swap.new.get(member) == mark}
    for member, mark in untouched.items():
        barrier.parent(trees.repo, swap.path + member)
        if not swap.slot:  # it was moved, so the run has no other copy
            make_parents(tree, slot + member, barrier)
            if is_folder(mark):
                tree.folder(slot + member, create=True)
            else:
                _rename(trees.repo, swap.path + member, tree, slot + member)
    delete(trees.repo, swap.path, untouched)
    return sorted(swap.path + member for member in found if member not in untouched)


def _has_same_inode(tree: Tree, path: str, stamps: Stamps) -> bool:
    status = tree.stat(path) if stamps else None
    return status is not None and status.st_ino == stamps[""][0]


def _rename(source: Tree, old: str, target: Tree, new: str, flags: int = _RENAME_NOREPLACE) -> None:
    """Rename without ever overwriting. Afterwards, neither tree holds open a folder that has moved."""
    (old_parent, old_name), (new_parent, new_name) = source.at(old), target.at(new)
    try:
        libc.call("renameat2", old_parent, os.fsencode(old_name), new_parent, os.fsencode(new_name), flags)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):
            raise
        if flags == _RENAME_EXCHANGE:
            raise CannotExchange from error
        if target.stat(new):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from error
        os.rename(old_name, new_name, src_dir_fd=old_parent, dst_dir_fd=new_parent)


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
        with opened(original, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as reader, opened(copy, NEW_FILE) as writer:
            copy_content(reader, writer, status)


def _differences(top: str, found: Stamps, expected: Stamps) -> list[str]:
    if found == expected:
        return []
    return sorted(top + member for member in found | expected if found.get(member) != expected.get(member))
