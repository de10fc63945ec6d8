"""Opening, listing and deleting kept runs."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from sandboxrun import log
from sandboxrun.audit.trail import record_maintenance
from sandboxrun.caller import Caller
from sandboxrun.errors import SandboxrunError, UsageError
from sandboxrun.evaluation.evaluate import Proposal, evaluate, judge_paths
from sandboxrun.fs.durable import locked
from sandboxrun.fs.tree import remove
from sandboxrun.git.results import collect_git_results
from sandboxrun.pipeline.landing import recover_first, recover_if_needed
from sandboxrun.pipeline.outcome import with_verdict
from sandboxrun.pipeline.reporting import Decision, Origin, Reporter
from sandboxrun.policy.load import fingerprint, named_path, parse_policy
from sandboxrun.promotion.journal import needs_recovery
from sandboxrun.promotion.landed import landed
from sandboxrun.repo.state import Location, refuse_nesting, repository_folders
from sandboxrun.sandbox.job import Execution
from sandboxrun.sandbox.programs import Program
from sandboxrun.store.kept import KeptRun, RunSummary, describe_run, explaining_losses, save_changes, tidy
from sandboxrun.store.retention import Freed, clear_leftovers, sweep
from sandboxrun.store.runs import Report, Run, Start, find_run, list_runs
from sandboxrun.workspace.overlay import load_baseline
from sandboxrun.workspace.repository import Repository, compile_rules, open_repository
from sandboxrun.workspace.scan import scan


def _own_location(caller: Caller) -> Location:
    refuse_nesting()
    recover_if_needed(caller, location := Location(caller.find_repository(), caller.state))
    return location


def describe_runs(caller: Caller, *, everywhere: bool, limit: int | None) -> list[RunSummary]:
    """List the runs, the newest first."""
    location = _own_location(caller)
    return [
        describe_run(run) for run in list_runs(location.state, None if everywhere else location.folder)[::-1][:limit]
    ]


@contextmanager
def _locked_run(caller: Caller, reference: str) -> Iterator[Run]:
    location = _own_location(caller)
    run = find_run(location.state, location.folder, reference)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(run.folder, wait=run.has_report()))
        except BlockingIOError:
            raise UsageError(f"run {run.id} is still running", "wait for it to end") from None
        yield run


@contextmanager
def open_kept(caller: Caller, reference: str) -> Iterator[KeptRun]:
    """Lock a run that has ended, and load it. One that was interrupted is finished first."""
    with _locked_run(caller, reference) as run, explaining_losses(run):
        start = run.load_start()
        recover_if_needed(caller, Location(start.repo, run.state))
        if not run.has_report():
            reload_env_file(caller, start)
            run.save_report(_finish_interrupted(caller, run, start))
        yield KeptRun(run, start, run.load_report(), landed(run.folder))


def reload_env_file(caller: Caller, start: Start) -> None:
    """The run's --env-file may name its secrets, the limits of its quotas, its ledger and the tokens of its sinks."""
    if start.env_file and os.path.isfile(start.env_file):
        caller.load_env_file(start.env_file)


def _finish_interrupted(caller: Caller, run: Run, start: Start) -> Report:
    """Find and keep the work of a run during which sandboxrun was killed."""
    rules, notes = compile_rules(parse_policy(start.sources), start.repo, start.agent_litter), list[str]()
    if run.has_changes() or not run.has_begun():
        change_set, repository = run.load_changes(), open_repository(caller, start.repo, rules, run)
        verdict = judge_paths(repository, Proposal(change_set, run.files))  # its files may have landed already
    else:
        workspace, survey = load_baseline(run)
        change_set, repository = scan(workspace, survey, rules), Repository(caller, rules, survey)
        holds, notes = collect_git_results(repository, run, change_set.changes, None)
        change_set = replace(change_set, findings=(*change_set.findings, *holds), gaps=("touches that were undone",))
        verdict = evaluate(repository, Proposal(change_set, run.files), None)
        save_changes(repository, run, change_set, verdict, for_later=True)
    origin = Origin(
        run=run.id,
        command=Program(start.argv),
        repo=start.repo,
        user=start.user,
        parents=start.parents,
        policy=named_path(start.sources),
        policy_hash=fingerprint(start.sources),
    )
    reporter = Reporter(caller, None, "run", origin, Execution(change_set=change_set, notes=tuple(notes)))
    reporter = with_verdict(reporter, repository, run, verdict, None, with_commits=False)
    tidy(run, () if landed(run.folder) and not verdict.discarded else verdict.changes + verdict.discarded)
    return reporter.record(Decision("failed", notes=("sandboxrun was interrupted before it could finish this run",)))


def drop(caller: Caller, reference: str) -> str:
    """Delete a run with all that it keeps, and return its id."""
    with _locked_run(caller, reference) as run, locked(run.repo_folder):
        if needs_recovery(run.repo_folder):
            recover_first(caller, Location(run.load_start().repo, run.state))
        repo = None
        with log.best_effort("read the start of a damaged run", SandboxrunError, FileNotFoundError):
            repo = run.load_start().repo
        record_maintenance(caller, run.state, {"event": "drop", "run": run.id, "repo": repo})
        remove(trash := f"{run.repo_folder}/trash")
        os.rename(run.folder, trash)  # so that a crash does not leave half of a run
        remove(trash)
        return run.id


def collect_garbage(caller: Caller, max_age: float, max_bytes: int) -> Freed:
    state, freed = _own_location(caller).state, Freed()
    for folder in repository_folders(state):
        clear_leftovers(state, folder, freed)
        sweep(state, folder, freed, max_age, max_bytes)
    return freed
