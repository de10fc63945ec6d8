"""Change the repository all at once or not at all. Promotion and undo differ only in their direction."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Struct, structs

from sandboxrun.errors import HostError, SandboxrunError, UsageError
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import remove
from sandboxrun.judge.changes import Change, tree_order
from sandboxrun.promotion import journal as journals
from sandboxrun.promotion import landed, modes
from sandboxrun.promotion.conflicts import CHANGED, Conflict, ConflictFinder, conflict
from sandboxrun.promotion.journal import STAGING, UNDO, Journal, ModeChange, OpenTrees, PromotionSite, needs_recovery
from sandboxrun.promotion.plan import Preparation, plan_modes, plan_moves, without_exchange
from sandboxrun.promotion.recover import Recovery, finish, recover
from sandboxrun.promotion.swaps import CannotExchange, keep_displaced, swap_in

Progress = Callable[[int, int], None]
_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EACCES: "check the owner and mode of that path and its folder",
    errno.EPERM: "check the owner and mode of that path and its folder",
    errno.EROFS: "make the filesystem writable",
    errno.EXDEV: "this filesystem cannot rename that folder, so remove it yourself",
}


class TransactionRequest(Struct, frozen=True):
    site: PromotionSite
    changes: Sequence[Change]
    outcome: Callable[[list[Change]], landed.LandedRecord]  # from the effects, before any has happened: what to commit
    record: Callable[[], None]
    progress: Progress | None
    undoing: bool = False
    overwrite: bool = False


def transact(request: TransactionRequest, *, exchange: bool = True) -> None:
    site = request.site
    if needs_recovery(site.state):
        raise HostError(f"an interrupted change to {site.repo} awaits recovery", "run the command again")
    work = _Transaction(request, exchange)
    try:
        work.commit()
    except BaseException as error:
        recovery = recover(site.repo, site.state)  # an error takes the same way back as a crash
        with suppress(OSError):
            remove(f"{site.run}/{STAGING}")  # it may be older than the journal
        if isinstance(error, CannotExchange):
            transact(request, exchange=False)
        elif not isinstance(error, Exception):
            raise
        elif not (recovery and recovery.finished):
            raise _explained(error, work, recovery)  # noqa: B904 (it may be the same error)
    else:
        with suppress(OSError):  # it is committed; the journal stays, so the next command tidies up
            finish(site, work.journal)


class _Transaction:
    def __init__(self, request: TransactionRequest, exchange: bool) -> None:
        self.journal = Journal(os.urandom(8).hex(), request.site.run, request.undoing)
        self.path = ""  # being worked on, for error messages
        self._request = request
        self._exchange = exchange
        self._progress = request.progress or (lambda done, total: None)

    def commit(self) -> None:
        request = self._request
        with OpenTrees(request.site, self.journal) as trees:
            comparison = ConflictFinder(request.site, trees.repo, request.changes, self._enter(trees))
            for change in request.changes:
                self.path = change.path
                comparison.add(change)
            if comparison.findings and not request.overwrite:
                raise Conflict(comparison.findings)
            effects = sorted(comparison.effects.values(), key=tree_order)
            outcome = request.outcome(effects)
            self._prepare(trees, effects, comparison.found)
            self._swap(trees)
        request.record()
        landed.save(request.site.run, structs.replace(outcome, transaction=self.journal.id))

    def _declare(self, **intent: object) -> None:
        self.journal = structs.replace(self.journal, **intent)
        journals.save(self._request.site.state, self.journal)

    def _enter(self, trees: OpenTrees) -> dict[str, os.stat_result]:
        """Lend ourselves access to read-only and closed paths. Returns how they were."""
        paths = modes.paths_to_enter(self._request.changes)
        lent: dict[str, os.stat_result] = {}
        while closed := modes.find_closed(trees.repo, (path for path in paths if path not in lent)):
            lent |= closed
            kept = [
                ModeChange(path, was.st_ino, stat.S_IMODE(was.st_mode), stat.S_IMODE(was.st_mode))
                for path, was in closed.items()
            ]
            self._declare(modes=(*self.journal.modes, *kept))
            modes.lend(trees.repo, kept)
        return lent

    def _prepare(self, trees: OpenTrees, effects: list[Change], found: dict[str, os.stat_result]) -> None:
        self.path = ""
        remove(STAGING, trees.run.folder(""))  # from a crash before any journal
        moves = plan_moves(trees, effects, self.journal.staging)
        moves = moves if self._exchange else without_exchange(moves)
        if staging_folders := {move.staging for move in moves if move.staging}:
            self._declare(staging_folders=tuple(sorted(staging_folders)))
        with Barrier() as barrier:
            preparation = Preparation(trees, self.journal, found, barrier)
            for done, move in enumerate(moves, 1):
                self.path = move.path
                preparation.add(move)
                self._progress(done, 2 * len(moves))
            self.path = ""
        trees.forget()
        every_mode = (*self.journal.modes, *plan_modes(effects, found), *preparation.modes)
        found.clear()  # a large set needs the memory to encode its journal
        moves.clear()
        originals = ((effect.path, effect.after if self.journal.undoing else effect.before) for effect in effects)
        self._declare(
            modes=tuple({(mode.path, mode.inode): mode for mode in every_mode}.values()),
            swaps=tuple(preparation.swaps),
            ctimes={path: entry.ctime_ns for path, entry in originals if entry and entry.kind == "file"},
        )

    def _swap(self, trees: OpenTrees) -> None:
        swaps, edited = self.journal.swaps, []
        with Barrier() as barrier:
            for done, swap in enumerate(swaps, len(swaps) + 1):
                self.path = swap.path
                swap_in(trees, swap, barrier)
                self._progress(done, 2 * len(swaps))
            for swap in swaps:  # apart, so that the repository is half changed for as short a time as can be
                if swap.old:
                    self.path = swap.path
                    edited += keep_displaced(trees, self.journal, swap, barrier)
            self.path = ""
            if edited:
                raise Conflict(conflict(path, CHANGED) for path in edited)
            modes.set_final_modes(trees.repo, self.journal.modes, barrier, forward=True)


def _explained(error: Exception, work: _Transaction, recovery: Recovery | None) -> SandboxrunError:
    if not isinstance(error, SandboxrunError):
        action = "undo" if work.journal.undoing else "land"
        subject = repr(work.path) if work.path else "the run"
        code, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, None)
        hint = f"nothing was changed; {_REMEDIES.get(code or 0, 'remove the cause')} and try again"
        error = HostError(f"cannot {action} {subject}: {cause or error}", hint)
    if recovery and recovery.spared:
        error.hint += f"; edited meanwhile, and left so: {', '.join(map(repr, recovery.spared))}"
        if recovery.originals:
            error.hint += f" (the earlier content is in {recovery.originals})"
    return error


def promote(
    site: PromotionSite,
    changes: Sequence[Change],
    *,
    record: Callable[[], None],
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Land all of `changes`, which are in tree order, or none. The caller holds the lock and has run `recover`.

    `record` is called when everything is in place, just before the commit; if it raises, nothing lands.
    """
    earlier = landed.load(site.run)
    done = {change.path for change in earlier.changes}
    remaining = [change for change in changes if change.path not in done or change.kind == "dir"]

    def outcome(effects: list[Change]) -> landed.LandedRecord:
        taken = {effect.path for effect in earlier.effects}
        for effect in effects:
            if effect.path in taken and effect.before and effect.before.kind != "dir":
                # The undo data has room for one earlier version of a path.
                raise UsageError(f"this run has changed {effect.path!r} once already", "move that file away first")
        return landed.extended(earlier, remaining, effects)

    transact(TransactionRequest(site, remaining, outcome, record, progress, overwrite=overwrite))


def undo(site: PromotionSite, *, record: Callable[[], None], progress: Progress | None = None) -> tuple[Change, ...]:
    """All or nothing, on the terms of `promote`. Returns the changes that had landed, which can be applied again."""
    current = landed.load(site.run)
    if not current.changes:
        raise UsageError("nothing from this run is in the repository", "`sandboxrun runs` shows which runs have landed")
    if current.expired:
        kept = f"{site.run}/{UNDO}"
        hint = f"the files that it deleted are still in {kept}" if os.path.isdir(kept) else "revert it with git instead"
        raise UsageError("this run's undo data has expired", hint)
    reverse = [Change(effect.path, effect.after, effect.before) for effect in current.effects]
    transact(TransactionRequest(site, reverse, lambda _: landed.LandedRecord(), record, progress, undoing=True))
    return current.changes
