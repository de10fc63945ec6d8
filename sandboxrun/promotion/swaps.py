"""The renames of a transaction, forwards and backwards. Going back looks at where things are, so it can be repeated."""

import errno

from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import Tree
from sandboxrun.promotion import carry
from sandboxrun.promotion.conflicts import CHANGED, CREATED, DELETED, Conflict, conflict
from sandboxrun.promotion.journal import Journal, Places, Swap
from sandboxrun.promotion.site import SPARED, parent_of
from sandboxrun.promotion.stamps import Stamps, differences, is_folder, stamp, survey

_RACES = {errno.EEXIST: CREATED, errno.ENOENT: DELETED, errno.ENOTDIR: CHANGED, errno.ELOOP: CHANGED}


def swap_in(places: Places, swap: Swap, barrier: Barrier) -> None:
    try:
        _trade(places, swap, barrier, repo_full=bool(swap.old), slot_full=bool(swap.new))
    except OSError as error:
        if error.errno in _RACES:
            raise Conflict([conflict(swap.path, _RACES[error.errno])]) from error
        raise


def stow(places: Places, journal: Journal, swap: Swap, barrier: Barrier) -> list[str]:
    """Keep what a swap displaced. Returns the paths in it that someone changed after they were checked."""
    tree, slot = places.slot(swap)
    if edited := differences(swap.path, survey(tree, slot), swap.old):
        return edited
    kept = f"{journal.sink}/{swap.path}"
    carry.make_parents(places.run, kept, barrier)
    if not swap.in_repo:
        try:
            carry.rename(tree, slot, places.run, kept)
            return []
        except FileExistsError:
            pass  # a folder, part of which is there already
    carry.clone(tree, slot, places.run, kept, swap.old, barrier)
    return differences(swap.path, survey(tree, slot), swap.old)


def swap_back(places: Places, journal: Journal, swap: Swap, barrier: Barrier) -> list[str]:
    """Returns the paths that stay as they are, because someone has changed them since the swap."""
    tree, slot = places.slot(swap)
    kept = f"{journal.sink}/{swap.path}"
    if _holds(tree, slot, swap.new):
        return []
    if not swap.in_repo and not tree.stat(slot) and _holds(places.run, kept, swap.old):
        barrier.parent(places.run, kept)
        carry.rename(places.run, kept, tree, slot)
    displaced = bool(swap.old and tree.stat(slot))
    if not displaced and not swap.new:
        return []
    if displaced:
        carry.delete(places.run, kept, swap.old)  # a clone, if anything
    found = survey(places.repo, swap.path)
    if not displaced and found == swap.old:
        return []
    edited = differences(swap.path, found, swap.new)
    if edited or displaced != bool(swap.old) or not _has_parent(places.repo, swap.path):
        if displaced:
            _set_aside(places, journal, swap, barrier)
        return _withdraw(places, swap, found, barrier) or [swap.path]
    _trade(places, swap, barrier, repo_full=bool(swap.new), slot_full=displaced)
    return []


def _trade(places: Places, swap: Swap, barrier: Barrier, *, repo_full: bool, slot_full: bool) -> None:
    tree, slot = places.slot(swap)
    barrier.parent(places.repo, swap.path)
    carry.make_parents(tree, slot, barrier)
    if slot_full:
        carry.rename(tree, slot, places.repo, swap.path, carry.EXCHANGE if repo_full else carry.NOREPLACE)
    else:
        carry.rename(places.repo, swap.path, tree, slot)


def _set_aside(places: Places, journal: Journal, swap: Swap, barrier: Barrier) -> None:
    """The old content cannot go back, and must not be taken for the run's own."""
    tree, slot = places.slot(swap)
    aside = f"{SPARED}/{journal.id}/{swap.path}"
    carry.make_parents(places.run, aside, barrier)
    if swap.in_repo:
        carry.clone(tree, slot, places.run, aside, survey(tree, slot), barrier)
    elif not places.run.stat(aside):
        carry.rename(tree, slot, places.run, aside)


def _withdraw(places: Places, swap: Swap, found: Stamps, barrier: Barrier) -> list[str]:
    """Take back what nobody touched from a new folder. Returns what somebody did touch."""
    tree, slot = places.slot(swap)
    untouched = {member: mark for member, mark in found.items() if swap.new.get(member) == mark}
    for member, mark in untouched.items():
        barrier.parent(places.repo, swap.path + member)
        if not swap.slot:  # it was moved, so the run has no other copy
            carry.make_parents(tree, slot + member, barrier)
            if is_folder(mark):
                tree.folder(slot + member, create=True)
            else:
                carry.rename(places.repo, swap.path + member, tree, slot + member)
    carry.delete(places.repo, swap.path, untouched)
    return sorted(swap.path + member for member in found if member not in untouched)


def _holds(tree: Tree, path: str, stamps: Stamps) -> bool:
    status = tree.stat(path) if stamps else None
    return status is not None and stamp(status)[0] == stamps[""][0]


def _has_parent(tree: Tree, path: str) -> bool:
    status = tree.stat(parent_of(path))
    return status is not None and is_folder(stamp(status))
