"""Land a run's changes."""

from collections.abc import Callable, Sequence

from sandboxrun.errors import UsageError
from sandboxrun.judge.changes import Change
from sandboxrun.promotion import landed
from sandboxrun.promotion.site import Site
from sandboxrun.promotion.transaction import Progress, Request, transact


def promote(
    site: Site,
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

    def outcome(effects: list[Change]) -> landed.Landed:
        taken = {effect.path for effect in earlier.effects}
        for effect in effects:
            if effect.path in taken and effect.before and effect.before.kind != "dir":
                # The undo data has room for one earlier version of a path.
                raise UsageError(f"this run has changed {effect.path!r} once already", "move that file away first")
        return landed.extended(earlier, remaining, effects)

    transact(Request(site, remaining, outcome, record, progress, overwrite=overwrite))
