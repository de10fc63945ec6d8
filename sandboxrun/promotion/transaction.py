"""Change the repository all at once or not at all. Promotion and undo differ only in their direction."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import structs

from sandboxrun.errors import HostError, SandboxrunError
from sandboxrun.fs.durable import Barrier
from sandboxrun.judge.changes import Change, tree_order
from sandboxrun.promotion import journal as journals
from sandboxrun.promotion import landed, modes
from sandboxrun.promotion.conflicts import CHANGED, Comparison, Conflict, conflict
from sandboxrun.promotion.journal import Journal, Mode, Places
from sandboxrun.promotion.landed import Landed
from sandboxrun.promotion.plan import plan_modes, plan_moves
from sandboxrun.promotion.prepare import Preparation
from sandboxrun.promotion.recover import Recovery, finish, needs_recovery, recover
from sandboxrun.promotion.site import Site
from sandboxrun.promotion.swaps import stow, swap_in

Progress = Callable[[int, int], None]
_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EACCES: "check the owner and mode of that path and its folder",
    errno.EPERM: "check the owner and mode of that path and its folder",
    errno.EROFS: "make the filesystem writable",
    errno.EINVAL: "use a filesystem that can exchange two names atomically (NFS cannot)",
}


def transact(
    site: Site,
    changes: Sequence[Change],
    *,
    undoing: bool,
    overwrite: bool,
    outcome: Callable[[list[Change]], Landed],
    record: Callable[[], None],
    progress: Progress | None,
) -> None:
    """`outcome` is given the effects before any has happened, and returns the record to commit."""
    if needs_recovery(site.state):
        raise HostError(f"an interrupted change to {site.repo} awaits recovery", "run the command again")
    work = _Transaction(site, Journal(os.urandom(8).hex(), site.run, undoing), progress or (lambda done, total: None))
    try:
        with Places(site, work.journal) as places:
            comparison = Comparison(site, places.repo, changes, work.enter(places, changes))
            for change in changes:
                work.path = change.path
                comparison.add(change)
            if comparison.findings and not overwrite:
                raise Conflict(comparison.findings)
            effects = sorted(comparison.effects.values(), key=tree_order)
            result = structs.replace(outcome(effects), transaction=work.journal.id)
            work.prepare(places, effects, comparison.found)
            work.swap(places)
        record()
        landed.save(site.run, result)
    except BaseException as error:
        recovery = recover(site.repo, site.state)
        if not isinstance(error, Exception):
            raise
        if not (recovery and recovery.finished):
            raise _explained(error, work, recovery)  # noqa: B904 (it may be the same error)
    else:
        with suppress(OSError):  # it is committed; the journal stays, so the next command tidies up
            finish(site, work.journal)


class _Transaction:
    def __init__(self, site: Site, journal: Journal, progress: Progress) -> None:
        self.journal = journal
        self.path = ""  # being worked on, for error messages
        self._site = site
        self._progress = progress

    def _declare(self, **intent: object) -> None:
        self.path = ""
        self.journal = structs.replace(self.journal, **intent)
        journals.save(self._site.state, self.journal)

    def enter(self, places: Places, changes: Sequence[Change]) -> dict[str, os.stat_result]:
        """Lend ourselves access to read-only and closed paths. Returns how they were."""
        paths = modes.paths_to_enter(changes)
        lent: dict[str, os.stat_result] = {}
        while closed := modes.find_closed(places.repo, (path for path in paths if path not in lent)):
            lent |= closed
            kept = [Mode(path, was.st_ino, *[stat.S_IMODE(was.st_mode)] * 2) for path, was in closed.items()]
            self._declare(modes=(*self.journal.modes, *kept))
            modes.lend(places.repo, kept)
        return lent

    def prepare(self, places: Places, effects: list[Change], found: dict[str, os.stat_result]) -> None:
        moves = plan_moves(places, effects, self.journal.bay)
        if bays := {move.bay for move in moves if move.bay}:
            self._declare(bays=tuple(sorted(bays)))
        with Barrier() as barrier:
            preparation = Preparation(places, self.journal, found, barrier)
            for done, move in enumerate(moves, 1):
                self.path = move.path
                preparation.add(move)
                self._progress(done, 2 * len(moves))
            self.path = ""
        places.forget()
        every_mode = (*self.journal.modes, *plan_modes(effects, found), *preparation.modes)
        originals = ((effect.path, effect.after if self.journal.undoing else effect.before) for effect in effects)
        self._declare(
            modes=tuple({(mode.path, mode.inode): mode for mode in every_mode}.values()),
            swaps=tuple(preparation.swaps),
            ctimes={path: entry.ctime_ns for path, entry in originals if entry and entry.kind == "file"},
        )

    def swap(self, places: Places) -> None:
        swaps, edited = self.journal.swaps, []
        with Barrier() as barrier:
            for done, swap in enumerate(swaps, len(swaps) + 1):
                self.path = swap.path
                swap_in(places, swap, barrier)
                self._progress(done, 2 * len(swaps))
            for swap in swaps:  # apart, so that the repository is half changed for as short a time as can be
                if swap.old:
                    self.path = swap.path
                    edited += stow(places, self.journal, swap, barrier)
            self.path = ""
            if edited:
                raise Conflict(conflict(path, CHANGED) for path in edited)
            modes.settle(places.repo, self.journal.modes, barrier, forward=True)


def _explained(error: Exception, work: _Transaction, recovery: Recovery | None) -> SandboxrunError:
    if not isinstance(error, SandboxrunError):
        action = "undo" if work.journal.undoing else "land"
        subject = repr(work.path) if work.path else "the run"
        code, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, None)
        remedy = _REMEDIES.get(code or 0, "remove the cause")
        error = HostError(
            f"cannot {action} {subject}: {cause or error}", f"nothing was changed; {remedy} and try again"
        )
    if recovery and recovery.spared:
        error.hint += f"; edited meanwhile, and left so: {', '.join(map(repr, recovery.spared))}"
        if recovery.originals:
            error.hint += f" (the earlier content is in {recovery.originals})"
    return error
