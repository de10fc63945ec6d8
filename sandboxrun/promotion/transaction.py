"""Changing the repository all at once or not at all. Promotion and undo differ only in their direction."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct, structs

from sandboxrun import log
from sandboxrun.errors import HostError, SandboxrunError, UsageError
from sandboxrun.fs import clock, stored
from sandboxrun.fs.durable import Barrier
from sandboxrun.fs.tree import remove
from sandboxrun.git.refs import GitUpdate
from sandboxrun.judge.changes import Change, tree_order
from sandboxrun.promotion import landed, modes
from sandboxrun.promotion.conflicts import CHANGED, Conflict, ConflictFinder, conflict
from sandboxrun.promotion.journal import STAGING, UNDO, Journal, ModeChange, OpenTrees, PromotionSite, needs_recovery
from sandboxrun.promotion.plan import Move, Stager, plan_modes, plan_moves, without_exchange, without_folder_renames
from sandboxrun.promotion.recover import Recovery, finish, recover
from sandboxrun.promotion.swaps import CannotExchange, CannotRenameFolder, keep_displaced, swap_in
lazy from sandboxrun.promotion.refs import check_refs, lock_refs, move_refs

type Progress = Callable[[int, int], None]
_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EACCES: "check the owner and mode of that path and its folder",
    errno.EPERM: "check the owner and mode of that path and its folder",
    errno.EROFS: "make the filesystem writable",
}


def promote(
    site: PromotionSite,
    changes: Sequence[Change],
    *,
    record: Callable[[], None],
    overwrite: bool = False,
    keep_times: frozenset[str] = frozenset(),
    progress: Progress | None = None,
    git: Sequence[GitUpdate] = (),
) -> None:
    """Land all of `changes`, which are in tree order, and `git`, or none. The caller holds the lock and has recovered.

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
        return structs.replace(
            landed.extended(earlier, remaining, effects), keep_times=keep_times, git=(*earlier.git, *git)
        )

    _Transaction(site, remaining, outcome, record, progress, keep_times, tuple(git), overwrite=overwrite).run()


def undo(site: PromotionSite, *, record: Callable[[], None], progress: Progress | None = None) -> tuple[Change, ...]:
    """Take back all of a run or none of it, as `promote` lands it. Return the changes, which can be applied again."""
    current = landed.load(site.run)
    if not (current.changes or current.git):
        raise UsageError("nothing from this run is in the repository", "`sandboxrun runs` shows which runs have landed")
    if current.expired:
        kept = f"{site.run}/{UNDO}"
        hint = f"the files that it deleted are still in {kept}" if os.path.isdir(kept) else "revert it with git instead"
        raise UsageError("this run's undo data has expired", hint)
    reverse = [Change(effect.path, effect.after, effect.before) for effect in current.effects]
    git, nothing = tuple(update.reversed() for update in current.git), landed.LandedRecord()
    _Transaction(site, reverse, lambda _: nothing, record, progress, current.keep_times, git, undoing=True).run()
    return current.changes


