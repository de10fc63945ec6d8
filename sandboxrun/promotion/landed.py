"""The record of which of a run's changes have landed. Replacing it is the commit point of every transaction."""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct, structs

from sandboxrun.fs import stored
from sandboxrun.fs.tree import Tree, remove
from sandboxrun.git.refs import GitUpdate
from sandboxrun.judge.changes import Change, net_changes
from sandboxrun.promotion.journal import FILES, UNDO, PromotionSite, is_folder, stamp_tree

type _TreePath = tuple[str, str]  # a root for fs.tree.Tree, and a path in it


class LandedRecord(Struct, frozen=True):
    transaction: str = ""
    changes: tuple[Change, ...] = ()
    actual: tuple[Change, ...] | None = None  # what happened in the repository, where that is not just `changes`
    expired: bool = False
    keep_times: frozenset[str] = frozenset()  # the paths that only moved with their folder
    git: tuple[GitUpdate, ...] = ()

    @property
    def effects(self) -> tuple[Change, ...]:
        return self.changes if self.actual is None else self.actual


def load(run: str) -> LandedRecord:
    try:
        return stored.load(f"{run}/landed.json", LandedRecord)
    except FileNotFoundError:
        return LandedRecord()


def save(run: str, record: LandedRecord) -> None:
    stored.save(f"{run}/landed.json", record)


def landed(run: str) -> tuple[Change, ...]:
    """Return the changes that have landed. There are none after an undo."""
    return load(run).changes


def extended(record: LandedRecord, changes: Iterable[Change], effects: Iterable[Change]) -> LandedRecord:
    all_changes = net_changes(record.changes, changes) if record.changes else tuple(changes)
    all_effects = net_changes(record.effects, effects) if record.effects else tuple(effects)
    return structs.replace(record, changes=all_changes, actual=None if all_effects == all_changes else all_effects)


def locate(site: PromotionSite, change: Change, landed: bool) -> tuple[_TreePath | None, _TreePath | None]:
    """Return where a change's old and new content are. The side in the repository may have been edited since."""
    in_repo = (site.repo, change.path)
    old = (site.run, f"{UNDO}/{change.path}") if landed else in_repo
    new = in_repo if landed else (site.run, f"{FILES}/{change.path}")
    return old if change.before else None, new if change.after else None


def expire(run: str) -> None:
    """Free the undo data, but keep the files that the run deleted, because no other copy of them exists."""
    record = load(run)
    if not record.changes:
        return
    try:
        save(run, structs.replace(record, expired=True))
    except OSError:  # the disk may be full until the data is deleted
        _delete_replaced(run, record)
        save(run, structs.replace(record, expired=True))
    else:
        _delete_replaced(run, record)


def _delete_replaced(run: str, record: LandedRecord) -> None:
    deleted = {
        f"/{effect.path}"
        for effect in record.effects
        if effect.before and effect.before.kind != "dir" and (not effect.after or effect.kind != effect.before.kind)
    }
    if not deleted:
        remove(f"{run}/{UNDO}")
        return
    with Tree(run) as tree:
        for member, mark in reversed(stamp_tree(tree, UNDO).items()):
            parent, name = tree.at(UNDO + member)
            if is_folder(mark):
                with suppress(OSError):  # ENOTEMPTY has no class of its own; the folder holds a deleted file
                    os.rmdir(name, dir_fd=parent)
            elif member not in deleted:
                os.unlink(name, dir_fd=parent)
