"""Finding runs again: listing, opening and deleting them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import msgspec
from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.admission.recovery import recover_if_needed, recover_under_lock, recovered_location
from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.errors import DamagedJournal, SandboxrunError, UsageError
from sandboxrun.fs.durable import locked
from sandboxrun.fs.tree import remove
from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.findings import Finding
from sandboxrun.judge.remarks import is_skipped_check
from sandboxrun.live.control import ControlRequest, ask_if_live
from sandboxrun.merging.merge import restore_unmerged
from sandboxrun.network.plan import Contact
from sandboxrun.pipeline.reporting import Decision, Origin, Reporter
from sandboxrun.policy.load import Source, parse_policy
from sandboxrun.promotion.journal import needs_recovery
from sandboxrun.repo.state import Location, repository_folders
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.programs import Program
from sandboxrun.sandbox.supervisor import Ending
from sandboxrun.store.kept import (
    KeptRun,
    RunSummary,
    describe_run,
    explaining_losses,
    load_kept,
    reload_env_file,
    running_report,
)
from sandboxrun.store.retention import Freed, abandon_run, clear_leftovers, delete_run, sweep
from sandboxrun.store.runs import Report, Run, Start, find_run, list_runs
lazy from sandboxrun.live.salvage import salvage_work
lazy from sandboxrun.pipeline.outcome import kept_commits


def describe_runs(caller: Caller, *, everywhere: bool, limit: int | None) -> tuple[list[RunSummary], int]:
    """List the runs, the newest first, and say how many there are in all."""
    location = recovered_location(caller)
    runs = list_runs(location.state, None if everywhere else location.folder)
    return [describe_run(run) for run in runs[::-1][:limit]], len(runs)


@contextmanager
def open_kept(caller: Caller, reference: str) -> Iterator[KeptRun]:
    """Lock a run that has ended, and load it. One that was interrupted is finished first."""
    with _locked_run(caller, reference) as run, explaining_losses(run):
        start = run.load_start()
        recover_if_needed(caller, Location(start.repo, run.state))
        if not run.has_report():
            reload_env_file(caller, start)
            run.save_report(_finish_interrupted(caller, run, start))
        restore_unmerged(run)
        try:
            yield load_kept(run, start, caller.environ)
        finally:
            if not needs_recovery(run.repo_folder):
                restore_unmerged(run)


@contextmanager
def view_run(caller: Caller, reference: str, *, whole: bool = False) -> Iterator[KeptRun]:
    """Open a run for reading. Of a live one this is a copy, which with `whole` includes its discarded folders."""
    run, reply = ask_if_live(caller, reference, ControlRequest("whole preview" if whole else "preview"))
    if not reply:
        with open_kept(caller, run.id) as kept:
            yield kept
        return
    try:
        yield load_kept(Run(reply.folder), run.load_start(), caller.environ)
    finally:
        remove(reply.folder)


@contextmanager
def open_landings(caller: Caller, reference: str) -> Iterator[KeptRun]:
    """Open a run as `open_kept` does. Of a live one, only what it has landed can be used."""
    run, reply = ask_if_live(caller, reference, ControlRequest("ping"))
    if reply:
        start = run.load_start()
        yield KeptRun(run, start, running_report(run, start), (), environ=caller.environ)
        return
    with open_kept(caller, run.id) as kept:
        yield kept


def drop(caller: Caller, reference: str) -> str:
    """Delete a run with all that it keeps, and return its id."""
    with _locked_run(caller, reference, recovering=False) as run, locked(run.repo_folder):
        caller.defer_signals()
        repo = None
        with log.best_effort("read the start of a damaged run", SandboxrunError, FileNotFoundError):
            repo = run.load_start().repo
        is_half_landed = False
        try:
            if needs_recovery(run.repo_folder):
                recover_under_lock(caller, Location(repo or run.load_start().repo, run.state))
        except DamagedJournal as error:
            is_half_landed = error.run in (None, run.id)
        record = partial(record_maintenance, caller, run.state, {"event": "drop", "run": run.id, "repo": repo})
        if is_half_landed:
            record()
            message = f"a change was left half done; what it replaced may be in {abandon_run(run)}"
            caller.notify(Finding("builtin.recovery", "warn", message))
        else:
            delete_run(run, record)
        return run.id


def collect_garbage(caller: Caller, max_age: float, max_bytes: int) -> Freed:
    state, freed = recovered_location(caller).state, Freed()
    for folder in repository_folders(state):
        clear_leftovers(state, folder, freed)
        sweep(state, folder, freed, max_age, max_bytes)
    return freed


@contextmanager
def _locked_run(caller: Caller, reference: str, *, recovering: bool = True) -> Iterator[Run]:
    location = recovered_location(caller, recovering=recovering)
    run = find_run(location.state, location.folder, reference)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(run.folder, wait=run.has_report()))
        except BlockingIOError:
            raise UsageError(f"run {run.id} is still running", "wait for it to end") from None
        yield run


def _finish_interrupted(caller: Caller, run: Run, start: Start) -> Report:
    """Keep the work of a run during which sandboxrun was killed, and report on it."""
    repository, execution, verdict = salvage_work(caller, run, start)
    origin = Origin(run=run.id, command=Program(start.argv), repo=start.repo, user=start.user, parents=start.parents)
    origin = origin.under(start.sources, repository.policy)
    reporter = Reporter(caller, None, "run", origin, execution, verdict, kept_commits(run), earlier=repository.earlier)
    return reporter.record(Decision("failed", notes=("sandboxrun was interrupted before it could finish this run",)))


def reporter_for(caller: Caller, kept: KeptRun, event: str, sources: tuple[Source, ...]) -> Reporter:
    """Start a new report from what the stored one says of the run's origin and its command."""
    report, waiting = kept.report_as_kept, ChangeSet()
    origin = replace(msgspec.convert(report, Origin, from_attributes=True), repo=kept.start.repo)
    origin = origin.under(sources, parse_policy(sources, kept.location.policy_cache))
    if event == "apply":
        waiting = kept.waiting_changes()
        # Version 0.1.0 stored what could not be observed only in the report, among the checks that it skipped.
        gaps = tuple(gap for gap in report.not_checked if not is_skipped_check(gap))
        waiting = replace(waiting, gaps=waiting.gaps or gaps)
    execution = Execution(
        ending=Ending(report.command.exit_code),
        isolation=report.isolation,
        workspace=report.workspace,
        change_set=waiting,
        programs=report.commands,
        contacts=tuple(Contact(**contact) for contact in report.network),
        usage=report.usage,
    )
    return Reporter(caller, kept.run.state, event, origin, execution, commits=report.commits)