class _Transaction(Struct):
    site: PromotionSite
    changes: Sequence[Change]
    outcome: Callable[[list[Change]], landed.LandedRecord]  # makes the record to commit from the planned effects
    record: Callable[[], None]
    progress: Progress | None
    keep_times: frozenset[str]
    git: tuple[GitUpdate, ...]
    undoing: bool = False
    overwrite: bool = False
    journal: Journal = Journal("", "", False)  # each attempt starts its own
    path: str = ""  # the one being worked on, for error messages

    def run(self, regroup: Callable[[list[Move]], list[Move]] = list) -> None:
        """Carry out the transaction. `regroup` splits the moves into ones that the filesystem can make."""
        site = self.site
        if needs_recovery(site.state):
            raise HostError(f"an interrupted change to {site.repo} awaits recovery", "run the command again")
        self.journal, self.path = Journal(os.urandom(8).hex(), site.run, self.undoing), ""
        try:
            self._commit(regroup)
        except BaseException as error:
            recovery = recover(
                site.repo, site.state, site.environ
            )  # an error is rolled back in the same way as a crash
            with log.best_effort("delete the staging folder"):
                remove(f"{site.run}/{STAGING}")  # it may have been made before the journal was
            if isinstance(error, CannotExchange):
                self.run(without_exchange)
            elif isinstance(error, CannotRenameFolder):
                self.run(without_folder_renames)
            elif not isinstance(error, Exception):
                raise
            elif not (recovery and recovery.finished):
                raise self._explained(error, recovery)  # noqa: B904 (it may be the same error)
        else:
            with log.best_effort("clean up after the commit"):  # the journal stays, so the next command tries again
                finish(site, self.journal)

    def _commit(self, regroup: Callable[[list[Move]], list[Move]]) -> None:
        with OpenTrees(self.site, self.journal) as trees:
            finder = ConflictFinder(self.site, trees.repo, self.changes, self._grant_access(trees))
            for change in self.changes:
                self.path = change.path
                finder.add(change)
            if finder.findings and not self.overwrite:
                raise Conflict(finder.findings)
            effects = sorted(finder.effects.values(), key=tree_order)
            outcome = self.outcome(effects)
            self.path = ""
            remove(STAGING, trees.run.folder(""))  # a crash before the journal was written may have left it
            moves = regroup(plan_moves(trees, effects, self.journal.id))
            self._stage(trees, effects, finder.found, moves)
            with self._moving_refs():
                self._swap(trees)
        self.record()
        landed.save(self.site.run, structs.replace(outcome, transaction=self.journal.id))

    def _write_journal(self, **fields: object) -> None:
        self.journal = structs.replace(self.journal, **fields)
        stored.save(self.site.journal_file, self.journal)

    def _grant_access(self, trees: OpenTrees) -> dict[str, os.stat_result]:
        """Give ourselves access to read-only and unreadable paths. Return the status that each had before."""
        paths = modes.paths_to_enter(self.changes)
        granted: dict[str, os.stat_result] = {}
        while denied := modes.find_denied(trees.repo, (path for path in paths if path not in granted)):
            granted |= denied
            old_modes = {path: stat.S_IMODE(status.st_mode) for path, status in denied.items()}
            kept = [ModeChange(path, denied[path].st_ino, mode, mode) for path, mode in old_modes.items()]
            self._write_journal(modes=(*self.journal.modes, *kept))
            modes.grant_access(trees.repo, kept)
        return granted

    def _stage(
        self, trees: OpenTrees, effects: list[Change], found: dict[str, os.stat_result], moves: list[Move]
    ) -> None:
        if staging_folders := {move.staging for move in moves if move.staging}:
            self._write_journal(staging_folders=tuple(sorted(staging_folders)))
        with Barrier() as barrier:
            stager = Stager(trees, self.journal, found, barrier, self.keep_times, clock.stamp(self.site.run))
            for done, move in enumerate(moves, 1):
                self.path = move.path
                stager.add(move)
                if self.progress:
                    self.progress(done, 2 * len(moves))
            self.path = ""
        trees.forget()
        every_mode = (*self.journal.modes, *plan_modes(effects, found), *stager.modes)
        found.clear()  # encoding the journal of a large run needs this memory
        moves.clear()
        originals = ((effect.path, effect.after if self.undoing else effect.before) for effect in effects)
        self._write_journal(
            modes=tuple({(mode.path, mode.inode): mode for mode in every_mode}.values()),
            swaps=tuple(stager.swaps),
            ctimes={path: entry.ctime_ns for path, entry in originals if entry and entry.kind == "file"},
        )

    @contextmanager
    def _moving_refs(self) -> Iterator[None]:
        """Lock git before the block changes the files, and move its references afterwards."""
        if not self.git:
            yield
            return
        check_refs(self.site, self.git)
        self._write_journal(git=self.git)
        lock_refs(self.site, self.journal)
        yield
        move_refs(self.site, self.journal)

    def _swap(self, trees: OpenTrees) -> None:
        swaps, edited = self.journal.swaps, []
        with Barrier() as barrier:
            for done, swap in enumerate(swaps, len(swaps) + 1):
                self.path = swap.path
                swap_in(trees, self.journal, swap, barrier)
                if self.progress:
                    self.progress(done, 2 * len(swaps))
            for swap in swaps:  # a second pass, so that the repository is half changed as briefly as possible
                if swap.old and not swap.by_rmdir:
                    self.path = swap.path
                    edited += keep_displaced(trees, self.journal, swap, barrier)
            self.path = ""
            if edited:
                raise Conflict(conflict(path, CHANGED) for path in edited)
            modes.set_final_modes(trees.repo, self.journal.modes, barrier, forward=True)

    def _explained(self, error: Exception, recovery: Recovery | None) -> SandboxrunError:
        if not isinstance(error, SandboxrunError):
            action = "undo" if self.undoing else "land"
            subject = repr(self.path) if self.path else "the run"
            code, cause = (error.errno, error.strerror) if isinstance(error, OSError) else (None, None)
            hint = f"nothing was changed; {_REMEDIES.get(code or 0, 'remove the cause')} and try again"
            error = HostError(f"cannot {action} {subject}: {cause or error}", hint)
        if recovery and recovery.spared:
            error.hint += f"; edited meanwhile, and left so: {', '.join(map(repr, recovery.spared))}"
            if recovery.originals:
                error.hint += f" (the earlier content is in {recovery.originals})"
        return error
