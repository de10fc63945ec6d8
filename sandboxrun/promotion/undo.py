"""Reverse what a run has landed."""

import os
from collections.abc import Callable

from sandboxrun.errors import UsageError
from sandboxrun.judge.changes import Change
from sandboxrun.promotion import landed
from sandboxrun.promotion.site import UNDO, Site
from sandboxrun.promotion.transaction import Progress, Request, transact


def undo(site: Site, *, record: Callable[[], None], progress: Progress | None = None) -> tuple[Change, ...]:
    """All or nothing, on the terms of `promote`. Returns the changes that had landed, which can be applied again."""
    current = landed.load(site.run)
    if not current.changes:
        raise UsageError("nothing from this run is in the repository", "`sandboxrun runs` shows which runs have landed")
    if current.expired:
        kept = f"{site.run}/{UNDO}"
        hint = f"the files that it deleted are still in {kept}" if os.path.isdir(kept) else "revert it with git instead"
        raise UsageError("this run's undo data has expired", hint)
    reverse = [Change(effect.path, effect.after, effect.before) for effect in current.effects]
    transact(Request(site, reverse, lambda _: landed.Landed(), record, progress, undoing=True))
    return current.changes
