"""Ending a transaction: finishing it if it was committed, or else rolling it back. Both can safely be repeated."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct, structs

from sandboxrun import log
from sandboxrun.errors import Damaged, DamagedJournal, HostError
from sandboxrun.fs import nfs, stored
from sandboxrun.fs.durable import Barrier, sync_folder
from sandboxrun.fs.host import head
from sandboxrun.fs.paths import parent_of
from sandboxrun.fs.tree import remove
from sandboxrun.promotion import landed, modes
from sandboxrun.promotion.journal import JOURNAL, SPARED, STAGING, UNDO, Journal, OpenTrees, PromotionSite
from sandboxrun.promotion.swaps import delete, swap_back
from sandboxrun.secrets.files import STAGING_AREA
lazy from sandboxrun.promotion.refs import move_refs_back, unlock_refs


class Recovery(Struct, frozen=True):
    run: str  # the run's folder
    undoing: bool  # whether it was an undo rather than a promotion
    finished: bool  # False if it was rolled back
    spared: tuple[str, ...] = ()  # the paths that were left alone because someone had edited them
    originals: str | None = None  # the folder with what those paths held before, if they held anything


def recover(repo: str, state: str, environ: Mapping[str, str]) -> Recovery | None:
    """End the interrupted transaction, if there is one. The caller must hold the lock on `state`."""
    try:
        journal = stored.load(f"{state}/{JOURNAL}", Journal)
    except FileNotFoundError:
        return None
    except Damaged:
        named = re.search(rb'"run":"[^"]*-([0-9a-f]+)"', head(f"{state}/{JOURNAL}", 8192))
        run = named[1].decode() if named else None
        problem = f"a change to {repo} was interrupted, and its journal {state}/{JOURNAL} is damaged"
        hint = f"restore it; or check the repository yourself, then give the change up: sandboxrun drop {run or 'last'}"
        raise DamagedJournal(problem, hint, run) from None
    site = PromotionSite(repo, state, journal.run, environ)
    if not os.path.isdir(site.run):
        raise HostError(
            f"a change to {repo} was interrupted, and its run's folder {site.run} is gone",
            f"restore that folder; or check the repository yourself, then delete {state}/{JOURNAL}",
        )
    try:
        if landed.load(site.run).transaction != journal.id:
            return _roll_back(site, journal)
        sync_folder(site.run)  # the commit may be visible, yet not durable
        finish(site, journal)
    except OSError as error:
        raise HostError(
            f"cannot recover from an interrupted change to {repo}: {error.strerror}",
            "nothing is lost; remove the cause, and the next sandboxrun command there tries again",
        ) from error
    return Recovery(site.run, journal.undoing, finished=True)


def finish(site: PromotionSite, journal: Journal) -> None:
    """Delete the run's own copies of what was cloned, the staging folders, and the journal."""
    with OpenTrees(site, journal) as trees:
        for swap in journal.swaps:
            if swap.slot:
                delete(trees.run, f"{journal.source}/{swap.path}", swap.new)
        if journal.undoing:
            remove(f"{site.run}/{UNDO}")
            journal.note_restored()
        if journal.staging_folders:
            modes.grant_access(trees.repo, journal.modes)
        with Barrier() as barrier:
            _remove_staging(trees, journal, barrier)
            if journal.staging_folders:
                modes.set_final_modes(trees.repo, journal.modes, barrier, forward=True)
    _unlock_git(site, journal)
    os.unlink(site.journal_file)  # no sync: if a power loss brings it back, it has nothing left to do


def _roll_back(site: PromotionSite, journal: Journal) -> Recovery:
    spared: list[str] = []
    if journal.git:
        spared += move_refs_back(site, journal)
    with OpenTrees(site, journal) as trees:
        modes.grant_access(trees.repo, journal.modes)
        with Barrier() as barrier:  # this must be durable before the staging folders are deleted
            for swap in reversed(journal.swaps):
                spared += swap_back(trees, journal, swap, barrier)
        trees.forget()
        # A full disk must not stop a rollback. At worst, a later attempt sees false conflicts.
        with log.best_effort("record the rollback"):
            if not journal.undoing:
                journal.note_restored()
            if journal.swaps and not spared:  # or a repeat would mistake a deleted slot for a completed swap
                stored.save(site.journal_file, structs.replace(journal, swaps=()))
        with Barrier() as barrier:
            _remove_staging(trees, journal, barrier)
            modes.set_final_modes(trees.repo, journal.modes, barrier, forward=False)
    _unlock_git(site, journal)
    os.unlink(site.journal_file)
    originals = f"{site.run}/{SPARED}/{journal.id}"
    paths = tuple(sorted(set(spared)))
    return Recovery(site.run, journal.undoing, False, paths, originals if os.path.isdir(originals) else None)


def _unlock_git(site: PromotionSite, journal: Journal) -> None:
    if journal.git:
        unlock_refs(site, journal)


def _remove_staging(trees: OpenTrees, journal: Journal, barrier: Barrier) -> None:
    remove(STAGING, trees.run.folder(""))
    for staging in journal.staging_folders:
        outer = "" if parent_of(staging) == STAGING_AREA else parent_of(staging)
        if trees.repo.stat(staging):
            nfs.delete_files(trees.repo, staging, outer)
            barrier.parent(trees.repo, staging.removesuffix(f"/{journal.id}"))
            parent, name = trees.repo.at(staging)
            remove(name, parent)
        # A landing from another state folder may be using the area too.
        if parent_of(staging) == STAGING_AREA and trees.repo.stat(STAGING_AREA) and not trees.repo.names(STAGING_AREA):
            barrier.parent(trees.repo, STAGING_AREA)
            os.rmdir(STAGING_AREA, dir_fd=trees.repo.folder(""))
