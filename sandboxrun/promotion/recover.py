"""End a transaction: finish it if it was committed, else roll it back. Either can be interrupted and repeated."""

import os
from contextlib import suppress

from msgspec import Struct, structs

from sandboxrun.errors import HostError
from sandboxrun.fs.durable import Barrier, sync_folder
from sandboxrun.fs.tree import remove
from sandboxrun.promotion import journal as journals
from sandboxrun.promotion import landed, modes
from sandboxrun.promotion.journal import (
    SPARED,
    STAGING,
    UNDO,
    Journal,
    OpenTrees,
    PromotionSite,
    Restored,
    journal_file,
    note_restored,
)
from sandboxrun.promotion.swaps import delete, swap_back


class Recovery(Struct, frozen=True):
    run: str  # the run's folder
    undoing: bool  # it was an undo, not a promotion
    finished: bool  # else it was rolled back
    spared: tuple[str, ...] = ()  # edited since, and so left as they are
    originals: str | None = None  # the folder with what those paths held before, if they held anything


def recover(repo: str, state: str) -> Recovery | None:
    """The caller holds the lock on `state`."""
    journal = journals.load(state)
    if journal is None:
        return None
    site = PromotionSite(repo, state, journal.run)
    if not os.path.isdir(site.run):
        raise HostError(
            f"a change to {repo} was interrupted, and its run's folder {site.run} is gone",
            f"restore that folder; or check the repository yourself, then delete {journal_file(state)}",
        )
    try:
        if landed.load(site.run).transaction != journal.id:
            return roll_back(site, journal)
        sync_folder(site.run)  # the commit may be visible, yet not durable
        finish(site, journal)
    except OSError as error:
        raise HostError(
            f"cannot recover from an interrupted change to {repo}: {error.strerror}",
            "nothing is lost; remove the cause, and the next sandboxrun command there tries again",
        ) from error
    return Recovery(site.run, journal.undoing, finished=True)


def finish(site: PromotionSite, journal: Journal) -> None:
    """Delete the originals of clones, and all that was temporary."""
    with OpenTrees(site, journal) as trees:
        for swap in journal.swaps:
            if swap.slot:
                delete(trees.run, f"{journal.source}/{swap.path}", swap.new)
        if journal.undoing:
            remove(f"{site.run}/{UNDO}")
            note_restored(site.run, _originals(journal))
        if journal.staging_folders:
            modes.lend(trees.repo, journal.modes)
        with Barrier() as barrier:
            _remove_staging(trees, journal, barrier)
            if journal.staging_folders:
                modes.set_final_modes(trees.repo, journal.modes, barrier, forward=True)
    journals.close(site.state)


def roll_back(site: PromotionSite, journal: Journal) -> Recovery:
    spared: list[str] = []
    with OpenTrees(site, journal) as trees:
        modes.lend(trees.repo, journal.modes)
        with Barrier() as barrier:  # before the staging_folders go, nothing may depend on them
            for swap in reversed(journal.swaps):
                spared += swap_back(trees, journal, swap, barrier)
        trees.forget()
        with suppress(OSError):  # a full disk must not stop a rollback; at worst, a later try sees false conflicts
            if not journal.undoing:
                note_restored(site.run, _originals(journal))
            if journal.swaps and not spared:  # or a repeat would take a slot that is gone for a swap that happened
                journals.save(site.state, structs.replace(journal, swaps=()))
        with Barrier() as barrier:
            _remove_staging(trees, journal, barrier)
            modes.set_final_modes(trees.repo, journal.modes, barrier, forward=False)
    journals.close(site.state)
    originals = f"{site.run}/{SPARED}/{journal.id}"
    paths = tuple(sorted(set(spared)))
    return Recovery(site.run, journal.undoing, False, paths, originals if os.path.isdir(originals) else None)


def _remove_staging(trees: OpenTrees, journal: Journal, barrier: Barrier) -> None:
    remove(STAGING, trees.run.folder(""))
    for staging in journal.staging_folders:
        if trees.repo.stat(staging):
            barrier.parent(trees.repo, staging)
            parent, name = trees.repo.at(staging)
            remove(name, parent)


def _originals(journal: Journal) -> Restored:
    return {
        path: (journal.ctimes[path], mark)
        for swap in journal.swaps
        for member, mark in (swap.new if journal.undoing else swap.old).items()
        if (path := swap.path + member) in journal.ctimes
    }
