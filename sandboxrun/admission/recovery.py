"""Clearing up after a promotion that was cut short, before anything else may use the repository."""

from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.fs.durable import locked
from sandboxrun.judge.findings import Finding
from sandboxrun.promotion.journal import needs_recovery
from sandboxrun.promotion.recover import recover
from sandboxrun.repo.state import Location, refuse_nesting
from sandboxrun.store.moved import follow_move
from sandboxrun.store.runs import Run
lazy from sandboxrun.admission.quotas import refund


def recovered_location(caller: Caller, *, recovering: bool = True) -> Location:
    """Find where the caller's repository keeps its runs, and bring those up to date after a move or a crash."""
    refuse_nesting()
    location = Location(caller.find_repository(), caller.state)
    follow_move(location, caller.environ)
    if recovering:
        recover_if_needed(caller, location)
    return location


def recover_if_needed(caller: Caller, location: Location) -> None:
    """Take the repository's lock and recover, but only if a promotion was cut short."""
    if needs_recovery(location.folder):
        with locked(location.folder):
            caller.defer_signals()
            recover_under_lock(caller, location)
        caller.allow_signals()


def recover_under_lock(caller: Caller, location: Location) -> None:
    """Finish or roll back a promotion that was cut short. Call this only while holding the repository's lock."""
    if not (recovery := recover(location.repo, location.folder, caller.environ)):
        return
    run = Run(recovery.run)
    if not (recovery.undoing or recovery.finished):
        refund(caller, run)
    work = "undo" if recovery.undoing else "promotion"
    end = "finished" if recovery.finished else "rolled back"
    message = f"recovered from a crash: the {work} of run {run.id} was {end}"
    caller.notify(Finding("builtin.recovery", "warn", message))
    earlier = f"; what it held before is under {recovery.originals}" if recovery.originals else ""
    for path in recovery.spared:
        caller.notify(Finding("builtin.recovery", "warn", f"edited since the crash, so left as it is{earlier}", path))
    fields = {"event": "recover", "run": run.id, "repo": location.repo, "outcome": end}
    record_maintenance(caller, run.state, fields, is_binding=False)
