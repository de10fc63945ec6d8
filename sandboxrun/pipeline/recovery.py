"""Clearing up after a promotion that was cut short, before anything else looks at the repository."""

import os

from sandboxrun.fs.lock import locked
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.auditing.trail import append_deed
from sandboxrun.pipeline.request import Caller
from sandboxrun.promotion.site import needs_recovery
from sandboxrun.store.runs import Run


def recover_if_needed(caller: Caller, repo: str, repo_folder: str) -> None:
    if needs_recovery(repo_folder):
        with locked(repo_folder):
            recover_first(caller, repo, repo_folder)


def recover_first(caller: Caller, repo: str, repo_folder: str) -> None:
    """The caller holds the lock."""
    from sandboxrun.promotion.recover import recover

    if not (recovery := recover(repo, repo_folder)):
        return
    run = Run(recovery.run)
    if not (recovery.undoing or recovery.finished):
        from sandboxrun.pipeline.admission.quotas import refund

        refund(caller, run)
    work, end = "undo" if recovery.undoing else "promotion", "finished" if recovery.finished else "rolled back"
    message = f"recovered from a crash: the {work} of run {run.id} was {end}"
    caller.notify(Finding("builtin.recovery", "warn", message))
    earlier = f"; what it held before is under {recovery.originals}" if recovery.originals else ""
    for path in recovery.spared:
        caller.notify(Finding("builtin.recovery", "warn", f"edited since the crash, so left as it is{earlier}", path))
    fields = {"event": "recover", "run": run.id, "uid": os.getuid(), "repo": repo, "outcome": end}
    append_deed(caller, run.state, fields, is_binding=False)
