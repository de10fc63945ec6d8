"""Landing what has passed, under the repository's lock and with an audit record, and recovering after a crash."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

from msgspec.structs import replace

from sandboxrun.admission.locks import lockdown_findings
from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError
from sandboxrun.fs.durable import locked
from sandboxrun.judge.findings import Finding
from sandboxrun.pipeline.reporting import Decision, Reporter, failure
from sandboxrun.promotion.conflicts import Conflict
from sandboxrun.promotion.journal import PromotionSite, needs_recovery
from sandboxrun.promotion.recover import recover
from sandboxrun.promotion.transaction import promote
from sandboxrun.repo.state import Location
from sandboxrun.store.runs import Report, Run
from sandboxrun.workspace.repository import Repository


def land(
    reporter: Reporter, repository: Repository, run: Run, decision: Decision, *, overwrite: bool = False
) -> Report:
    """Land the verdict's files, if it has any, and charge the quotas for them and for the commits that will follow."""
    caller, location = reporter.caller, Location(repository.path, run.state)
    changes, reports = reporter.verdict.changes, list[Report]()
    charge: AbstractContextManager[list[Finding]] = nullcontext([])
    if reporter.verdict.creations:
        from sandboxrun.admission.quotas import charge_creations

        charge = charge_creations(repository, run, reporter.verdict, reporter.origin.user or "")
    try:
        with locked(run.repo_folder):
            caller.defer_signals()
            recover_under_lock(caller, location)
            if stopped := _lockdown_decision(reporter, run):
                return reporter.conclude(stopped)
            with charge as refusals:
                if refusals:
                    return reporter.conclude(Decision("refused", refusals))
                if not changes:
                    return reporter.record(decision)
                promote(
                    PromotionSite(repository.path, run.repo_folder, run.folder),
                    changes,
                    record=lambda: reports.append(reporter.record(decision)),
                    overwrite=overwrite,
                    keep_times=reporter.execution.change_set.moved_along,
                    progress=partial(caller.on_progress, "applying"),
                )
    except Conflict as conflict:
        return reporter.conclude(Decision("conflict", conflict.findings))
    except SandboxrunError as error:
        return reporter.conclude(failure(caller, error))
    return reports[-1]


def land_commits(reporter: Reporter, repository: Repository, run: Run) -> Report:
    """Put the run's commits on branches, after `land`. The record comes first, since nothing lands without one."""
    from sandboxrun.git.commits import list_commits, open_commits, replay

    stopped, reporter = _lockdown_decision(reporter, run), replace(reporter, event="commits")
    try:
        if stopped:
            return reporter.conclude(stopped)
        opened = list(open_commits(repository, run))
        report = replace(reporter, commits=list_commits(run, landed=True)).record(Decision("promoted"))
        for kept, checkout, git in opened:
            replay(git, checkout, kept, kept.branches(run.id))
    except SandboxrunError as error:
        return reporter.conclude(failure(reporter.caller, error))
    return report


def recover_if_needed(caller: Caller, location: Location) -> None:
    """Clear up after a promotion that was cut short, before anything else looks at the repository."""
    if needs_recovery(location.folder):
        with locked(location.folder):
            caller.defer_signals()
            recover_under_lock(caller, location)
        caller.allow_signals()


def recover_under_lock(caller: Caller, location: Location) -> None:
    """Finish or roll back a promotion that was cut short. Call this only while holding the repository's lock."""
    if not (recovery := recover(location.repo, location.folder)):
        return
    run = Run(recovery.run)
    if not (recovery.undoing or recovery.finished):
        from sandboxrun.admission.quotas import refund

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


def _lockdown_decision(reporter: Reporter, run: Run) -> Decision | None:
    """Hold a run that was under way when lockdown began, and deny an `apply`. Return None if lockdown is off."""
    is_run = reporter.event == "run"
    findings = lockdown_findings(reporter.caller, run.state, "hold" if is_run else "refuse")
    return Decision("held" if is_run else "denied", findings) if findings else None
